"""Line charts, laid out here and drawn by report.html.jinja."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

LEFT, RIGHT, TOP, BOTTOM = 80, 600, 14, 174  # of the plot area
MARGIN, MOST_LABELS = 36, 7


@dataclass(frozen=True)
class Chart:
    caption: str
    x_title: str
    labels: Sequence[str]  # one for each place along the x axis
    series: Mapping[str, Sequence[float | None]]
    intervals: Mapping[str, Sequence[tuple[float, float] | None]] | None = None
    percent: bool = False
    rule: float | None = None  # a limit, drawn across
    marked: int | None = None  # a place, drawn upright
    places: Sequence[float] | None = None  # along the x axis, if they are not evenly spaced

    @property
    def levels(self) -> list[tuple[str, float]]:
        top = self._top
        return [(f"{top * n / 4:,.6g}{'%' if self.percent else ''}", self.y(top * n / 4)) for n in range(5)]

    @property
    def ticks(self) -> list[tuple[str, float]]:
        step = math.ceil(len(self.labels) / MOST_LABELS)
        return [(label, self.x(index)) for index, label in enumerate(self.labels) if index % step == 0]

    def points(self, name: str) -> list[dict[str, object]]:
        intervals = (self.intervals or {}).get(name) or [None] * len(self.labels)
        nudge = 5 * (list(self.series).index(name) - (len(self.series) - 1) / 2)  # so that equal values both show
        return [
            {"x": self.x(index) + nudge, "y": self.y(value), "interval": interval and list(map(self.y, interval))}
            for index, (value, interval) in enumerate(zip(self.series[name], intervals, strict=True))
            if value is not None
        ]

    def x(self, index: int) -> float:
        places = self.places or range(len(self.labels))
        span = places[-1] - places[0]
        share = (places[index] - places[0]) / span if span else 0.5
        return round(LEFT + MARGIN + (RIGHT - LEFT - 2 * MARGIN) * share, 1)

    def y(self, value: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * min(value / self._top, 1), 1)

    @property
    def _top(self) -> float:
        """A round number whose quarters are round too."""
        if self.percent:
            return 100
        known = [value for values in self.series.values() for value in values if value and math.isfinite(value)]
        largest = max([*known, self.rule or 0]) or 1
        unit = 10 ** math.floor(math.log10(largest))
        return next(n * unit for n in (1, 2, 4, 6, 8, 10) if n * unit >= largest)
