"""What kind of reply an engine gave, and its score."""

import re
from dataclasses import dataclass

from benchrunner.tasks.scoring.matching import whole_word
from benchrunner.tasks.scoring.scorers import Scorer
from benchrunner.types import Answer, Outcome, Record

# One short fragment, four times or more, up to the reply's end.
_LOOP = re.compile(r"(.{1,40}?)\1{3,}", re.DOTALL)
_LOOP_WINDOW = 400
# Repeats of one token: fewer if they last until the budget ends, since a short budget leaves little room for them.
COLLAPSE, COLLAPSE_TO_THE_END = 8, 4
_TOKEN = r" ?(?:[^\W\d_]+|<[^<>\s]+>|\S)"
# A full stop after a digit may be a decimal point.
_SENTENCE_END = re.compile(r"([^\d.]\.|[!?\u3002])[\"')\]]*\s*\Z")


@dataclass(frozen=True)
class Grade:
    prediction: str
    thinking: str | None
    score: float
    outcome: Outcome
    answer_present: bool
    loops: bool = False  # whether the reply falls into a loop after earning its score
    overran: bool = False  # whether it earned its score only beyond the answer's budget


def grade(scorer: Scorer, reply: str, answer: Answer, *, out_of_budget: bool) -> Grade:
    prediction, thinking, unclosed = _without_thinking(reply)
    answers, right = scorer.answers(answer), scorer.right_reply(answer)
    score = scorer.score(prediction, answer) if prediction.strip() else 0.0
    if score > 0:
        outcome = Outcome.of(score)
    elif not prediction.strip():
        outcome = Outcome.CUT_OFF if unclosed or (out_of_budget and (thinking or not reply)) else Outcome.EMPTY
    elif out_of_budget and _loops(prediction.strip()) and not right.startswith(prediction.strip()):
        outcome = Outcome.REPEATING
    elif out_of_budget and not (scorer.attempted(prediction, answers) or _SENTENCE_END.search(prediction)):
        outcome = Outcome.CUT_OFF
    else:
        outcome = Outcome.WRONG
    after_answer = prediction.partition(right)[2] if right and right in prediction else prediction
    loops = score > 0 and out_of_budget and _loops(after_answer) and prediction not in right
    return Grade(prediction, thinking, score, outcome, score >= 1 or whole_word(prediction, [right]), loops)


def collapses(record: Record) -> bool:
    """Whether one token comes over and over after a reply's answer, to its end. Blanks are only padding."""
    answers = record.ground_truth if isinstance(record.ground_truth, list) else [record.ground_truth]
    rest = min((record.prediction.rpartition(str(answer) or " ")[2] for answer in answers), key=len, default="")
    repeats = COLLAPSE_TO_THE_END if record.loops else COLLAPSE
    ends_in_repeats = re.search(rf"({_TOKEN})\1{{{repeats - 1},}}\Z", rest.rstrip()[-_LOOP_WINDOW:])
    return bool(record.hides_tokens or (ends_in_repeats and rest.strip() not in str(record.ground_truth)))


def _without_thinking(reply: str) -> tuple[str, str | None, bool]:
    """The visible reply, the thinking, and whether that never ended. Some templates open the block in the prompt."""
    thought, closed, rest = reply.rpartition("</think>")
    visible, opened, unfinished = rest.partition("<think>")
    thinking = thought.replace("<think>", "") + unfinished if closed or opened else None
    return visible, thinking, bool(opened)


def _loops(text: str) -> bool:
    """Whether a loop makes up at least half of the reply's end. Matched backwards, so that it is anchored there."""
    tail = text[-_LOOP_WINDOW:]
    match = _LOOP.match(tail[::-1])
    return match is not None and 2 * match.end() >= len(tail)
