from pathlib import Path
from typing import Annotated

import typer

from benchrunner.cli import values
from benchrunner.cli.options import ReferenceSpec
from benchrunner.reports import console


def record_reference(
    ctx: typer.Context,
    run: Path,
    out: Annotated[Path, typer.Option(metavar="FILE", help="Added to, if it exists.")] = Path(
        "results/references.yaml"
    ),
    reference_spec: ReferenceSpec = None,
) -> int:
    """Record a run's scores as references for --reference."""
    from benchrunner.runs import references
    from benchrunner.runs.stored import StoredRun

    count = references.record(StoredRun.read(run).whole(), out, values.pairs(reference_spec or (), "--reference-spec"))
    console.say(f"Recorded {count} reference(s) in {out}")
    return 0
