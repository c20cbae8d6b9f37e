"""Reading a run folder. It needs no torch, MPI or model."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchrunner.errors import UsageError
from benchrunner.runs import records
from benchrunner.runs.folder import SUMMARY, read_manifest
from benchrunner.types import Record


@dataclass(frozen=True)
class StoredRun:
    path: Path
    manifest: dict[str, Any]
    records: dict[str, list[Record]]  # in id order

    @classmethod
    def read(cls, path: Path) -> "StoredRun":
        if not path.is_dir():
            raise UsageError(f"{path} is not a run folder.")
        manifest = read_manifest(path)
        found = {task: records.read(records.path_in(path, task))[0] for task in manifest["tasks"]}
        return cls(path, manifest, {task: [own[key] for key in sorted(own)] for task, own in found.items()})

    def whole(self) -> "StoredRun":
        """Itself, if the model saw and answered every example."""
        for task, planned in self.manifest["tasks"].items():
            valid = sum(record.outcome.counts for record in self.records[task])
            if valid != planned["examples"]:
                raise UsageError(
                    f"{self.path} is incomplete: {task} has {valid} valid records of {planned['examples']}."
                )
        return self


def written_summary(folder: Path) -> dict[str, Any] | None:
    try:
        return json.loads((folder / SUMMARY).read_bytes())
    except (OSError, ValueError):
        return None
