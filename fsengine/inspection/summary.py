"""A statsmodels regression summary of the selected features."""

import html
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
lazy from statsmodels.discrete.discrete_model import MNLogit
lazy from statsmodels.duration.hazard_regression import PHReg
lazy from statsmodels.genmod import families
lazy from statsmodels.genmod.generalized_linear_model import GLM
lazy from statsmodels.regression.linear_model import OLS, WLS
lazy from statsmodels.tools.sm_exceptions import ModelWarning

from fsengine.errors import DataError, SpecError
from fsengine.kernels.arrays import Array
from fsengine.preprocessing.design import make_named_terms, standardize_terms
from fsengine.preprocessing.table import Table

CAVEAT = (
    "These p-values come after selection on the same rows, so they are too small. "
    "Refit on new rows for inference."
)
PENALTY_NOTE = (
    "A feature separates the outcomes, so the maximum likelihood estimate is infinite. "
    "These estimates are penalized by one pseudo-observation for each term."
)
MIN_RESIDUAL_VARIANCE = 1e-10  # of a standardized term; less is the Gram matrix's rounding error
# The most that one more Newton step may change a row's linear predictor. The change is about 0 at a
# maximum, and at least 1 under separation, however far the fit has gone.
MAX_NEWTON_STEP = 0.1


def summarize_model(table: Table, target: Any) -> Any:
    """Linear for numbers, logistic for classes, Poisson with an exposure and Cox with an event.
    With groups, standard errors are cluster-robust. Several targets give a dict of summaries."""
    if table.extra_targets:
        pairs = zip(table.split_by_target(), target, strict=True)
        return {label: summarize_model(single, label) for single, label in pairs}
    terms = {k: v for j in range(table.column_count) for k, v in make_named_terms(table, j).items()}
    inputs, notes = pd.DataFrame(terms, pd.RangeIndex(table.row_count)), [CAVEAT]
    if aliased := _find_aliased_terms(inputs):
        inputs = inputs.drop(columns=aliased)
        notes.append(f"Omitted, as collinear with earlier terms: {', '.join(aliased)}.")
    if inputs.shape[1] + 1 >= table.row_count:
        raise DataError(
            f"No summary: {table.row_count:,} rows are too few for {len(terms):,} terms"
        )
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        warnings.simplefilter("ignore", ModelWarning)  # `_run_fit` checks convergence itself
        if table.event is None:
            inputs.insert(0, "const", 1.0, allow_duplicates=True)
            fit_model = partial(_fit_regression, table, str(target), inputs)
            if (fit := _run_fit(fit_model)) is None:
                fit = _run_fit(partial(fit_model, inputs.shape[1] / table.row_count))
                notes.append(PENALTY_NOTE)
        else:
            fit = _run_fit(partial(_fit_cox, table, inputs))
        if fit is None:
            raise DataError(
                "No summary: the fit diverges, as it does if a feature separates the outcomes"
            )
        if table.event is None:
            summary = fit.summary()
            summary.add_extra_txt(notes)
        else:
            summary = fit.summary(yname=str(target))
            summary.add_text("\n".join(notes))
    # statsmodels does not escape column names in its HTML.
    summary._repr_html_ = lambda: f"<pre>{html.escape(summary.as_text())}</pre>"
    return summary


def _find_aliased_terms(inputs: pd.DataFrame) -> list[str]:
    """The terms that a constant and the earlier terms determine, by a Cholesky decomposition."""
    terms = standardize_terms(inputs.to_numpy(float, copy=True).T).terms
    covariance, aliased = terms @ terms.T / len(inputs), []
    for k, name in enumerate(inputs.columns):
        if covariance[k, k] < MIN_RESIDUAL_VARIANCE:
            aliased.append(name)
        else:
            covariance[k:, k:] -= np.outer(covariance[k:, k], covariance[k, k:] / covariance[k, k])
    return aliased


