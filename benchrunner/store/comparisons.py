"""What `compare` found of a run, kept in that run's folder so that its reports show it."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from benchrunner import log
from benchrunner.files import digests
from benchrunner.files.atomic import write_json
from benchrunner.settings.run import ComparisonSettings
from benchrunner.store.stored import StoredRun, read_manifest
from benchrunner.store.summary import Compared
from benchrunner.types import Verdict

FOLDER = "comparisons"


def keep(run: StoredRun, result: Compared, baseline: StoredRun, asked: ComparisonSettings) -> None:
    """It replaces only a comparison with the same baseline and limits, so a looser one cannot erase a failure."""
    floor = asked.noise_floor is not None and read_manifest(asked.noise_floor).origin
    limits = [asked.margin, asked.tolerance, asked.confidence, floor]
    name = f"{'same' if asked.same else 'margin'}-{digests.of_value([baseline.manifest.origin, *limits])[:8]}.json"
    path = run.path / FOLDER / name
    bound = {"candidate_sha256": run.sha256, "candidate_origin": run.manifest.origin}
    try:
        path.parent.mkdir(exist_ok=True)
        write_json(path, result.as_json() | bound)
    except OSError as error:  # an archived run can still be compared
        log.warn(
            f"warning: the comparison was not stored in {run.path} ({error.strerror}), so reports will not show it."
        )


def read(run: StoredRun) -> Iterator[Compared]:
    """Those of the records as they are now. A failure also outlives the examples that have been added since."""
    for path in sorted((run.path / FOLDER).glob("*.json")):
        with suppress(OSError, ValueError):
            result = Compared.model_validate_json(path.read_bytes())
            has_failed = (
                result.verdict == Verdict.FAIL and getattr(result, "candidate_origin", None) == run.manifest.origin
            )
            if has_failed or getattr(result, "candidate_sha256", None) == run.sha256:
                yield result


def is_against(result: Compared, baseline: StoredRun) -> bool:
    if result.baseline_origin:
        return result.baseline_origin == baseline.manifest.origin
    return Path(result.baseline).resolve() == baseline.path.resolve()
