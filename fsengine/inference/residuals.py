"""Residuals prepared for score tests: weighted, centered and whitened across outputs."""

from dataclasses import dataclass

import numpy as np

from fsengine.inference.outliers import compute_huber_scores, winsorize_tails
from fsengine.inference.row_structure import RowStructure, get_row_structure
from fsengine.kernels.arrays import Array
from fsengine.preprocessing.table import Table
from fsengine.spec.defaults import MIN_VARIANCE_FRACTION


@dataclass
class StandardizedResiduals:
    values: Array  # outputs × rows, each output with variance 1
    excess: Array  # what winsorizing removed from `values`
    output_dof: Array  # degrees of freedom per output; they sum to K − 1 for K classes
    variance: Array | None  # each row's expected squared residual; None if constant
    hessian: Array | None  # each row's weighted Hessian for the intercept; None if constant
    numeric: bool  # the mean does not determine the variance, as it does for classes
    shrinkage: float  # a factor on the statistics, below 1 if the residuals are underdispersed
    effective_sample_size: float  # Kish's, from the weights
    structure: RowStructure | None  # None for independent rows

    @property
    def scale(self) -> Array | float:
        """Each row's expected standard deviation."""
        return 1.0 if self.variance is None else np.sqrt(self.variance)

    def compute_huber_scores(self) -> Array | None:
        """Return `values` with Huber's scores for each output that has symmetric heavy tails, or
        None if no output has."""
        if not self.numeric:
            return None
        values = self.values / self.scale
        scores = [compute_huber_scores(output) for output in values]
        if all(output is None for output in scores):
            return None
        outputs = [old if new is None else new for old, new in zip(values, scores, strict=True)]
        return np.asarray(np.array(outputs) * self.scale)


def standardize_residuals(
    table: Table, residuals: Array, hessians: Array | None = None, unclipped: Array | None = None
) -> StandardizedResiduals:
    """Prepare the input of a `ColumnTester`.

    Args:
        table: Supplies the weights and the dependence between rows.
        residuals: The unweighted negative gradients of a loss, outputs × rows.
        hessians: Its second derivatives, of the same shape; None if they are constant.
        unclipped: `residuals` without the winsorizing of the target, if it has any.
    """
    unclipped = residuals if unclipped is None else unclipped
    numeric, shrinkage = not (table.class_count and table.has_simple_target), 1.0
    ones = np.ones(table.row_count)
    weight = ones if table.weight is None else table.weight / table.weight.mean()
    curvature = ones[None]
    if hessians is not None:
        if not numeric:
            # Under perfect separation, the tiny residuals correlate with any proxy of the target.
            shrinkage = min(1.0, 2 * float((residuals**2).sum() / max(hessians.sum(), 1e-300)))
        if np.ptp(hessians, axis=1).any():
            mean_hessian = np.maximum(hessians.mean(axis=1, keepdims=True), 1e-300)
            curvature = np.maximum(hessians / mean_hessian, MIN_VARIANCE_FRACTION)
    if numeric:
        residuals = np.array([winsorize_tails(output, weight) for output in residuals])
    excess = (unclipped - residuals) * weight if numeric else np.zeros((len(residuals), 1))
    hessian = weight * curvature.mean(axis=0)
    residuals = residuals * weight
    residuals -= np.outer(residuals.sum(axis=1), hessian / hessian.sum())

    whitening, output_dof = _compute_whitening(residuals)
    values = whitening @ residuals
    homoscedastic = np.ptp(weight) == 0 and not np.ptp(curvature, axis=1).any()
    if len(curvature) > 1:
        curvature = (whitening**2 * residuals.var(axis=1)) @ curvature + 1e-300
    variance = curvature * weight**2
    if numeric and table.weight is not None:
        # Choose by likelihood between importance weights and precision weights, such as exposures.
        squares = values**2 + 1e-300
        variance = min(
            (variance, curvature * weight),
            key=lambda model: np.log(np.mean(squares / model)) + np.mean(np.log(model)),
        )
    variance /= variance.mean(axis=1, keepdims=True)
    return StandardizedResiduals(
        values,
        whitening @ excess,
        output_dof,
        None if homoscedastic else variance,
        None if homoscedastic else hessian,
        numeric,
        shrinkage,
        float(weight.sum() ** 2 / (weight @ weight)),
        get_row_structure(table),
    )


def _compute_whitening(residuals: Array) -> tuple[Array, Array]:
    """Return the ZCA whitening matrix and the degrees of freedom of each whitened output.

    ZCA stays closest to the original outputs, so that each still represents one class.
    """
    covariance = residuals @ residuals.T / residuals.shape[1]
    scale = np.sqrt(np.diag(covariance))
    scale = np.where(scale > 1e-9 * scale.max() + 1e-150, scale, np.inf)
    eigenvalues, eigenvectors = np.linalg.eigh(covariance / np.outer(scale, scale))
    eigenvalues, eigenvectors = eigenvalues[eigenvalues > 1e-6], eigenvectors[:, eigenvalues > 1e-6]
    dof = (eigenvectors**2).sum(axis=1)
    if not (nonzero := dof > 1e-9).any():
        return np.zeros((1, len(residuals))), np.ones(1)
    whitening = (eigenvectors / np.sqrt(eigenvalues)) @ eigenvectors.T / scale
    return whitening[nonzero] / np.sqrt(dof[nonzero, None]), dof[nonzero]
