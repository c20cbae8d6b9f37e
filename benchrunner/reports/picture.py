"""The heatmaps as a PNG."""

from collections.abc import Sequence
from pathlib import Path

from benchrunner.errors import UsageError
from benchrunner.gates.findings import by_length
from benchrunner.reports.cells import Shown, by_cell, right_of, shade, with_parts


def write(path: Path, runs: Sequence[Shown]) -> None:
    from matplotlib.figure import Figure
    from matplotlib.patches import Rectangle

    panels = []
    for name, shown in with_parts(runs):
        if shown.run and runs == [shown]:
            name = Path(shown.run.manifest.settings.engine.model).name
        for task, records in shown.records.items():
            cells: dict[tuple[int, float | None], list[float]] = dict(by_cell(records).items())
            if not cells:  # a task without depths gets one column
                cells = {(length, None): [r.score for r in group] for length, group in by_length(records).items()}
            if cells:
                panels.append((f"{name}, {task}: {shown.summary.verdict}", cells))
    if not panels:
        raise UsageError("There are no scores to draw.")
    heights = [1.1 + 0.42 * len({length for length, _ in cells}) for _, cells in panels]
    figure = Figure(figsize=(7.5, sum(heights)), layout="constrained")
    grid = figure.subplots(len(panels), squeeze=False, height_ratios=heights)
    for axes, (title, cells) in zip(grid.flat, panels, strict=True):
        lengths, depths = sorted({length for length, _ in cells}), sorted({d for _, d in cells}, key=lambda d: d or 0)
        for (length, depth), scores in cells.items():
            x, y, colours = depths.index(depth), lengths.index(length), shade(sum(scores) / len(scores))
            corner = (x - 0.5, y - 0.5)
            axes.add_patch(Rectangle(corner, 1, 1, facecolor=colours["paper"], edgecolor="white", linewidth=2))
            axes.text(x, y, right_of(scores), ha="center", va="center", color=colours["ink"])
        axes.set(xlim=(-0.5, len(depths) - 0.5), ylim=(len(lengths) - 0.5, -0.5))
        axes.set(xlabel="needle depth", ylabel="tokens")
        axes.set_xticks(range(len(depths)), ["all" if depth is None else f"{depth:.0f}%" for depth in depths])
        axes.set_yticks(range(len(lengths)), list(map(str, lengths)))
        axes.set_title(title, loc="left", parse_math=False)
        axes.tick_params(length=0)
        axes.set_frame_on(False)
    figure.savefig(path, format="png", dpi=120)
