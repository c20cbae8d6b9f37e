"""Reading a run folder. It needs no torch, MPI or model."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchrunner.errors import UsageError
from benchrunner.files import digests
from benchrunner.runs import records
from benchrunner.runs.folder import SUMMARY, read_manifest
from benchrunner.types import Record
from benchrunner.verdicts.accounting import Account, Planned, account, some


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
        return cls(path, manifest, {task: records.read(records.path_in(path, task))[0] for task in manifest["tasks"]})

    def account(self, task: str) -> Account:
        stated, start = self.manifest["tasks"][task], self.manifest["identity"]["start"]
        planned = Planned(
            ids=range(start, start + stated["examples"]),
            by_length={int(length): count for length, count in stated["by_length"].items()},
            prompts={int(number): sha256 for number, sha256 in stated.get("prompt_hashes", {}).items()},
        )
        return account(task, planned, self.records[task])

    def gaps(self) -> list[str]:
        """Why its records are not exactly the planned ones, each seen and answered by the model."""
        found = []
        for task in self.manifest["tasks"]:
            own = self.account(task)
            found += [problem.reason for problem in own.problems]
            if own.missing:
                found.append(f"{task} has no valid record of example {some(own.missing)}")
        return found

    def whole(self) -> "StoredRun":
        if gaps := self.gaps():
            raise UsageError(f"{self.path} is incomplete: {gaps[0]}.")
        return self

    @property
    def origin(self) -> str:
        """The same for every attempt at one run, and for a copy of its folder."""
        first = [*self.manifest.get("earlier", ()), self.manifest][0]
        return self.manifest.get("run_id") or digests.of_value([first["started"], first["hosts"]])

    @property
    def sha256(self) -> str:
        """Of what a comparison rests on."""
        return digests.of_value(
            {
                task: [[r.id, r.prompt_sha256, r.text, r.score, r.output_ids, r.output_logprobs] for r in own]
                for task, own in self.records.items()
            }
        )

    def is_copy_of(self, other: "StoredRun") -> bool:
        """Whether it is that folder, or has only records that were copied from there."""
        if self.path.resolve() == other.path.resolve():
            return True
        theirs = {(task, record.id): record for task, own in other.records.items() for record in own}
        ours = [(task, record) for task, own in self.records.items() for record in own]
        return bool(ours) and self.origin == other.origin and all(theirs.get((task, r.id)) == r for task, r in ours)


def written_summary(folder: Path) -> dict[str, Any] | None:
    try:
        return json.loads((folder / SUMMARY).read_bytes())
    except (OSError, ValueError):
        return None
