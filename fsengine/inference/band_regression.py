"""Feasible generalized least squares (GLS) with one variance estimate per frequency band.

`dof` stands for degrees of freedom.
"""

from collections.abc import Callable

import numpy as np

from fsengine.execution.threads import locked_cached_property
from fsengine.kernels.arrays import Array
from fsengine.kernels.p_values import compute_bounded_log_p, compute_chi2_log_p
from fsengine.model_selection.spectral import Partition, SpectralTransform
from fsengine.spec.defaults import MIN_SAMPLE_SIZE

ROUNDING_TOLERANCE = 1e-9  # for sums of squares


class BandRegression:
    """Spectral components of the residuals, whitened and with nuisance terms projected out.

    Each band is studentized by its own residuals, so its contribution to a score has an exact
    variance and is bounded. With few groups, this makes the test as accurate as a t-test.
    """

    def __init__(
        self, transform: SpectralTransform, residuals: Array, nuisance: Array, mask: Array
    ) -> None:
        """`residuals` and `nuisance` are variables × components; `mask` selects the components."""
        self._transform = transform
        self._indices = indices = np.flatnonzero(mask)
        dof, shape = transform.dof[indices], transform.variance_shape[indices]
        is_group_mean = transform.frequency[indices] == 0
        self.group_mean_indices = np.flatnonzero(is_group_mean)
        self._band_starts = np.flatnonzero(np.diff(transform.band[indices], prepend=-np.inf))
        self.band_sizes = np.diff(self._band_starts, append=len(indices))
        self._clusters = None
        if len(self.group_mean_indices) >= MIN_SAMPLE_SIZE:
            self._clusters = Partition(transform.cluster_ids[indices])
        intercept = np.sqrt(shape) * is_group_mean
        nuisance = np.vstack([nuisance[:, indices], intercept])
        min_variance = ROUNDING_TOLERANCE * np.mean(residuals**2)
        errors = residuals = residuals[:, indices]

        self._band_dof = self._sum_by_band(dof)
        for _ in range(2):  # the second iteration estimates the variances net of the nuisance terms
            variance = self._estimate_variances((errors**2).mean(axis=0), shape)
            self.weight = np.where(variance > min_variance, np.maximum(variance, 1e-300) ** -0.5, 0)
            self._basis = orthonormalize_terms(nuisance * self.weight)
            self.residuals = self._remove_nuisance(residuals * self.weight)
            errors = self.residuals * np.sqrt(variance)
            self._band_dof = np.maximum(self._sum_by_band(dof - (self._basis**2).sum(axis=0)), 0)
        self._dispersion = self._sum_by_band(self.residuals**2) / np.maximum(self._band_dof, 0.5)

    def _sum_by_band(self, values: Array) -> Array:
        return np.asarray(np.add.reduceat(values, self._band_starts, axis=-1))

    def _remove_nuisance(self, values: Array) -> Array:
        return np.asarray(values - (values @ self._basis.T) @ self._basis)

    def _estimate_variances(self, squares: Array, shape: Array) -> Array:
        """Fit each band by maximum likelihood over four powers of `shape`: 0 is white noise, 1 is
        a random walk, and 2 is steeper still."""
        models = np.array([np.ones_like(shape), np.sqrt(shape), shape, shape**2])
        scales = self._sum_by_band(squares / models) / np.maximum(self._band_dof, 0.5)
        deviance = self.band_sizes * np.log(scales + 1e-300) + self._sum_by_band(np.log(models))
        best = np.repeat(deviance.argmin(axis=0), self.band_sizes), np.arange(len(shape))
        return np.asarray(np.repeat(scales, self.band_sizes, axis=1)[best] * models[best])

    def whiten_terms(self, terms: Array) -> Array:
        """Whiten `terms` (columns × terms × components) and project out the nuisance terms."""
        terms = terms.take(self._indices, axis=2) * self.weight
        projected = self._remove_nuisance(terms)
        after, before = (np.einsum("ctm,ctm->ct", array, array) for array in (projected, terms))
        projected[after <= 1e-6 * before] = 0
        return projected

    def run_score_test(self, terms: Array, output_dof: Array, skewness: Array) -> Array:
        """Return each column's log p-value in a joint score test of its whitened `terms`.

        `skewness` (columns × outputs) is the score's over the rows, which the transform hides.
        """
        residuals = self.residuals
        orthonormalizer, rank = _compute_orthonormalizers(terms)
        scores = orthonormalizer @ (terms @ residuals.T)  # columns × dof × outputs
        explained = np.maximum((scores**2).sum(axis=1), 1e-300)
        fitted = (scores.transpose(0, 2, 1) @ orthonormalizer) @ terms
        direction = fitted / np.sqrt(explained)[:, :, None]

        leverage = direction**2
        band_variances = self._sum_by_band(leverage) * self._dispersion
        variance = np.maximum(band_variances.sum(axis=2), 1e-300)
        # The statistic's maximum over all possible residuals, by Cauchy-Schwarz in each band.
        bound = np.sqrt(band_variances * self._band_dof).sum(axis=2) ** 2 / variance
        bound = np.maximum(bound, 1e-9)
        statistic = np.minimum(explained / variance, bound * (1 - 1e-9))

        # Use the sandwich variance where it exceeds the model-based one.
        influence = direction * (residuals - fitted)
        if clusters := self._clusters:
            influence, leverage = clusters.compute_sums(influence), clusters.compute_sums(leverage)
        sandwich = (influence**2 / np.maximum(1 - leverage, 0.1)).sum(axis=2)
        wald = statistic / (1 - statistic / bound)
        inflation = np.maximum(wald * sandwich / explained, 1)
        volatility = self._estimate_volatility_inflation(fitted, statistic > rank[:, None] + 1)
        wald = np.minimum(
            _deflate_statistic(wald, inflation, (leverage**2).sum(axis=2)),
            _deflate_statistic(wald, *volatility),
        )
        robust_statistic = wald / (1 + wald / bound)

        # The score's skewness has a between-group part and a within-group part.
        between = direction[:, :, self.group_mean_indices]
        within_fraction = np.maximum(1 - (between**2).sum(axis=2), 0)
        group_means = residuals[:, self.group_mean_indices]
        third_moment = (group_means**3).sum(axis=1) / max(len(self.group_mean_indices), 1)
        between_skewness = (between**2 * between).sum(axis=2) * third_moment
        skewness = between_skewness + skewness * within_fraction**1.5
        statistic = np.minimum(robust_statistic, _compute_poisson_deviance(statistic, skewness))
        dof = rank * output_dof.sum()
        return compute_bounded_log_p(statistic @ output_dof, dof, bound @ output_dof)

    def run_likelihood_ratio_test(self, terms: Array, output_dof: Array, skewness: Array) -> Array:
        """Like `run_score_test`, by the Bartlett-corrected likelihood ratio of an unweighted fit.

        A seasonal effect dominates its band's variance estimate, so the score test has no power
        against it. This test uses the drop in that variance once the effect is removed.
        """
        scale = np.divide(1, self.weight, out=np.zeros_like(self.weight), where=self.weight > 0)
        orthonormalizer, rank = _compute_orthonormalizers(terms * scale)
        basis = orthonormalizer @ (terms * scale)
        fitted = ((self.residuals * scale) @ basis.transpose(0, 2, 1)) @ basis * self.weight
        model_dof = self._sum_by_band((basis**2).sum(axis=1))
        bartlett = np.where(self._band_dof - model_dof > 2, self._band_dof - model_dof / 2 - 1, 0)
        null_rss = self._sum_by_band(self.residuals**2)
        rss = self._sum_by_band((self.residuals - fitted) ** 2)
        log_ratios = np.log((null_rss + ROUNDING_TOLERANCE) / (rss + ROUNDING_TOLERANCE))
        statistic = np.maximum(np.einsum("ckb,cb->ck", log_ratios, bartlett), 0)
        volatility = self._estimate_volatility_inflation(fitted, statistic > rank[:, None] + 1)
        statistic = np.minimum(
            _deflate_statistic(statistic, *volatility),
            _compute_poisson_deviance(statistic, skewness),
        )
        return compute_chi2_log_p(statistic @ output_dof, rank * output_dof.sum())

    def _estimate_volatility_inflation(self, fitted: Array, mask: Array) -> tuple[Array, Array]:
        """Return the factor by which a score's variance rises because the fitted values and the
        errors are large on the same rows, and its inverse dof. Outside `mask` they are 1 and 0."""
        inflation, inverse_dof = np.ones(mask.shape), np.zeros(mask.shape)
        if not mask.any():
            return inflation, inverse_dof
        fitted = self._pad_components(fitted[mask])
        explained = np.einsum("cm,cm->c", fitted, fitted) + 1e-30
        for invert, residuals, component_count in self._time_domains:
            values = invert(fitted)
            squares = (residuals[np.nonzero(mask)[1]] - values) ** 2
            leverage = values**2 / explained[:, None]
            sandwich = np.einsum("ci,ci->c", leverage, squares) / (squares.mean(axis=1) + 1e-30)
            inflation[mask] += sandwich - leverage.sum(axis=1)
            concentration = np.einsum("ci,ci->c", leverage, leverage)
            inverse_dof[mask] += concentration * squares.shape[1] / component_count
        return np.maximum(inflation, 1), inverse_dof

    @locked_cached_property
    def _time_domains(self) -> list[tuple[Callable[[Array], Array], Array, int]]:
        """For each kind of component that the cluster-robust variance does not cover: the inverse
        transform, the residuals under it, and the number of components."""
        transform, residuals = self._transform, self._pad_components(self.residuals)
        period_count = int(np.count_nonzero(transform.cluster_ids[self._indices] < 0))
        other_count = 0 if self._clusters else len(self._indices) - period_count
        domains = (
            (transform.invert_period_components, period_count),
            (transform.invert_row_components, other_count),
        )
        return [(invert, invert(residuals), count) for invert, count in domains if count]

    def _pad_components(self, values: Array) -> Array:
        """Insert zeros for the components that this regression excludes."""
        padded = np.zeros((len(values), len(self._transform.band)), np.float32)
        padded[:, self._indices] = values
        return padded


