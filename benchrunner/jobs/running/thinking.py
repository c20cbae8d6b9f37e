"""Grading a reply that may hold a thought. Only its final answer earns a score."""

import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from benchrunner.errors import UsageError
from benchrunner.models.chat import Marks, Parts, enclosed, last_opening_tag
from benchrunner.tasks.prompts.builder import Builder
from benchrunner.tasks.scoring.outcomes import Grade, grade
from benchrunner.tasks.scoring.scorers import Scorer
from benchrunner.types import Completion, Outcome, Prompt

TAIL_TOKENS = 16  # enough to spell a tag that opens a thought
USE_A_PARSER = "Use a chat server with a reasoning parser"


class UnclearError(Exception):
    """A reply's score depends on where its thinking ends, and nothing shows that."""

    def __init__(self, why: str, cure: str) -> None:
        super().__init__(f"{why}, so its thinking cannot be told from its answer. {cure}")


def may_think(builder: Builder, prompt: Prompt, completion: Completion, text: str) -> bool:
    """A reply that we start is an answer from its first token, unless it or a file's own prompt opens a thought."""
    if not builder.prefills_answer or _ends_in_thought(builder, prompt):
        return True
    return _marks(builder).opens(_spelt(builder, completion, text))


def grade_answer(
    builder: Builder, scorer: Scorer, prompt: Prompt, completion: Completion, text: str, *, out_of_budget: bool
) -> Grade:
    """`text` is the reply without special tokens, up to any stop string. Raises UnclearError."""

    def score(reading: str) -> float:
        return grade(scorer, reading, prompt.answer, out_of_budget=False).score

    _check_marks_kept(builder, completion, text)
    tokenizer, parts = builder.tokenizer, _parts(builder, prompt, completion, text)
    if parts.unfinished and not out_of_budget and _may_be_answer_alone(builder, completion, text) and score(text):
        why = "the reply does not end the thought that the chat template opens"
        raise UnclearError(why, "Have the server return its reasoning, or name its own template with --tokenizer")

    if (
        completion.thinking
        and not (out_of_budget or text.strip())
        and _holds_answer(scorer, prompt, completion.thinking)
    ):
        raise UnclearError("the server put all of the reply in its reasoning", "Check its reasoning parser")
    if parts.thinking is None and score(text) > score(_surely_no_thought(builder, completion, text)):
        why = f"the server may have dropped {_marks(builder).closing} from the reply"
        raise UnclearError(why, "Have the server keep special tokens, or give it a reasoning parser")

    answer_budget = prompt.max_new_tokens - builder.thinking_budget
    if parts.thinking is None and builder.thinking_budget:
        if out_of_budget:  # it may be a thought whose marks are unknown
            return Grade("", parts.answer, 0.0, Outcome.OUT_OF_BUDGET, False)
        if not _marks(builder).closing:
            parts = _guessed_parts(builder, parts.answer, answer_budget, score)
        # For the same reason, a reply that shows no thought gets no more room than it would have without thinking.
        if len(ids := tokenizer.encode(parts.answer).ids) > answer_budget:
            parts, out_of_budget = replace(parts, answer=tokenizer.decode(ids[:answer_budget])), True

    answer = parts.answer
    result = grade(scorer, answer, prompt.answer, out_of_budget=out_of_budget)
    if parts.thinking is None:
        return result
    within_budget = tokenizer.decode(tokenizer.encode(answer.strip()).ids[:answer_budget])
    overran = tokenizer.count(answer.strip()) > answer_budget and score(within_budget) < result.score
    result = replace(result, thinking=parts.thinking + (result.thinking or ""), overran=overran)
    crowded_out = result.score < 1 and tokenizer.count(answer) < answer_budget
    if out_of_budget and (parts.unfinished or crowded_out):
        return replace(result, score=0.0, outcome=Outcome.OUT_OF_BUDGET, loops=False, overran=False)
    return replace(result, outcome=Outcome.CUT_OFF) if parts.unfinished and not answer.strip() else result


def _check_marks_kept(builder: Builder, completion: Completion, text: str) -> None:
    """An engine that returns only text may have dropped the special tokens that set a thought apart."""
    marks, plain = _marks(builder), builder.tokenizer.without_special
    if completion.ids or completion.thinking is not None or marks.split(text, opened=False).thinking is not None:
        return
    if builder.thinking_budget:
        may_hide_thought = bool(text) and completion.finish == "stop"
    else:  # only what is left of an opening mark, such as a channel's name, gives a thought away
        remnant = plain(marks.opening).strip()
        may_hide_thought = bool(remnant) and text.lstrip().startswith(remnant)
    if may_hide_thought and plain(marks.closing) != marks.closing:
        why = f"the reply has neither token ids nor {marks.closing}"
        raise UnclearError(why, "Have the server keep special tokens, or give it a reasoning parser")