def _run_fit(fit_model: Callable[[], Any]) -> Any:
    """Return the fit, or None unless it is at a finite maximum of the likelihood."""
    try:
        fit = fit_model()
        if isinstance(model := fit.model, WLS):  # solved in closed form; OLS is a subclass
            return fit
        params = np.asarray(fit.params).ravel(order="F")
        # A GLM's observed Hessian is equal to the expected one, but NaN at a probability of 1.
        hessian = model.hessian(params, **{"observed": False} if isinstance(model, GLM) else {})
        step = np.linalg.solve(hessian, model.score(params))
    except SpecError, DataError:
        raise
    except ValueError:  # a singular Hessian, or a likelihood that overflows
        return None
    changes = model.exog @ step.reshape(model.exog.shape[1], -1, order="F")
    return fit if np.abs(changes).max() < MAX_NEWTON_STEP else None


def _fit_regression(table: Table, name: str, inputs: pd.DataFrame, prior_weight: float = 0) -> Any:
    """`prior_weight` shrinks each response toward the mean. That is a conjugate prior, under which
    the estimates are always finite (Clogg et al., 1991)."""

    def shrink_responses(responses: Any, mean: Any) -> Any:
        return (responses + prior_weight * mean) / (1 + prior_weight)

    options: dict[str, Any] = {}
    if table.group is not None:
        options = {"cov_type": "cluster", "cov_kwds": {"groups": table.group}}
    response, weight = pd.Series(table.target, name=name), table.weight
    if (exposure := table.exposure) is not None:
        response = shrink_responses(response, exposure * response.sum() / exposure.sum())
        model = GLM(response, inputs, families.Poisson(), exposure=exposure, var_weights=weight)
        return model.fit(**options or {"cov_type": "HC0"})  # also valid for overdispersed amounts
    if not table.class_count:
        model = OLS(response, inputs) if weight is None else WLS(response, inputs, weight)
        return model.fit(**options)
    if table.class_count == 2:
        positive = table.positive_class
        response = (response == positive).rename(f"{name} = {table.class_names[positive]}")
        response = shrink_responses(response, response.mean())
        return GLM(response, inputs, families.Binomial(), var_weights=weight).fit(**options)
    classes = pd.Categorical.from_codes(table.target, list(map(str, table.class_names)))
    model = _make_multinomial_class(weight)(pd.Series(classes, name=name), inputs)
    model.wendog = shrink_responses(model.wendog, model.wendog.mean(axis=0))
    return model.fit(disp=False, **options)


def _make_multinomial_class(weight: Array | None) -> Any:
    """statsmodels' MNLogit has no sample weights, so add them in a subclass."""
    if weight is None:
        return MNLogit

    class WeightedMNLogit(MNLogit):  # type: ignore[misc]
        def loglike(self, params: Array) -> float:
            return float(weight @ self.loglikeobs(params).sum(axis=1))

        def score_obs(self, params: Array) -> Array:
            return np.asarray(super().score_obs(params).T * weight).T

        def score(self, params: Array) -> Array:
            return np.asarray(self.score_obs(params).sum(axis=0))

        def loglike_and_score(self, params: Array) -> tuple[float, Array]:
            return self.loglike(params), self.score(params)

        def hessian(self, params: Array) -> Array:
            x = self.exog
            probabilities = self.cdf(x @ params.reshape(self.K, -1, order="F"))[:, 1:].T
            blocks = [
                [(x.T * (weight * a * (b - (i == k)))) @ x for k, b in enumerate(probabilities)]
                for i, a in enumerate(probabilities)
            ]
            return np.block(blocks)

    return WeightedMNLogit


def _fit_cox(table: Table, inputs: pd.DataFrame) -> Any:
    if table.weight is not None:
        raise SpecError("No summary: statsmodels' Cox model cannot honour columns.weight")
    if not inputs.shape[1]:
        raise DataError("No summary: a Cox model needs at least one feature")
    # Centering changes no coefficient and keeps the exponentials finite.
    return PHReg(table.target, inputs - inputs.mean(), table.event).fit(groups=table.group)
