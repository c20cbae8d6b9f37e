"""The rule that a pass accounts for every planned example. No gate sees records that have not been through here."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from benchrunner.types import Finding, Outcome, Record, Verdict


@dataclass(frozen=True)
class Planned:
    """What one task's records must be."""

    ids: range
    by_length: Mapping[int, int]
    prompts: Mapping[int, str] = field(default_factory=dict)  # hashes by id, of the prompts that have been sent


@dataclass(frozen=True)
class Account:
    problems: list[Finding]  # no further example can mend these
    missing: list[int]


def account(task: str, planned: Planned, records: Sequence[Record]) -> Account:
    """`records` are all that were found, repeated ones too. One that the engine failed counts as missing."""
    answered = [record for record in records if record.outcome != Outcome.ERROR]
    problems = [Finding(Verdict.INVALID, f"{task}: {problem}") for problem in _problems(planned, answered)]
    present = {record.id for record in answered}
    return Account(problems, [number for number in planned.ids if number not in present])


def some(ids: Iterable[object]) -> str:
    shown = list(map(str, ids))
    return ", ".join(shown[:3]) + (f" and {len(shown) - 3} more" if len(shown) > 3 else "")


def _problems(planned: Planned, records: Sequence[Record]) -> Iterator[str]:
    if repeated := [number for number, count in Counter(record.id for record in records).items() if count > 1]:
        yield f"there are several records of example {some(repeated)}"
    if unplanned := [record.id for record in records if record.id not in planned.ids]:
        yield f"the records of example {some(unplanned)} were never planned"
    if foreign := [r.id for r in records if planned.prompts.get(r.id, r.prompt_sha256) != r.prompt_sha256]:
        yield f"the records of example {some(foreign)} answer other prompts than those planned"
    if not (repeated or unplanned or foreign):
        for length, count in Counter(record.length for record in records).items():
            if count > (due := planned.by_length.get(length, 0)):
                yield f"there are {count} records at {length} tokens, where {due} were planned"
    if lost := sum(record.outcome == Outcome.EVIDENCE_LOST for record in records):
        cut = sum(record.truncated > 0 for record in records)
        yield f"truncation cut {cut} of {len(records)} prompts and removed the needle from {lost}"
