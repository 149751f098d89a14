"""Synthetic problems with known causal features.

Each generator returns the columns, the target, and the number of leading columns that are causal.
"""

import numpy as np
import pandas as pd
from scipy.signal import lfilter
from scipy.special import expit


def make_nothing(rng):
    return rng.normal(size=(1000, 40)), rng.random(1000) < 0.3, 0


def make_xor(rng):
    x = rng.normal(size=(1500, 50))
    return x, (x[:, 0] * x[:, 1] > 0) ^ (rng.random(1500) < 0.15), 2


def make_correlated_neighbours(rng):
    """Each column has a correlation of 0.8 with the next, and every eighth is a cause."""
    x = lfilter([0.6], [1, -0.8], rng.normal(size=(1000, 40)), axis=1)
    x = x[:, np.argsort(np.arange(40) % 8 != 4, kind="stable")]
    return x, x[:, :5] @ [1, -1, 0.8, -0.8, 0.6] + rng.normal(size=1000), 5


def make_wide(rng):
    x = rng.normal(size=(200, 1000))
    return x, x[:, :4].sum(axis=1) + rng.normal(size=200), 4


def make_rare_with_proxies(rng):
    x = rng.normal(size=(10_000, 60))
    x[:, 4:16] = np.tile(x[:, :4], 3) + 0.7 * x[:, 4:16]
    return x, rng.random(10_000) < expit(-3.5 + x[:, :4] @ [0.8, -0.6, 0.6, 0.5]), 4


def make_small_with_proxies(rng):
    x = rng.normal(size=(600, 30))
    x[:, 3:9] = np.tile(x[:, :3], 2) + 0.7 * x[:, 3:9]
    return x, rng.random(600) < expit(x[:, :3] @ [1.5, -1.2, 1.2]), 3


def make_five_classes(rng):
    x = rng.normal(size=(4000, 80))
    logits = np.c_[
        x[:, 0], x[:, 1] ** 2 - 1, x[:, 2] * x[:, 3], np.sin(2 * x[:, 4]), np.zeros(4000)
    ]
    return x, (1.5 * logits + rng.gumbel(size=(4000, 5))).argmax(axis=1), 5


def make_category_interaction(rng):
    codes = rng.integers(0, 5, (3000, 120))
    x = pd.DataFrame(codes).map("v{}".format)
    return x, (codes[:, 0] + codes[:, 1]) % 5 * 0.4 + rng.normal(size=3000), 2


def make_mixed_interaction(rng):
    x = pd.DataFrame(rng.normal(size=(3000, 150)))
    category = rng.integers(0, 6, 3000)
    y = np.where(category % 2, x[1], -x[1]) + x[2] + 1.5 * rng.normal(size=3000)
    x[0] = [f"k{v}" for v in category]
    return x, y, 3


def make_checkerboard(rng):
    x = rng.random((4000, 60))
    return x, ((x[:, 0] * 3 // 1 + x[:, 1] * 3 // 1) % 2 == 0) ^ (rng.random(4000) < 0.2), 2


def make_parity_of_five(rng):
    x = rng.integers(0, 2, (3000, 30))
    return x, (x[:, :5].sum(axis=1) % 2 == 0) ^ (rng.random(3000) < 0.1), 5


def make_margin(rng):
    x = rng.normal(size=(2000, 50))
    x[:, 1] = x[:, 0] + 0.05 * x[:, 1]
    return x, 20 * (x[:, 0] - x[:, 1]) + x[:, 2] + rng.normal(size=2000), 3


def make_heavy_tails(rng):
    x = rng.standard_t(2, (2000, 100))
    return x, np.tanh(x[:, :4]).sum(axis=1) + rng.standard_cauchy(2000), 4


def make_uneven_effects(rng):
    x = rng.normal(size=(3000, 100))
    return x, x[:, :6] @ [100, 30, 10, 3, 1, 0.3] + rng.normal(size=3000), 6


def make_summary_decoy(rng):
    x = rng.normal(size=(3000, 60))
    x[:, 6] = x[:, :6].sum(axis=1) + x[:, 6]
    return x, x[:, :6].sum(axis=1) + rng.normal(size=3000), 6


def make_noisy_copies(rng):
    x = rng.normal(size=(4000, 40))
    x[:, 3:12] = np.tile(x[:, :3], 3) + 0.2 * x[:, 3:12]
    return x, x[:, 0] + x[:, 1] ** 2 + np.sin(2 * x[:, 2]) + 0.7 * rng.normal(size=4000), 3


def make_sparse_counts(rng):
    x = rng.poisson(0.04, (6000, 400))
    return x, rng.random(6000) < expit(-1.5 + 1.5 * x[:, :8].sum(axis=1)), 8


def make_uneven_noise(rng):
    x = rng.normal(size=(3000, 60))
    x[:, 2:12] = 0.8 * x[:, :1] + 0.6 * x[:, 2:12]
    return x, x[:, 0] + x[:, 1] + np.exp(0.7 * x[:, 0]) * rng.normal(size=3000), 2


# The baselines are slow, so they run only on the smaller problems.
COMPARED_PROBLEMS = [
    make_nothing, make_xor, make_correlated_neighbours, make_wide, make_small_with_proxies,
    make_noisy_copies, make_margin, make_parity_of_five,
]  # fmt: skip
OTHER_PROBLEMS = [
    make_rare_with_proxies, make_five_classes, make_category_interaction, make_mixed_interaction,
    make_checkerboard, make_heavy_tails, make_uneven_effects, make_summary_decoy,
    make_sparse_counts, make_uneven_noise,
]  # fmt: skip


def generate_problem(make_problem, seed: int) -> tuple[pd.DataFrame, pd.Series, set[str]]:
    """Return the columns in random order, the target, and the names of the causal columns."""
    rng = np.random.default_rng(seed)
    x, y, cause_count = make_problem(rng)
    names = [f"c{j}" for j in rng.permutation(x.shape[1])]
    target = pd.Series(y) if y.dtype.kind == "f" else pd.Series(y).astype("category")
    inputs = pd.DataFrame(x).set_axis(names, axis=1).sort_index(axis=1)
    return inputs, target, set(names[:cause_count])
