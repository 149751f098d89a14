"""Coordinates, in percent, and tick labels for the report's charts.

The charts are HTML and not images, so that labels wrap on narrow screens and follow the theme.
"""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

MAX_LINEAR_SIZE = 30  # on a longer linear axis, the small sizes would be indistinguishable


class Axis(NamedTuple):
    low: float
    high: float
    logarithmic: bool = False

    @classmethod
    def from_values(cls, values: Iterable[float], margin: float = 0.0) -> Axis:
        """An axis that spans the finite `values`, padded by the fraction `margin` at each end."""
        finite = [value for value in values if math.isfinite(value)] or [0.0]
        low, high = min(finite), max(finite)
        padding = (high - low) * margin if high > low else abs(high) / 10 or 1
        return cls(low - padding, high + padding)

    @classmethod
    def from_sizes(cls, sizes: Sequence[int]) -> Axis:
        low, high = min(sizes), max(sizes)
        return cls(low, max(high, low + 1), high > max(MAX_LINEAR_SIZE, 10 * low))

    def to_percent(self, value: float) -> float:
        """The position of `value`, clipped to the range 0 to 100."""
        low, high = self.low, self.high
        if self.logarithmic:
            low, high, value = map(math.log1p, (low, high, value))
        return round(100 * min(max((value - low) / (high - low), 0), 1), 2)

    def get_ticks(self, integer: bool = False) -> list[tuple[float, str]]:
        """A few round values, each with its label."""
        if self.logarithmic:
            mantissas = (1, 2, 5) if self.high <= 200 else (1, 3) if self.high <= 2000 else (1,)
            ticks = (mantissa * 10**exponent for exponent in range(10) for mantissa in mantissas)
            return [(tick, f"{tick:,}") for tick in ticks if self.low <= tick <= self.high]
        min_step = max((self.high - self.low) / 6, 1 if integer else 0)
        unit = 10.0 ** math.floor(math.log10(min_step))
        step = next(mantissa * unit for mantissa in (1, 2, 5, 10) if mantissa * unit >= min_step)
        multiples = range(math.ceil(self.low / step), math.floor(self.high / step) + 1)
        exponent = math.floor(math.log10(step))
        return [(k * step, _format_fixed(k * step, exponent)) for k in multiples]

    def format_value(self, value: float, as_percent: bool = False) -> str:
        """Format `value` with enough digits to distinguish the values on this axis."""
        if as_percent:
            exponent = math.floor(math.log10(100 * (self.high - self.low))) - 1
            return f"{_format_fixed(100 * value, min(exponent, 0))}%"
        return _format_fixed(value, math.floor(math.log10(self.high - self.low)) - 2)


def _format_fixed(value: float, exponent: int) -> str:
    """Format `value` so that its last digit has the weight `10**exponent`."""
    if exponent < -8 or abs(value) >= 1e15:
        digits = max(math.floor(math.log10(abs(value))) - exponent, 0) if value else 0
        return f"{value:.{min(digits, 15)}e}"
    return f"{value:z,.{max(-exponent, 0)}f}"


class Chart(NamedTuple):
    """A line chart, with an optional confidence band and horizontal reference line."""

    x: Axis
    y: Axis
    points: list[tuple[float, float]]
    band: list[tuple[float, float]]  # the vertices of a polygon
    reference: float | None

    def format_points(self, points: list[tuple[float, float]]) -> str:
        """The `points` attribute of an SVG element in a 100 by 100 view box."""
        x_axis, y_axis = self.x, self.y
        return " ".join(
            f"{x_axis.to_percent(x):g},{100 - y_axis.to_percent(y):g}" for x, y in points
        )


def make_chart(
    xs: Sequence[int],
    ys: Sequence[float],
    margins: Sequence[float] = (),
    reference: float | None = None,
) -> Chart:
    """`margins` are the half-widths of the confidence band; without them there is none."""
    upper = [(x, y + margin) for x, y, margin in zip(xs, ys, margins, strict=False)]
    lower = [(x, y - margin) for x, y, margin in zip(xs, ys, margins, strict=False)]
    band: list[tuple[float, float]] = [*upper, *reversed(lower)]
    y_values = [*ys, *(y for _, y in band), *([] if reference is None else [reference])]
    x_axis, y_axis = Axis.from_sizes(xs), Axis.from_values(y_values, 0.12)
    return Chart(x_axis, y_axis, list(zip(xs, ys, strict=True)), band, reference)
