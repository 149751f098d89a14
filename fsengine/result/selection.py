"""The result of a run, as users see it."""

import os
import posixpath
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, fields
from typing import Any

import pandas as pd
lazy from matplotlib.figure import Figure

from fsengine.errors import DataError, redact_messages
from fsengine.io.storage import Directory
from fsengine.result.formats import SELECTION_FILE, decode_fields, encode_result
from fsengine.result.result import Result
lazy from fsengine.inspection.rules import find_rules
lazy from fsengine.inspection.summary import summarize_model
lazy from fsengine.preprocessing.table import Table
lazy from fsengine.report.page import render_card
lazy from fsengine.report.plots import plot_overview
lazy from fsengine.result.applying import apply_selection
lazy from fsengine.result.features import load_feature_table


@dataclass(eq=False, repr=False)
class Selection(Result):
    """The selected columns, and why each column is in or out.

    It holds no cell value once it is pickled or stored.

    Attributes
    ----------
    features : list
        The selected labels, in the order in which they enter the path. Features that were already
        stored in `output` keep their order.
    kinds : list of str
        The type of each feature: `number`, `date`, `duration` or `category`.
    searched : list
        The search's best subset, before confirmation.
    confirmed : bool
        Whether the features were tested; false only with a named search and `confirm=False`.
    score : float or None
        For the default, the skill of `features`: the fraction of a constant prediction's held-out
        loss that they remove. With a named search or fitness, the fitness of `searched`.
    score_name : str
        What `score` measures.
    score_note : str
        Begins with "honest" or "optimistic", and says why.
    score_all_columns : float or None
        The skill of all columns on the same folds. Only the default has it.
    metric : dict or None
        The same comparison in a familiar metric, such as R² or AUC: `name`, `selected` and
        `all_columns`. Only the default has it.
    assessment : dict or None
        With `assess`: `metric`, `folds`, `selected`, `selected_error`, `all_columns`,
        `all_columns_error`, `chance`, and `frequency`, which pairs each column with the fraction
        of the folds that selected it.
    interactions : list of lists
        Sets of features that interact.
    coverage : list of str
        Which sets of columns the last scan for interactions covered, in sentences.
    weakest_effect : float or None
        The smallest correlation with the target that a table of this size would likely prove.
    warnings : list of str
        Likely leaks, repeated rows, an exhausted budget, and so on.
    changes : dict or None
        The difference from the selection stored in `output`: `since`, `added`, `dropped` and
        `kept_previous`. Where they apply, also `missing` (dropped, and absent from the table),
        `previous_target`, the time at which it was `promoted`, and `health`: a dict for each
        stored feature that has shifted, with its `column` and any of `kind` and `missing_rate`,
        each as [before, after], and `psi`.
    pinned : bool
        Whether `fsengine promote --pin` keeps later runs from replacing it.
    target : label or list of labels
        The target's name.
    task : str
        `regression`, `classification`, `rate`, `survival` or `multi-target`.
    rows : dict
        How many were `read` and `used`. Where they apply, also those left out as `invalid`,
        `without_target`, `without_weight`, `without_exposure` or `without_frequency`,
        the `cases` of a table of counts, and the rows whose target was `winsorized`.
    dependence : dict
        What was inferred about the rows: `notes` in sentences, and any `entities`,
        `entity_column`, `score_new_entities`, `copies`, `interpolated`, `clusters`, `coordinates`,
        `serial` and `order_column`.
    source : dict
        What was read: `kind`, `notes` in sentences, and any `files`, `version` and `sampled` rows.
        Empty for a frame that was used whole.
    stopped_by : str
        `convergence`, or the budget that ended the search: `seconds` or `evaluations`.
    evaluations : dict
        The subsets and steps `computed` in this attempt, and `reused` from checkpoints.
    spec : dict
        The spec, with every default written out.
    fingerprint : str
        A digest of the table's content.
    key : str or None
        The name of the run's checkpoint directory; None if it kept no checkpoints.
    versions : dict
        Of fsengine and the libraries that compute its scores.
    started : str
        When the run began to read its data, in ISO 8601 and UTC.
    created : str
        When the selection was complete.
    seconds : float
        How long this attempt took, after reading the table.
    ranking : list
        All candidate columns in order, the features first. `at` fills untried sizes from it.
    verdicts : list of dict
        `columns` as plain data.
    sizes : list of dict
        `path` as plain data. The default's rows also hold their `metric`.
    periods : list of dict
        `by_period` as plain data, with each contribution's `error`.
    summaries : list of dict
        Each feature's missing rate and hashed histogram, for the next run's `health`. Only a run
        with an `output` has them.
    scored : History
        `history` in a compact form.
    values : Table or None
        The features' and the target's values, in the process that made the selection only.
    """

    values: Table | None = None

    def apply(self, frame: Any, keep: Sequence[Hashable] | str = ()) -> Any:
        """Select the features from new data, keeping its index, row order and types.

        Parameters
        ----------
        frame : frame or path
            A pandas, Arrow or Polars frame, or a file, which is read with the run's options.
        keep : label or list of labels
            Further columns, such as an id, to follow the features.

        Returns
        -------
        frame
            Of the kind that was given; a pandas frame for a path.

        Raises
        ------
        DataError
            A column is missing, or a feature is not of the kind that `kinds` records.
        """
        keep = [keep] if isinstance(keep, str) else keep
        return apply_selection(frame, self.features, keep, self.kinds, self.spec)

    def rules(self, data: Any = None) -> pd.DataFrame:
        """Up to six readable rules over the strongest features, the most informative first.

        Parameters
        ----------
        data : frame or path, optional
            The rows to describe. By default the run's own; for a stored selection, the spec's
            source as it is now.

        Returns
        -------
        DataFrame
            `rule`, `outcome`, the `rows` that meet it, the outcome's `share` in them and its
            `usual` share, and their ratio, `lift`.

        Raises
        ------
        DataError
            There is no table to read, or it lacks a feature or the target.
        """
        return find_rules(self.table(data), self.target)

    def summary(self, data: Any = None) -> Any:
        """A linear, logistic, Poisson or Cox fit on the features, as suits the target.

        Its p-values ignore the selection, and so are too small.

        Parameters
        ----------
        data : frame or path, optional
            As for `rules`.

        Returns
        -------
        Summary
            statsmodels' table; for several targets, a dict with one for each.

        Raises
        ------
        DataError
            As for `rules`; or the features are collinear, or separate a class perfectly.
        SpecError
            A Cox model was asked to take `columns.weight`.
        """
        return summarize_model(self.table(data), self.target)

    def plot(self) -> Figure:
        """A matplotlib figure of the path and the features' contributions."""
        return plot_overview(self)

    def table(self, data: Any = None) -> Table:
        """The features and the target in the engine's own encoding, as `rules` reads them.

        Parameters
        ----------
        data : frame or path, optional
            As for `rules`.

        Raises
        ------
        DataError
            As for `rules`.
        """
        if data is None and self.values is not None:
            return self.values
        return load_feature_table(data, self.features, self.task, self.spec)

    def __getstate__(self) -> dict[str, Any]:
        """Omit `values`, the cached frames and the cell values in messages."""
        return {field.name: redact_messages(getattr(self, field.name)) for field in fields(Result)}

    def __repr__(self) -> str:
        return f"Selection(target={self.target!r}, features={self.features!r})"

    def _repr_html_(self) -> str:
        return render_card(self)

    def to_json(self) -> str:
        """The text of `selection.json`. It has one key per line, so it is easy to diff."""
        return encode_result(self)

    @classmethod
    def from_json(cls, text: str | bytes) -> Selection:
        """A selection from what `to_json` wrote, in this release or an earlier one.

        Parameters
        ----------
        text : str or bytes
            The content of a `selection.json`.

        Raises
        ------
        DataError
            It is damaged, or has a later release's format.
        """
        return cls(**decode_fields(text))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Selection:
        """Read a stored selection.

        Parameters
        ----------
        path : str or path
            A `selection.json` or the output directory that holds one; either may be a URL.

        Raises
        ------
        DataError
            There is none, it is damaged, or it has a later release's format.
        """
        location = os.fspath(path)
        directory, name = posixpath.split(location)
        if not name.endswith(".json") and not os.path.isfile(location):
            directory, name = location, SELECTION_FILE
        try:
            return cls.from_json(Directory(directory).read_bytes(name))
        except FileNotFoundError:
            raise DataError(f"There is no selection at {location}") from None
