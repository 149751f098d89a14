"""Synthetic tables with known causes, for the demo and the docs."""

import numpy as np
import pandas as pd


def surface(rows: int = 18_000, noise: int = 10, seed: int = 0) -> pd.DataFrame:
    """Imitate the article's table: `z` depends on `x` and `y`; noise resamples their values."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=rows)
    y = 0.3 * x + rng.normal(size=rows)
    z = np.sin(1.5 * x) * np.cos(y) + 0.25 * y**2 + rng.normal(0, 0.4, rows)
    distractors = {f"noise_{k + 1}": rng.choice(np.r_[x, y], rows) for k in range(noise)}
    return pd.DataFrame({"x": x, "y": y, **distractors, "z": z})


def churn(rows: int = 6000, seed: int = 0) -> pd.DataFrame:
    """Simulate a customer export: four causes of `churned`, two proxies, an id and noise."""
    rng = np.random.default_rng(seed)
    plan = rng.choice(["monthly", "yearly", "two-year"], rows, p=[0.55, 0.25, 0.2])
    tenure, fee = rng.integers(0, 72, rows), rng.uniform(20, 110, rows).round(2)
    calls = rng.poisson(1.2, rows)
    logit = -1.6 + (plan == "monthly") * (1.2 + (fee - 65) / 20) - (tenure - 36) / 25 + 0.4 * calls
    return pd.DataFrame(
        {
            "customer": [f"C{number:06}" for number in rng.permutation(rows)],
            "plan": plan,
            "tenure": tenure,
            "monthly_fee": fee,
            "support_calls": calls,
            "yearly_fee": (12 * fee).round(2),
            "invoices": rng.binomial(tenure, 0.8),
            "age": np.where(rng.random(rows) < 0.1, np.nan, rng.integers(18, 85, rows)),
            "region": rng.choice(["north", "south", "east", "west"], rows),
            "newsletter": rng.random(rows) < 0.4,
            "logins": rng.poisson(9, rows),
            "currency": "EUR",
            "churned": np.where(rng.logistic(size=rows) < logit, "yes", "no"),
        }
    )
