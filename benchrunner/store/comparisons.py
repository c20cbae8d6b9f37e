"""What `compare` found of a run, kept in that run's folder so that its reports show it."""

from collections.abc import Iterator
from contextlib import suppress

from benchrunner import log
from benchrunner.files import digests
from benchrunner.files.atomic import write_json
from benchrunner.settings.run import ComparisonSettings
from benchrunner.store.stored import StoredRun
from benchrunner.store.summary import Compared

FOLDER = "comparisons"


def keep(run: StoredRun, result: Compared, baseline: StoredRun, asked: ComparisonSettings) -> None:
    """It replaces only a comparison with the same baseline and limits, so a looser one cannot erase a failure."""
    limits = [asked.margin, asked.tolerance, asked.confidence, asked.noise_floor is not None]
    name = f"{'same' if asked.same else 'margin'}-{digests.of_value([baseline.manifest.origin, *limits])[:8]}.json"
    path = run.path / FOLDER / name
    try:
        path.parent.mkdir(exist_ok=True)
        write_json(path, result.as_json() | {"candidate_sha256": run.sha256})
    except OSError as error:  # an archived run can still be compared
        log.warn(
            f"warning: the comparison was not stored in {run.path} ({error.strerror}), so reports will not show it."
        )


def read(run: StoredRun) -> Iterator[Compared]:
    """Those of the records as they are now."""
    for path in sorted((run.path / FOLDER).glob("*.json")):
        with suppress(OSError, ValueError):
            result = Compared.model_validate_json(path.read_bytes())
            if getattr(result, "candidate_sha256", None) == run.sha256:
                yield result
