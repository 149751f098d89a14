"""Type I error and honesty of scores for categories with many levels, integer codes and dates."""

import numpy as np
import pandas as pd
from scipy.signal import lfilter

import fsengine
from common import map_in_processes, print_table, scale_count

RUN_COUNT, ROW_COUNT = scale_count(200), 1000


def make_noise(rng, periods=None):
    """A category, integer codes and a timestamp. With `periods`, the timestamp follows them."""
    hours = rng.integers(3 * 8760, size=ROW_COUNT) if periods is None else 25 * periods
    return pd.DataFrame(
        {
            "product": pd.Categorical(rng.integers(200, size=ROW_COUNT)),
            "postcode": rng.choice(90_000, 100)[rng.integers(100, size=ROW_COUNT)],
            "ordered": pd.Timestamp("2021") + pd.to_timedelta(hours, "h"),
        }
    )


def make_independent(rng):
    return make_noise(rng).assign(y=rng.normal(size=ROW_COUNT)), {}


def make_sorted_classes(rng):
    return make_noise(rng).assign(y=np.sort(rng.choice(3, ROW_COUNT, p=[0.7, 0.2, 0.1]))), {}


def make_panel(rng):
    customer = np.arange(ROW_COUNT) // 5
    y = rng.normal(size=ROW_COUNT)[customer] + rng.normal(size=ROW_COUNT)
    frame = make_noise(rng).iloc[customer].reset_index(drop=True)
    return frame.assign(customer=customer, y=y), {"group": "customer"}


def make_series(rng):
    day = np.arange(ROW_COUNT)
    y = lfilter([1], [1, -0.95], rng.normal(size=ROW_COUNT))
    return make_noise(rng, day).assign(day=day, y=y), {"time": "day"}


def selects_noise(task):
    make_case, seed = task
    frame, roles = make_case(np.random.default_rng(seed))
    return bool(fsengine.select(frame, "y", columns=roles).features)


def measure_scores(task):
    """The reported R², and that of the best honest predictor: the leave-one-out posterior mean,
    given the true levels and variances."""
    (level_count, row_count, is_date), seed = task
    rng = np.random.default_rng(seed)
    codes = rng.integers(level_count, size=row_count)
    y = rng.normal(size=level_count)[codes] + rng.normal(size=row_count)
    days = 7 * rng.integers(100, size=row_count) + codes
    column = pd.to_datetime(days, unit="D") if is_date else pd.Categorical(codes)
    selection = fsengine.select(pd.DataFrame({"x": column, "y": y}), "y")
    posterior = (np.bincount(codes, y)[codes] - y) / np.bincount(codes)[codes]
    return selection.metric["selected"], 1 - np.mean((y - posterior) ** 2) / y.var()


NULL_CASES = {
    "Independent rows": make_independent,
    "Rows sorted by class": make_sorted_classes,
    "Attributes of 200 customers": make_panel,
    "AR(1) target, 0.95": make_series,
}
SIGNAL_CASES = {
    "Weekday, 300 rows": (7, 300, True),
    "Weekday, 1,500 rows": (7, 1500, True),
    "50 levels, 1,500 rows": (50, 1500, False),
    "1,000 levels, 3,000 rows": (1000, 3000, False),
}


def main():
    rows = []
    for name, case in NULL_CASES.items():
        selected = list(map_in_processes(selects_noise, [(case, k) for k in range(RUN_COUNT)]))
        rows.append((name, f"{np.mean(selected):.1%}"))
    print_table(f"Noise columns, {RUN_COUNT} runs", ["Case", "Any selected"], rows)
    rows, seeds = [], range(max(RUN_COUNT // 10, 2))
    for name, case in SIGNAL_CASES.items():
        scores = list(map_in_processes(measure_scores, [(case, k) for k in seeds]))
        rows.append((name, *(f"{score:.3f}" for score in np.mean(scores, axis=0))))
    print_table(f"Mean R², {len(seeds)} runs", ["Case", "Reported", "Best honest predictor"], rows)


if __name__ == "__main__":
    main()
