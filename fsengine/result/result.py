"""The stored fields of a finished run. Reports read these; `Selection` adds the operations."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

MAX_STORED_HISTORY = 100_000
MEDIUM_EFFECT = 0.3  # a correlation, by Cohen's convention
COLUMN_FIELDS = [
    "column", "verdict", "reason", "contribution", "error", "p_value", "redundant_with",
    "stand_ins", "leak", "proven", "q_value", "frequency",
]  # fmt: skip


class History:
    """The scored subsets, as indices into `labels`. `steps` numbers them after downsampling."""

    # Not a dataclass or a tuple, because Prefect would traverse every subset in a flow's result.
    def __init__(
        self,
        labels: list[Any],
        subsets: Sequence[Sequence[int]],
        scores: list[float],
        steps: list[int] | None = None,
    ) -> None:
        self.labels, self.subsets, self.scores, self.steps = labels, subsets, scores, steps

    def get_best_by_size(self) -> list[dict[str, Any]]:
        """The best subset of each size, as rows of `Result.sizes`."""
        best: dict[int, tuple[float, Sequence[int]]] = {}
        for subset, score in zip(self.subsets, self.scores, strict=True):
            if len(subset) not in best or score > best[len(subset)][0]:
                best[len(subset)] = score, subset
        return [
            {
                "size": size,
                "score": score,
                "error": None,
                "features": [self.labels[j] for j in subset],
            }
            for size, (score, subset) in sorted(best.items())
        ]

    def downsample(self) -> History:
        """Past MAX_STORED_HISTORY, keep a regular sample and each improvement within a size."""
        if len(self.scores) <= MAX_STORED_HISTORY:
            return self
        scores, sizes = pd.Series(self.scores), [len(subset) for subset in self.subsets]
        running_best = scores.groupby(sizes).cummax()
        mask = ~pd.DataFrame({"size": sizes, "best": running_best}).duplicated().to_numpy()
        mask[:: 2 * len(mask) // MAX_STORED_HISTORY] = True
        steps = np.flatnonzero(mask).tolist()
        return History(
            self.labels, [self.subsets[k] for k in steps], [self.scores[k] for k in steps], steps
        )


@dataclass(eq=False, repr=False)
class Result:
    """The fields that `Selection` documents, and the frames derived from them."""

    features: list[Any]
    searched: list[Any]
    score: float | None
    score_name: str
    score_note: str
    stopped_by: str
    evaluations: dict[str, int]
    target: Any
    task: str
    confirmed: bool
    rows: dict[str, int]
    warnings: list[str]
    interactions: list[list[Any]]
    coverage: list[str]
    assessment: dict[str, Any] | None
    changes: dict[str, Any] | None
    spec: dict[str, Any]
    fingerprint: str
    key: str | None
    versions: dict[str, str]
    created: str
    seconds: float
    verdicts: list[dict[str, Any]]
    scored: History
    started: str
    sizes: list[dict[str, Any]]
    ranking: list[Any]
    score_all_columns: float | None
    metric: dict[str, Any] | None
    periods: list[dict[str, Any]]
    kinds: list[str]
    dependence: dict[str, Any]
    source: dict[str, Any]
    weakest_effect: float | None
    # Publishing sets these.
    summaries: list[dict[str, Any]] = field(default_factory=list, kw_only=True)
    pinned: bool = field(default=False, kw_only=True)

    @cached_property
    def path(self) -> pd.DataFrame:
        """A row for each size tried: `size`, `score`, its standard `error`, and the `features`.

        A named search fills it from its history, so those scores are optimistic and have no error.
        """
        frame = pd.DataFrame(self.sizes, columns=["size", "score", "error", "features"])
        return frame.astype({"size": int, "score": float, "error": float})

    def at(self, size: int) -> list[Any]:
        """The best list of a size, with no new search.

        Beyond the columns that have evidence, it is padded from `ranking` until that ends. A
        group from `columns.together` is in or out as a whole.

        Parameters
        ----------
        size : int
            The number of columns.

        Raises
        ------
        ValueError
            The size is negative.
        """
        if size < 0:
            raise ValueError(f"size cannot be negative, but is {size}")
        rows = [row for row in self.sizes if row["size"] <= size]
        best = rows[-1]["features"] if rows else []
        names = {row["column"]: row["together"] for row in self.verdicts if "together" in row}
        selected = dict.fromkeys(best)
        for label in self.ranking:
            group = [k for k in names if names[k] == names[label]] if label in names else [label]
            if label not in selected and len(selected) + len(group) <= size:
                selected |= dict.fromkeys(group)
        return list(selected)

    @cached_property
    def interchangeable(self) -> dict[Any, list[Any]]:
        """Each feature that represents a group, with the columns that could take its role."""
        return {row["column"]: row["stand_ins"] for row in self.verdicts if row.get("stand_ins")}

    @cached_property
    def by_period(self) -> pd.DataFrame:
        """With a time column: each feature's contribution (rows) in each period (columns)."""
        frame = pd.DataFrame(self.periods, columns=["column", "period", "contribution"])
        return frame.pivot_table("contribution", "column", "period", sort=False)

    @cached_property
    def columns(self) -> pd.DataFrame:
        """A row for every input `column` but the target, with its `verdict` and the `reason`.

        Also `contribution` and its `error`, `p_value`, `q_value`, `proven`, `redundant_with`,
        `stand_ins`, `leak`, and the `frequency` with which the column is selected in resamples of
        the rows, or with `assess` in its folds.
        """
        frame = pd.DataFrame(self.verdicts, columns=COLUMN_FIELDS, dtype=object)
        frame = frame.astype(
            dict.fromkeys(["contribution", "error", "p_value", "q_value", "frequency"], float)
            | dict.fromkeys(["verdict", "reason"], "str")
        )
        frame["stand_ins"] = [row.get("stand_ins", []) for row in self.verdicts]
        frame["leak"] = frame["leak"].notna()
        frame["proven"] = np.array([row.get("proven", False) for row in self.verdicts], bool)
        if self.assessment:
            frequency = dict(self.assessment["frequency"])
            frame["frequency"] = [frequency.get(label, 0.0) for label in frame["column"]]
        return frame

    @cached_property
    def history(self) -> pd.DataFrame:
        """The scored subsets, in the order of the search: `features`, `size` and `score`."""
        labels, subsets, scores, steps = vars(self.scored).values()
        return pd.DataFrame(
            {
                "features": pd.Series([tuple(labels[j] for j in s) for s in subsets], dtype=object),
                "size": np.array([len(subset) for subset in subsets], int),
                "score": np.array(scores, float),
            }
        ).set_axis(pd.Index(range(len(scores)) if steps is None else steps, name="step"))

    @property
    def leaks(self) -> list[Any]:
        """The columns that were flagged as likely leaks, whether excluded or not."""
        return [row["column"] for row in self.verdicts if row.get("leak")]
