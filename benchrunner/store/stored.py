"""Reading a run folder. It needs no torch, MPI or model."""

import json
from dataclasses import dataclass
from operator import attrgetter
from pathlib import Path

from benchrunner.errors import UsageError
from benchrunner.files import digests
from benchrunner.store import records
from benchrunner.store.manifest import FORMAT, Manifest
from benchrunner.store.summary import Summary
from benchrunner.types import Record

MANIFEST, SUMMARY = "manifest.json", "summary.json"


@dataclass(frozen=True)
class StoredRun:
    path: Path
    manifest: Manifest
    records: dict[str, list[Record]]  # in id order

    @classmethod
    def read(cls, path: Path) -> "StoredRun":
        if not path.is_dir():
            raise UsageError(f"{path} is not a run folder.")
        manifest = read_manifest(path)
        return cls(path, manifest, {task: records.read(records.path_in(path, task))[0] for task in manifest.tasks})

    @property
    def sha256(self) -> str:
        """Of what a comparison rests on."""
        compared = attrgetter("id", "prompt_sha256", "text", "score", "output_ids", "output_logprobs")
        return digests.of_value({task: list(map(compared, own)) for task, own in self.records.items()})

    def is_copy_of(self, other: "StoredRun") -> bool:
        """Whether it is that folder, or has only records that were copied from there."""
        if self.path.resolve() == other.path.resolve():
            return True
        theirs = {(task, record.id): record for task, own in other.records.items() for record in own}
        copied = [theirs.get((task, record.id)) == record for task, own in self.records.items() for record in own]
        return self.manifest.origin == other.manifest.origin and bool(copied) and all(copied)


def read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST
    try:
        content = json.loads(path.read_bytes())
        if content["format"] > FORMAT:
            raise UsageError(f"{folder} is in format {content['format']}, from a newer benchrunner. Upgrade it.")
        if content.get("kind") == "audit":
            raise UsageError(f"{folder} holds an audit, not a run. `audit`, `explain` and `report` take it.")
        return Manifest.model_validate(content)
    except FileNotFoundError:
        raise UsageError(f"{folder} is not a run folder: it has no {MANIFEST}.") from None
    except (ValueError, KeyError, TypeError):
        raise UsageError(f"{path} is damaged or is not benchrunner's. A run can start again with --fresh.") from None


def read_summary(folder: Path, name: str = SUMMARY) -> Summary | None:
    try:
        return Summary.model_validate(json.loads((folder / name).read_bytes())).changed(folder=folder.absolute())
    except (OSError, ValueError):
        return None
