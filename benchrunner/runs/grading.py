"""Completion -> Record, after checking that the engine answered the question that it was given."""

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from benchrunner.errors import RunError
from benchrunner.files.secrets import scrub
from benchrunner.runs.plan import Item, TaskPlan
from benchrunner.scoring.outcomes import Grade, grade
from benchrunner.scoring.scorers import SCORERS
from benchrunner.types import Completion, Outcome, Prompt, Record


def agreed(results: Sequence[Any], count: int, label: str) -> list[Completion]:
    """The first rank's completions, provided that no other rank of its replica has different ones."""
    first = results[0]
    if not isinstance(first, list | tuple) or len(first) != count or not all(isinstance(c, Completion) for c in first):
        raise RunError(f"{label}: the engine did not return one Completion for each of its {count} request(s)")
    for other in filter(None, results[1:]):
        if [(tuple(c.ids), c.text) for c in other] != [(tuple(c.ids), c.text) for c in first]:
            raise RunError(f"{label}: the ranks of one replica generated different tokens")
    return list(first)


def to_record(plan: TaskPlan, item: Item, prompt: Prompt, completion: Completion, stops: Sequence[str]) -> Record:
    tokenizer = plan.builder.tokenizer
    ids = [int(token) for token in completion.ids]
    # An engine's text is tokenized again here, and need not split as it was generated.
    produced = len(ids) or tokenizer.count(completion.text or "") // 2
    if error := fault(len(prompt.ids), prompt.max_new_tokens, completion, produced):
        result = Grade("", None, 0.0, Outcome.ERROR, False)
    else:
        text = tokenizer.decode(ids) if completion.text is None else completion.text
        end = min((text.index(stop) for stop in stops if stop in text), default=None)
        out_of_budget = completion.finish == "length" and end is None
        result = grade(SCORERS[plan.task.scorer], text[:end], prompt.answer, out_of_budget=out_of_budget)
    answer = completion.answer_logprobs
    return Record(
        id=item.id,
        prediction=result.prediction,
        ground_truth=prompt.answer,
        input_lengths=[len(prompt.ids)],
        score=result.score,
        length=item.length,
        depth=prompt.depth,
        prompt_sha256=prompt.sha256,
        output_ids=ids,
        outcome=Outcome.EVIDENCE_LOST if prompt.evidence_lost and not error else result.outcome,
        needle_depth=prompt.needle_depth,
        output_ends=list(accumulate(map(len, completion.pieces))) or None,
        needle_distance=len(prompt.ids) - min(prompt.needles).start if prompt.needles else None,
        answer_logprobs=list(answer) if answer and all(map(math.isfinite, answer)) else None,
        answer_present=result.answer_present,
        truncated=prompt.truncated,
        computed_tokens=completion.computed_tokens,
        output_logprobs=None if error or completion.logprobs is None else list(map(float, completion.logprobs)),
        thinking=result.thinking,
        error=error and scrub(error),
    )


def fault(sent: int, budget: int, completion: Completion, produced: int) -> str | None:
    if completion.error is not None:
        return completion.error or "the engine reported an error"
    if completion.prompt_tokens not in (None, sent):
        return f"the engine counted {completion.prompt_tokens} prompt tokens, but was sent {sent}"
    if produced > budget:
        return f"the reply is longer than its budget of {budget} tokens; the engine may echo the prompt"
    if completion.finish == "length" and 0 < len(completion.ids) < budget:
        return f"the engine ran out of room after {produced} of {budget} new tokens"
    if not all(map(math.isfinite, completion.logprobs or ())):
        return "the engine's log-probabilities are not finite numbers"
    return None
