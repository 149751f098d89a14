"""The size rule: the shortest list whose smoothed skill is within the tolerance of the best."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from scipy.optimize import isotonic_regression, nnls

from fsengine.spec.defaults import DECISIVE_Z_SCORE, MAX_CHALLENGED_SIZE, SIZE_RATIO, TOLERANCE


def make_size_grid(max_size: int) -> list[int]:
    """0, 1, 2, 3, 4, 5, 7, 10, 14, 20, 40, 80, ..., `max_size`."""
    sizes = [0]
    while sizes[-1] < max_size:
        ratio = SIZE_RATIO if sizes[-1] < MAX_CHALLENGED_SIZE else 2
        sizes.append(min(max(int(sizes[-1] * ratio + 0.25), sizes[-1] + 1), max_size))
    return sizes


@dataclass(frozen=True)
class SizeRule:
    tolerance: float
    row_count: int
    has_classes: bool

    def compute_allowed_loss(self, best_skill: float) -> float:
        """The skill that a shorter list may give up. Near a perfect fit, the default tolerance
        applies to the loss that is left, so that a weak cause beside a dominant one stays."""
        relative = min(self.tolerance, TOLERANCE) * max(min(best_skill, 1 - best_skill), 0)
        relative += max(self.tolerance - TOLERANCE, 0) * max(best_skill, 0)
        return relative + self._get_chi_square_unit(best_skill)

    def choose_subset_size(self, skills: Mapping[int, float], significant_size: int = 0) -> int:
        """Choose from the range of sizes in `skills`.

        The first `significant_size` items passed conditional tests, and stay. Smoothing rounds off
        a corner of the curve, which would pad the list, so the measured curve must rise too:
        decisively for one item, which may be eligible by chance, and less for many.
        """
        significant_size *= self.tolerance <= TOLERANCE  # a larger one may give up real signal
        measured = np.array(sorted(skills))
        sizes, values = np.arange(measured[0], measured[-1] + 1), [skills[k] for k in measured]
        # A nonnegative mixture of saturating exponentials is increasing, concave and smooth.
        decays = -np.exp(-(sizes - sizes[0])[:, None] / np.geomspace(1 / 3, len(sizes), 12))
        basis = np.column_stack([np.ones(len(sizes)), -np.ones(len(sizes)), decays])
        smoothed = basis @ nnls(basis[measured - sizes[0]], values, maxiter=1000)[0]
        is_close = smoothed >= smoothed[-1] - self.compute_allowed_loss(smoothed[-1])

        values = isotonic_regression(values).x
        curve, added_counts = np.interp(sizes, measured, values), measured - sizes[:, None]
        luck = DECISIVE_Z_SCORE**2 * self._get_chi_square_unit(max(values))
        gains = values - curve[:, None] - luck / np.maximum(added_counts, 1)
        is_rising = ((added_counts > 0) & (gains > self.compute_allowed_loss(max(values)))).any(
            axis=1
        )
        size = sizes[min(is_close.argmax(), is_rising.argmin())]
        return int(min(max(size, significant_size), sizes[-1]))

    def _get_chi_square_unit(self, skill: float) -> float:
        """About the skill that one parameter gains by chance on its training rows."""
        return (1 if self.has_classes else max(1 - skill, 0)) / self.row_count
