"""The matplotlib figures: `Selection.plot`, and the image in the Prefect artifact."""

import base64
import io
import textwrap
import warnings
from collections.abc import Callable
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from fsengine.report import wording
from fsengine.report.layout import Axis
from fsengine.result.result import Result
from fsengine.result.tradeoff import Z_95, get_size_tradeoff
from fsengine.result.verdicts import VerdictRow

TEXT_COLOR, MUTED_COLOR, AXIS_COLOR = "#1d2733", "#5b6773", "#c9d1d9"
ACCENT_COLOR, UNPROVEN_COLOR, WARNING_COLOR = "#0b7a75", "#9fd0cc", "#9a5200"
MAX_BARS = 20
MAX_LABEL_WIDTH = 36  # characters per line
OVERVIEW_WIDTH, LINE_HEIGHT = 11, 0.23  # inches
_TEXT_STYLE: Any = frozendict(parse_math=False, fontsize=9)  # a column may be named $x$


class _Figure(Figure):
    def _repr_png_(self) -> bytes:
        """Without this, a notebook displays a Figure only after pyplot has been used."""
        return self.render_bytes("png")

    def render_bytes(self, image_format: str) -> bytes:
        buffer = io.BytesIO()
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph")  # a label in a script that the font lacks
            self.savefig(buffer, format=image_format)
        return buffer.getvalue()


def render_data_uri(
    plot: Callable[[Axes, Result], None], selection: Result, form: str = "png"
) -> str:
    """Draw `plot` on a small figure, and encode it in the raster image format `form`."""
    figure = _Figure((5.6, 3.0), dpi=110, layout="constrained")
    plot(figure.add_subplot(), selection)
    return f"data:image/{form};base64,{base64.b64encode(figure.render_bytes(form)).decode()}"


def plot_overview(selection: Result) -> Figure:
    """The headline and the warnings, above the selection path and the contributions."""
    title_lines = _wrap_text(wording.describe_selection(selection), 105)
    lines = [(line, TEXT_COLOR, "bold") for line in title_lines]
    for sentence in wording.get_headline(selection):
        lines += [(line, TEXT_COLOR, "normal") for line in _wrap_text(sentence, 125)]
    for warning in selection.warnings:
        lines += [
            (line, WARNING_COLOR, "normal") for line in _wrap_text(f"Warning: {warning}", 125)
        ]
    rows = _get_bar_rows(selection)
    bars_height = sum(0.12 + 0.14 * len(_wrap_text(row["column"], MAX_LABEL_WIDTH)) for row in rows)
    plot_height = max(3.2, 1 + bars_height)
    height = LINE_HEIGHT * (len(lines) + 1) + plot_height
    figure = _Figure((OVERVIEW_WIDTH, height), layout="constrained")
    for index, (line, color, weight) in enumerate(lines):
        style = _TEXT_STYLE | {"fontsize": 10.5, "color": color, "weight": weight}
        figure.text(0.012, 1 - LINE_HEIGHT * (index + 0.5) / height, line, va="top", **style)
    figure.set_layout_engine("constrained", rect=(0, 0, 1, plot_height / height), w_pad=0.12)
    plots = [plot_score_by_size, plot_contributions] if rows else [plot_score_by_size]
    for index, plot in enumerate(plots, 1):
        plot(figure.add_subplot(1, len(plots), index), selection)
    return figure


def plot_score_by_size(axes: Axes, selection: Result) -> None:
    name, points, all_columns = tradeoff = get_size_tradeoff(selection)
    _style_axes(axes, "Score by number of columns", "columns", name)
    sizes = [point.size for point in points]
    axes.plot(sizes, [point.value for point in points], "o-", color=ACCENT_COLOR, markersize=4)
    if any(point.margin for point in points):
        lower = [point.value - point.margin for point in points]
        upper = [point.value + point.margin for point in points]
        axes.fill_between(sizes, lower, upper, color=ACCENT_COLOR, alpha=0.12, linewidth=0)
    if all_columns is not None:
        axes.axhline(all_columns, color=MUTED_COLOR, ls="--", linewidth=1, label="all columns")
    if selected := tradeoff.selected_point:
        x, y = selected.size, selected.value
        axes.plot(x, y, "o", color=TEXT_COLOR, mfc="none", ms=11, label="the answer")
    if selected or all_columns is not None:
        axes.legend(frameon=False, fontsize=9)
    x_axis = Axis.from_sizes(sizes or [0])
    if x_axis.logarithmic:
        axes.set_xscale("asinh")
        axes.minorticks_off()
    axes.set_xticks(*zip(*x_axis.get_ticks(integer=True), strict=True))
    axes.set_yticks(*zip(*Axis(*axes.get_ylim()).get_ticks(), strict=True))


def plot_contributions(axes: Axes, selection: Result) -> None:
    rows = _get_bar_rows(selection)[::-1]
    title = "Contribution"
    if len(rows) < len(selection.features):
        title += f" of the first {len(rows)}"
    if not all(row.get("proven") for row in rows):
        title += " (pale: not proven)"
    _style_axes(axes, title, "skill lost without it", "")
    axes.barh(
        range(len(rows)),
        [row["contribution"] for row in rows],
        xerr=[Z_95 * row["error"] for row in rows],
        color=[ACCENT_COLOR if row.get("proven") else UNPROVEN_COLOR for row in rows],
        ecolor=TEXT_COLOR,
        height=0.65,
    )
    labels = ["\n".join(_wrap_text(row["column"], MAX_LABEL_WIDTH)) for row in rows]
    axes.set_yticks(range(len(rows)), labels, color=TEXT_COLOR, **_TEXT_STYLE)
    axes.xaxis.set_major_formatter(PercentFormatter(1))


def _get_bar_rows(selection: Result) -> list[VerdictRow]:
    rows = selection.verdicts[: min(len(selection.features), MAX_BARS)]
    return [row for row in rows if row.get("contribution") is not None]


def _wrap_text(text: object, width: int) -> list[str]:
    return textwrap.wrap("".join(c if c.isprintable() else " " for c in str(text)), width)


def _style_axes(axes: Axes, title: str, x_label: str, y_label: str) -> None:
    axes.spines[["top", "right"]].set_visible(False)
    axes.spines[["left", "bottom"]].set_color(AXIS_COLOR)
    axes.tick_params(color=AXIS_COLOR, labelcolor=MUTED_COLOR, labelsize=9)
    axes.set_title(title, loc="left", color=TEXT_COLOR, fontsize=10)
    axes.set_xlabel(x_label, color=MUTED_COLOR, **_TEXT_STYLE)
    axes.set_ylabel(y_label, color=MUTED_COLOR, **_TEXT_STYLE)
