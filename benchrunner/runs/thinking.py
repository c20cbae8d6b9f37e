"""Grading a reply that may hold a thought. Only its final answer earns a score."""

from dataclasses import replace

from benchrunner.models.thoughts import Marks, Parts, last_opening_tag
from benchrunner.prompts.builder import Builder
from benchrunner.scoring.outcomes import Grade, grade
from benchrunner.scoring.scorers import Scorer
from benchrunner.types import Completion, Outcome, Prompt

TAIL_TOKENS = 16  # enough to spell a tag that opens a thought


def may_think(builder: Builder, prompt: Prompt) -> bool:
    """A reply that we start is an answer from its first token, unless a file's own prompt opens a thought."""
    return not builder.cued or _ends_in_thought(builder, prompt)


def fault(builder: Builder, completion: Completion) -> str | None:
    """An engine that returns only text may have dropped the special tokens that set a thought apart."""
    if not builder.thinking_budget or completion.ids or completion.thinking is not None:
        return None
    marks, text = _marks(builder), completion.text or ""
    droppable = builder.tokenizer.without_special(marks.closing) != marks.closing
    if droppable and text and completion.finish == "stop" and marks.split(text, opened=False).thinking is None:
        return (
            f"the reply has neither token ids nor {marks.closing}, so its thinking cannot be told from its answer. "
            "Have the server keep special tokens, or give it a reasoning parser"
        )
    return None


def grade_answer(
    builder: Builder, scorer: Scorer, prompt: Prompt, completion: Completion, text: str, *, out_of_budget: bool
) -> Grade:
    """`text` is the reply without special tokens, up to any stop string."""
    tokenizer, parts = builder.tokenizer, _parts(builder, prompt, completion, text)
    answer, answer_budget = parts.answer, prompt.max_new_tokens - builder.thinking_budget
    if parts.thinking is None and builder.thinking_budget:
        if out_of_budget:  # it may be a thought whose marks are unknown
            return Grade("", answer, 0.0, Outcome.OUT_OF_BUDGET, False)
        # For the same reason, a reply that shows no thought gets no more room than it would have without thinking.
        if len(ids := tokenizer.encode(answer).ids) > answer_budget:
            answer, out_of_budget = tokenizer.decode(ids[:answer_budget]), True

    result = grade(scorer, answer, prompt.answer, out_of_budget=out_of_budget)
    if parts.thinking is None:
        return result
    result = replace(result, thinking=parts.thinking + (result.thinking or ""))
    crowded_out = result.score < 1 and tokenizer.count(answer) < answer_budget
    if out_of_budget and (parts.unfinished or crowded_out):
        return replace(result, score=0.0, outcome=Outcome.OUT_OF_BUDGET, loops=False)
    return replace(result, outcome=Outcome.CUT_OFF) if parts.unfinished and not answer.strip() else result


def _parts(builder: Builder, prompt: Prompt, completion: Completion, text: str) -> Parts:
    tokenizer, marks = builder.tokenizer, _marks(builder)
    if completion.thinking is not None:  # the server has taken the reply apart
        rest = marks.split(text, opened=False)
        thinking = completion.thinking + (rest.thinking or "")
        return Parts(tokenizer.without_special(rest.answer), thinking, rest.unfinished)
    # Marks may be special tokens, which only the ids are sure to have.
    marked = tokenizer.decode(completion.ids, special=True) if completion.ids and builder.thinking_budget else text
    parts = marks.split(marked, _starts_in_thought(builder, prompt, completion))
    if parts.thinking is not None:
        return Parts(
            tokenizer.without_special(parts.answer), tokenizer.without_special(parts.thinking), parts.unfinished
        )
    # A special token in the middle of a reply may be a mark that the template did not show.
    *earlier, last = [part for part in tokenizer.between_special(marked) if part.strip()] or [""]
    return Parts(last, "".join(earlier) or None)


def _marks(builder: Builder) -> Marks:
    return builder.template.marks if builder.tokenizer.chat_template else Marks()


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
