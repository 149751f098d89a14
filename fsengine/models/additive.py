"""Ridge regression on the terms of an additive model, for any loss.

scikit-learn's solvers support three losses, reject a fold that lacks a class, and take longer to
validate their input than these fits take.
"""

from dataclasses import dataclass

import numpy as np
from scipy.linalg import lapack

from fsengine.kernels.arrays import Array
from fsengine.models.losses import Loss
from fsengine.spec.defaults import MAX_ITERATIONS

# Multiplied by the column count. The smallest let the linear terms fit the difference of two
# nearly collinear columns.
RIDGE_PENALTIES = (8.0, 1.0, 0.1, 3e-3, 3e-5)


def get_float_dtype(row_count: int) -> type:
    """float32 is twice as fast, and only small tables need the smallest penalties."""
    return np.float64 if row_count < 500 else np.float32


@dataclass(frozen=True, eq=False)
class DesignMatrix:
    terms: Array  # of shape (terms, rows); the first term is the intercept
    block_starts: Array  # the index of each block's first term, which is its linear term

    def get_penalties(self, penalty: float) -> Array:
        """`penalty` for linear terms, more for nonlinear terms, and none for the intercept."""
        penalties = np.full(len(self.terms), max(4.0 * penalty, 1.0))
        penalties[self.block_starts] = penalty
        penalties[0] = 1e-9
        return penalties


def multiply_matrices(terms: Array, other: Array) -> Array:
    """Multiply in the dtype of `terms`, which avoids copying them."""
    return np.asarray(terms @ other.astype(terms.dtype, copy=False), float)


class Ridge:
    """Nonlinear conjugate gradients, preconditioned by the Hessian at the null model. For squared
    loss the first step is exact."""

    def __init__(self, terms: Array, loss: Loss, weight: Array) -> None:
        self.terms, self.loss, self.weight = terms, loss, weight
        self.baseline = loss.predict_baseline(weight, len(weight))
        residuals, self.curvature = loss.compute_gradients(self.baseline)
        scaled = terms * np.sqrt(weight * self.curvature.mean(axis=1), dtype=terms.dtype)
        # All outputs share one Gram matrix, which would make a rare class converge too slowly.
        self._output_scales = np.sqrt(self.curvature.mean() / (self.curvature.mean(axis=0) + 1e-12))
        self.gram = (scaled @ scaled.T).astype(float)
        self.negative_gradient = multiply_matrices(terms, residuals * weight[:, None])

    def _factorize_hessian(self, penalties: Array) -> Array:
        # The jitter keeps the matrix positive definite despite rounding in the Gram matrix.
        jitter = 30 * np.finfo(self.terms.dtype).eps * self.gram.diagonal()
        return np.asarray(lapack.dpotrf(self.gram + np.diag(penalties + jitter))[0])

    def solve_quadratic(self, penalties: Array) -> Array:
        """Minimize the loss's quadratic approximation, which suffices to choose a penalty."""
        factor = self._factorize_hessian(penalties)
        return np.asarray(lapack.dpotrs(factor, self.negative_gradient)[0])

    def solve(
        self, penalties: Array, max_iterations: int = MAX_ITERATIONS, tolerance: float = 1e-3
    ) -> Array:
        """Each term's coefficients. Stops at a relative improvement below `tolerance`."""
        factor, weight = self._factorize_hessian(penalties), self.weight[:, None]
        penalties = penalties[:, None]
        descent, curvature, raw = self.negative_gradient, self.curvature, self.baseline
        objective = self.weight @ self.loss.compute_losses(raw)
        beta, direction = np.zeros_like(descent), np.zeros_like(descent)
        previous_descent, norm = descent, np.inf
        for _ in range(max_iterations):
            preconditioned = lapack.dpotrs(factor, descent)[0] * self._output_scales
            momentum = max(np.vdot(preconditioned, descent - previous_descent) / norm, 0)
            direction = preconditioned + momentum * direction
            previous_descent, norm = descent, max(np.vdot(preconditioned, descent), 1e-300)
            if norm < tolerance * objective * 1e-3:
                break
            change = multiply_matrices(self.terms.T, direction)
            second_derivative = np.vdot(weight * curvature, change**2)
            second_derivative += np.vdot(penalties * direction, direction)
            step_size = np.vdot(descent, direction) / max(second_derivative, 1e-300)
            for _ in range(20):  # backtracking line search
                new_raw, new_beta = raw + step_size * change, beta + step_size * direction
                new_objective = self.weight @ self.loss.compute_losses(new_raw)
                new_objective += np.vdot(penalties * new_beta, new_beta) / 2
                if new_objective <= objective:
                    break
                step_size /= 2
            else:
                break
            improvement = objective - new_objective
            beta, raw, objective = new_beta, new_raw, new_objective
            if improvement < tolerance * objective:
                break
            residuals, curvature = self.loss.compute_gradients(raw)
            descent = multiply_matrices(self.terms, residuals * weight) - penalties * beta
        beta[0] += self.baseline[0]
        return beta
