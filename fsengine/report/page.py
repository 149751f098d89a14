"""Render the self-contained `report.html` and the notebook card."""

import math
from collections import Counter, defaultdict
from functools import cache
from itertools import pairwise
from typing import Any

import jinja2
import numpy as np
import yaml

from fsengine.report import wording
from fsengine.report.layout import Axis, Chart, make_chart
from fsengine.result.result import Result
from fsengine.result.tradeoff import Z_95, get_running_best, get_size_tradeoff, is_honest
from fsengine.result.verdicts import EvidenceLevel
lazy from fsengine.inspection.description import FeatureDescription

type Context = dict[str, Any]  # template variables


@cache
def _get_environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("fsengine.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals |= {"wording": wording, "Axis": Axis, "Z_95": Z_95}
    environment.tests["finite"] = math.isfinite
    environment.filters["count"] = "{:,}".format
    return environment


def render_card(selection: Result) -> str:
    return _get_environment().get_template("card.html").render(_get_feature_context(selection))


def render_report(selection: Result, description: FeatureDescription | None = None) -> str:
    """`description` adds the effects, interactions and rules, which reveal cell values."""
    axis_values = description.axis_values if description else {}
    return (_get_environment().get_template("report.html")).render(
        **_get_feature_context(selection),
        **_get_unselected_context(selection),
        **_get_path_context(selection),
        **_get_period_context(selection),
        is_honest=is_honest(selection),
        description=description,
        effect_axes={name: Axis.from_values(values, 0.03) for name, values in axis_values.items()},
        convergence_chart=_make_convergence_chart(selection),
        spec=yaml.safe_dump(
            selection.spec, sort_keys=False, allow_unicode=True, default_flow_style=None
        ),
    )


def insert_notices(report: bytes, notices: list[str]) -> bytes:
    """Put `notices` at the top of a rendered report, which may be from an earlier release."""
    if not notices:
        return report
    banner = _get_environment().get_template("notices.html").render(notices=notices)
    return report.replace(b"<body>", b"<body>\n" + banner.encode(), 1)


def _get_feature_context(selection: Result) -> Context:
    rows = selection.verdicts[: len(selection.features)]
    measured = [row for row in rows if row.get("contribution") is not None]
    upper_bounds = [row["contribution"] + Z_95 * row["error"] for row in measured]
    levels = [wording.get_evidence_level(selection, row) for row in rows]
    return {
        "selection": selection,
        "features": rows,
        "contribution_axis": Axis(0, max([*upper_bounds, 1e-9])) if measured else None,
        "has_substitutes": any("stand_ins" in row for row in rows),
        "has_frequencies": any("frequency" in row for row in rows),
        "proven_count": levels.count(EvidenceLevel.PROVEN),
    }


def _get_unselected_context(selection: Result) -> Context:
    rows = selection.verdicts[len(selection.features) :]
    labels_by_reason = defaultdict(list)  # the print layout states each reason once
    for row in rows:
        labels_by_reason[row["verdict"], row["reason"]].append(str(row["column"]))
    return {
        "unselected": [[str(row["column"]), row["verdict"], row["reason"]] for row in rows],
        "labels_by_reason": labels_by_reason,
        "verdict_counts": Counter(row["verdict"] for row in rows),
    }


def _get_path_context(selection: Result) -> Context:
    tradeoff = get_size_tradeoff(selection)
    points, chart = tradeoff.points, None
    if len(points) > 1:
        sizes, values = [point.size for point in points], [point.value for point in points]
        margins = [point.margin for point in points]
        chart = make_chart(sizes, values, margins if any(margins) else [], tradeoff.all_columns)
    subsets = [point.features for point in points]
    differences = [
        (_subtract_labels(subset, previous), _subtract_labels(previous, subset))
        for previous, subset in pairwise([[], *subsets])
    ]
    if not tradeoff.selected_point:
        subsets.append(selection.features)
    labels = dict.fromkeys(label for subset in subsets for label in subset)
    indices = {label: index for index, label in enumerate(labels)}
    return {
        "tradeoff": tradeoff,
        "path_chart": chart,
        "differences": differences,
        "literals": {label: _format_literal(label) for label in labels},
        "subsets": [[indices[label] for label in subset] for subset in subsets],
    }


def _subtract_labels(labels: list[Any], removed: list[Any]) -> list[Any]:
    removed_set = set(removed)
    return [label for label in labels if label not in removed_set]


def _format_literal(label: Any) -> str:
    """`label` as Python source code."""
    return repr(label.item() if isinstance(label, np.generic) else label)


def _get_period_context(selection: Result) -> Context:
    cells = {(row["column"], row["period"]): row for row in selection.periods}
    return {
        "periods": sorted({period for _, period in cells}),
        "period_cells": cells,
        "period_axis": Axis(0, max([1e-9, *(row["contribution"] for row in cells.values())])),
    }


def _make_convergence_chart(selection: Result) -> Chart | None:
    """A step chart of the best score so far; None unless a search maximised the score."""
    records = get_running_best(selection)
    if is_honest(selection) or len(records) < 3:
        return None
    corners = [records[0]]
    for (_, previous_score), (step, score) in pairwise(records):
        corners += [(step, previous_score), (step, score)]
    return make_chart([step for step, _ in corners], [score for _, score in corners])
