"""Data health: shifts of the stored features, from summaries that hold no cell value."""

import json

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import fsengine
from fsengine import Selection, Spec
from fsengine.preprocessing.ingest import ingest
from fsengine.publishing.health import find_shifts, summarize_columns
from helpers import ROOT

KEY = b"key"
LEVELS = ["marker-a", "marker-b", "marker-c"]


def make_frame(seed=0, row_count=2000):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "normal": rng.normal(7300, 100, row_count),
            "skewed": rng.lognormal(0, 2, row_count),
            "sparse": rng.exponential(1, row_count) * (rng.random(row_count) < 0.2),
            "flag": rng.random(row_count) < 0.2,
            "level": rng.choice(LEVELS, row_count, p=[0.6, 0.3, 0.1]),
            "gappy": np.where(rng.random(row_count) < 0.3, np.nan, rng.random(row_count)),
        }
    )
    return frame.assign(y=frame.normal / 100 + rng.normal(size=row_count))


def make_table(frame):
    return ingest(frame, Spec.parse({"target": "y"})).table


def compare_frames(old_frame, new_frame, new_key=KEY):
    table, stored = make_table(old_frame), Selection.load(ROOT / "tests/stored/selection-2.json")
    stored.features, stored.kinds = table.labels, list(map(str, table.kinds))
    stored.summaries = summarize_columns(table, table.labels, KEY)
    return find_shifts(Selection.from_json(stored.to_json()), make_table(new_frame), new_key)


@pytest.mark.parametrize("row_count", [60, 300, 2000])
def test_samples_of_one_distribution_have_no_shift(row_count):
    frames = [make_frame(seed, row_count) for seed in range(16)]
    assert [shift for k in range(0, 16, 2) for shift in compare_frames(*frames[k : k + 2])] == []


@pytest.mark.parametrize(
    ("column", "change", "expected"),
    [
        ("normal", lambda x: x + 100, "psi"),
        ("normal", lambda x: x * 1e300, "psi"),
        ("normal", lambda x: 7300 + 3 * (x - 7300), "psi"),
        ("skewed", lambda x: x * 10, "psi"),
        ("sparse", lambda x: x + 1, "psi"),
        ("flag", lambda x: ~x, "psi"),
        ("level", lambda x: x.str.upper(), "psi"),
        ("level", lambda x: x.map(dict(zip(LEVELS, LEVELS[::-1], strict=True))), "psi"),
        ("level", lambda x: x.map(LEVELS.index), "kind"),
        ("flag", lambda x: x.map({True: "north", False: "south"}), "kind"),
        ("normal", lambda x: x.mask(x.index % 5 == 0), "missing_rate"),
    ],
)
def test_shift_is_reported_for_its_column_only(column, change, expected):
    frame = make_frame(1)
    (shift,) = compare_frames(make_frame(), frame.assign(**{column: change(frame[column])}))
    assert (shift.pop("column"), list(shift)) == (column, [expected])


def test_psi_is_close_to_that_of_the_true_deciles():
    actual = np.diff(stats.norm.cdf(stats.norm.ppf(np.linspace(0, 1, 11)) - 1))
    shifted = make_frame(1, 20_000).assign(normal=lambda frame: frame.normal + 100)
    (shift,) = compare_frames(make_frame(0, 20_000), shifted)
    assert shift["psi"] == pytest.approx((actual - 0.1) @ np.log(actual / 0.1), rel=0.15)


def test_another_key_gives_no_false_shift():
    assert compare_frames(make_frame(), make_frame(1), b"other") == []


def test_summary_reveals_no_location_name_or_extreme():
    def summarize_frame(frame, key):
        return summarize_columns(make_table(frame), ["normal", "level"], key)

    def remove_hashes(summaries):
        return [each | {"bins": sorted(each["bins"].values()), "key_id": ""} for each in summaries]

    frame = make_frame()
    moved = frame.assign(normal=frame.normal + 2**20, level=frame.level + "x")
    summaries, other_summaries = summarize_frame(frame, KEY), summarize_frame(frame, b"other")
    assert remove_hashes(summarize_frame(moved, KEY)) == remove_hashes(summaries)
    assert summaries[1]["bins"].keys().isdisjoint(other_summaries[1]["bins"])
    frame.loc[frame.normal.idxmin(), "normal"] = -5
    assert summarize_frame(frame, KEY) == summaries


def test_shift_reaches_changes_and_report_even_if_the_feature_is_dropped(tmp_path):
    def run_selection(frame):
        return fsengine.select(frame[["normal", "level", "y"]], "y", output=tmp_path, gate=False)

    run_selection(make_frame(0, 400))
    broken = make_frame(1, 400).assign(normal=make_frame(2, 400).normal / 100)
    for _ in range(2):  # a retry reports the same shift
        changes = run_selection(broken).changes
        assert changes["dropped"] == [shift["column"] for shift in changes["health"]] == ["normal"]
    text = (tmp_path / "selection.json").read_text()
    assert json.loads(text)["changes"] == changes
    assert (tmp_path / "summaries.key").read_text() not in text
    assert "for normal, its distribution shifted" in (tmp_path / "report.html").read_text()