def _deflate_statistic(statistic: Array, inflation: Array, inverse_dof: Array) -> Array:
    """Divide by an estimated variance `inflation`, take Satterthwaite's degrees of freedom, and map
    the resulting t² to a squared normal deviate. An inflation within one standard error of 1
    is ignored."""
    inflation = np.where(inflation > 1 + np.sqrt(2 * inverse_dof), inflation, 1)
    inverse_dof = np.maximum(inverse_dof * (1 - 1 / inflation) ** 2, 1e-12)
    return np.asarray(np.log1p(statistic / inflation * inverse_dof) / inverse_dof)


def _compute_orthonormalizers(terms: Array) -> tuple[Array, Array]:
    """Return, for each column, the matrix that makes its terms orthonormal, and their rank."""
    eigenvalues, eigenvectors = np.linalg.eigh(terms @ terms.transpose(0, 2, 1))
    nonzero = eigenvalues > np.maximum(1e-6 * eigenvalues[:, -1:], ROUNDING_TOLERANCE)
    scales = nonzero / np.sqrt(np.maximum(eigenvalues, ROUNDING_TOLERANCE))
    return (eigenvectors * scales[:, None]).transpose(0, 2, 1), nonzero.sum(axis=1)


def orthonormalize_terms(terms: Array) -> Array:
    """Return an orthonormal basis of the rows of `terms`."""
    terms = terms / np.maximum(np.linalg.norm(terms, axis=1, keepdims=True), 1e-300)
    eigenvalues, eigenvectors = np.linalg.eigh(terms @ terms.T)
    nonzero = eigenvalues > 1e-8
    return np.asarray((eigenvectors[:, nonzero] / np.sqrt(eigenvalues[nonzero])).T @ terms)


def _compute_poisson_deviance(statistic: Array, skewness: Array) -> Array:
    """Convert a squared z-score to the deviance of a Poisson count with the same `skewness`, for
    scores that are sums of a few rare events."""
    excess = np.maximum(np.sqrt(statistic) * skewness, 1e-4)
    return np.asarray(statistic * 2 * ((1 + excess) * np.log1p(excess) - excess) / excess**2)