def _surely_no_thought(builder: Builder, completion: Completion, text: str) -> str:
    """A chat server starts the reply itself, so the model may think. Its count shows whether it hid any token."""
    closing, tokenizer = _marks(builder).closing, builder.tokenizer
    if completion.ids or not builder.takes_chat or tokenizer.without_special(closing) == closing:
        return text
    if builder.template.closes_thought:
        return text
    has_stopped = completion.finish == "stop"
    if completion.generated_tokens is None:  # a finished reply's last sentence comes after any thought
        sentences = [part for part in re.split(r"[.!?\n]", text) if re.search(r"\w", part)]
        return sentences[-1] if sentences and has_stopped else ""
    hidden = completion.generated_tokens - tokenizer.count(text) - has_stopped
    return "" if hidden > 0 else text


def _holds_answer(scorer: Scorer, prompt: Prompt, thought: str) -> bool:
    found = grade(scorer, thought, prompt.answer, out_of_budget=False)
    return found.answer_present or found.score > 0


def _may_be_answer_alone(builder: Builder, completion: Completion, text: str) -> bool:
    """A chat server may withhold a thought, or have a template that opens none."""
    shown = _marks(builder).split(_spelt(builder, completion, text), opened=False)
    return builder.takes_chat and completion.thinking is None and shown.thinking is None


def _guessed_parts(builder: Builder, reply: str, answer_budget: int, score: Callable[[str], float]) -> Parts:
    """For a template that shows no marks. A guess must not be what decides the score."""
    tokenizer, parts = builder.tokenizer, enclosed(reply) or Parts(reply, None)
    if score(parts.thinking or "") > score(parts.answer):
        raise UnclearError("the reply has tags that the chat template does not show", USE_A_PARSER)
    ids = tokenizer.encode(parts.answer).ids
    readings = (parts.answer, tokenizer.decode(ids[:answer_budget]), tokenizer.decode(ids[-answer_budget:]))
    if len(set(map(score, readings))) > 1:
        why = f"the reply has no mark of a thought, and more than an answer's {answer_budget} tokens"
        raise UnclearError(why, f"{USE_A_PARSER}, or raise --max-new-tokens if all of it is the answer")
    return parts


def _spelt(builder: Builder, completion: Completion, text: str) -> str:
    """Marks may be special tokens, which only the ids are sure to have."""
    return builder.tokenizer.decode(completion.ids, special=True) if completion.ids else text


def _parts(builder: Builder, prompt: Prompt, completion: Completion, text: str) -> Parts:
    tokenizer, marks = builder.tokenizer, _marks(builder)
    if completion.thinking is not None:  # the server has taken the reply apart
        rest = marks.split(text, opened=False)
        thinking = completion.thinking + (rest.thinking or "")
        return Parts(tokenizer.without_special(rest.answer), thinking, rest.unfinished)
    marked = _spelt(builder, completion, text)
    if not builder.thinking_budget and marks.split(marked, opened=False).thinking is None:
        marked = text  # an ordinary answer, which a stop string may have ended
    parts = marks.split(marked, _starts_in_thought(builder, prompt, completion))
    if parts.thinking is not None:
        return Parts(
            tokenizer.without_special(parts.answer), tokenizer.without_special(parts.thinking), parts.unfinished
        )
    # A special token in the middle of a reply may be a mark that the template did not show.
    *earlier, last = [part for part in tokenizer.between_special(marked) if part.strip()] or [""]
    return Parts(last, "".join(earlier) or None)


def _marks(builder: Builder) -> Marks:
    with suppress(UsageError):  # a run without chat may have a template that does not work
        return builder.template.marks if builder.tokenizer.chat_template else Marks()
    return Marks()


def _starts_in_thought(builder: Builder, prompt: Prompt, completion: Completion) -> bool:
    if _ends_in_thought(builder, prompt):
        return True
    if not builder.chat:
        return False
    # All that comes before an announced answer is thinking. But a chat server may remove the announcement.
    is_verbatim = not builder.takes_chat or bool(completion.ids and builder.thinking_budget)
    return builder.template.opens_thought or (builder.template.announces_answer and is_verbatim)


def _ends_in_thought(builder: Builder, prompt: Prompt) -> bool:
    return last_opening_tag(builder.tokenizer.decode(prompt.ids[-TAIL_TOKENS:], special=True)) is not None
