"""A search in words and a table."""

from collections.abc import Iterator, Sequence

from benchrunner.reports import terminal
from benchrunner.store.summary import SearchResult, Summary
from benchrunner.types import Finding, Verdict

STATES = {"open": "undecided", "screened": "no miss that fails it", "passed": "passes", "failed": "fails"}


def findings(result: SearchResult, recoveries: Sequence[int]) -> Iterator[Finding]:
    (low, high), goal = result.bracket, f"the {result.threshold:g}% threshold"
    if recoveries:
        reason = f"the score is not monotonic: it holds again at {', '.join(map(str, recoveries))} tokens"
        yield Finding(Verdict.MEASURED, reason, "monotonic")
    if low is None:
        yield Finding(Verdict.FAIL, f"{result.task} misses {goal} even at {high} tokens, the shortest tried", "search")
        return
    above = f"and misses it at {high}" if high else "the longest that was searched"
    reason = f"{result.task} meets {goal} at {low} tokens, on {result.by_length[low].planned} examples, {above}"
    yield Finding(Verdict.MEASURED, reason, "effective length", f"{low} tokens")


def rows(result: SearchResult) -> list[list[str]]:
    return [["length", "result", "right", "missed at depth", "prompt tokens"]] + [
        [
            str(length),
            STATES[tried.state],
            f"{round(tried.right, 1):g} of {len(tried.ids)}",
            ", ".join(f"{depth:.0f}%" for depth in tried.failing_depths),
            f"{tried.prompt_tokens:,}",
        ]
        for length, tried in result.by_length.items()
    ]


def results(summary: Summary) -> str:
    blocks = []
    if summary.search and summary.search.by_length:
        spent = f"The search spent {summary.search.prompt_tokens:,} prompt tokens."
        effective = f"Effective length: {summary.effective_length} tokens. " if summary.effective_length else ""
        blocks.append(f"{terminal.table(rows(summary.search), left=4)}\n{effective}{spent}")
    return "\n\n".join([*blocks, terminal.verdict(summary)])
