"""The rule that a pass accounts for every planned example. No gate sees records that have not been through here."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean

from benchrunner.errors import UsageError
from benchrunner.store.manifest import PlannedTask
from benchrunner.store.records import noted_replies, reply_hash
from benchrunner.store.stored import StoredRun
from benchrunner.tasks.scoring import outcomes
from benchrunner.types import SCORE_EPSILON, Outcome, Record

MOST_ALIKE = 0.05  # the share of generated prompts that can equal another by chance
MOST_LISTED = 3  # example ids in one message


@dataclass(frozen=True)
class Account:
    problems: list[str]  # no further example can mend these
    missing: list[int]
    unanswered: str | None = None  # if some thought until their budget ended, which leaves the verdict open


def account(planned: PlannedTask, records: Sequence[Record], first_id: int = 0, generated: bool = False) -> Account:
    """`records` are all that were found, repeated ones too. One that the engine failed counts as missing."""
    ids = range(first_id, first_id + planned.examples)
    answered = [record for record in records if record.outcome != Outcome.ERROR]
    problems = list(_problems(planned, ids, answered))
    repeats = len(answered) - len({record.prompt_sha256 for record in answered})
    if generated and not (planned.prompt_hashes or problems) and repeats > MOST_ALIKE * len(answered):
        problems.append(f"{repeats} records repeat another's prompt")
    present = {record.id for record in answered}
    return Account(problems, [number for number in ids if number not in present], unanswered(records))


def unanswered(records: Sequence[Record]) -> str | None:
    """A reply that thought until its budget ended is neither right nor wrong."""
    if ids := [record.id for record in records if record.outcome == Outcome.OUT_OF_BUDGET]:
        return f"{len(ids)} of {len(records)} replies ran out of budget while thinking (example {_some(ids)})"
    return None


def collapsed(records: Sequence[Record]) -> str | None:
    """A reply that earns its score and then repeats one token is the usual sign of logits that are not numbers."""
    if ids := [record.id for record in records if record.score and outcomes.collapses(record)]:
        return f"{len(ids)} of {len(records)} replies repeat one token after their answer (example {_some(ids)})"
    return None


def overran(records: Sequence[Record]) -> str | None:
    if ids := [record.id for record in records if record.overran]:
        return (
            f"{len(ids)} of {len(records)} answers earn their score only with what was left of the thinking budget "
            f"(example {_some(ids)}). If answers may be that long, raise --max-new-tokens"
        )
    return None


def repeated(records: Sequence[Record], threshold: float | None) -> str | None:
    """An example that comes again is no new evidence. A few do by chance, and then they must not decide the gate."""
    distinct = {
        (record.prompt_sha256, str(record.ground_truth)): record.score
        for record in sorted(records, key=lambda record: -record.score)  # the last wins, so each keeps its worst
        if record.prompt_sha256
    }
    repeats = sum(bool(record.prompt_sha256) for record in records) - len(distinct)
    if not repeats:
        return None
    if repeats > MOST_ALIKE * len(records) or 100 * fmean(distinct.values()) < (threshold or 0) - SCORE_EPSILON:
        return f"{repeats} of {len(records)} examples repeat an earlier one. Remove the repeats"
    return None


def accounts(run: StoredRun) -> dict[str, Account]:
    identity = run.manifest.identity
    return {
        task: account(planned, run.records[task], identity["start"], f"{task}.lengths" in identity)
        for task, planned in run.manifest.tasks.items()
    }


def first_gap(run: StoredRun) -> str | None:
    """Why the run's records are not exactly the planned ones, each seen and answered by the model."""
    for task, tally in accounts(run).items():
        if tally.problems:
            return f"{task}: {tally.problems[0]}"
        if tally.missing:
            return f"{task} has no valid record of example {_some(tally.missing)}"
    return None


def foreign(run: StoredRun) -> str | None:
    """Another build's records answer the same prompts, so only the replies that the run noted tell them apart."""
    if (noted := noted_replies(run.path)) is None:
        return None
    for task, records in run.records.items():
        if ids := [record.id for record in records if reply_hash(record) not in noted]:
            return f"{task}: the replies to example {_some(ids)} are not those that this run recorded"
    return None


def whole(run: StoredRun) -> StoredRun:
    if gap := first_gap(run):
        raise UsageError(f"{run.path} is incomplete: {gap}.")
    return run


def _problems(planned: PlannedTask, ids: range, records: Sequence[Record]) -> Iterator[str]:
    if repeated := [number for number, count in Counter(record.id for record in records).items() if count > 1]:
        yield f"there are several records of example {_some(repeated)}"
    if unplanned := [record.id for record in records if record.id not in ids]:
        yield f"the records of example {_some(unplanned)} were never planned"
    if foreign := [r.id for r in records if planned.prompt_hashes.get(r.id, r.prompt_sha256) != r.prompt_sha256]:
        yield f"the records of example {_some(foreign)} answer other prompts than those planned"
    if not (repeated or unplanned or foreign):
        for length, count in Counter(record.length for record in records).items():
            if count > (due := planned.by_length.get(length, 0)):
                yield f"there are {count} records at {length} tokens, where {due} were planned"
    if lost := sum(record.outcome == Outcome.EVIDENCE_LOST for record in records):
        cut = sum(record.truncated > 0 for record in records)
        yield f"truncation cut {cut} of {len(records)} prompts and removed the needle from {lost}"


def _some(ids: Sequence[int]) -> str:
    listed = ", ".join(map(str, ids[:MOST_LISTED]))
    return f"{listed} and {len(ids) - MOST_LISTED} more" if len(ids) > MOST_LISTED else listed
