"""Reference values from R packages and papers, and public data sets with a known ground truth."""

import json

import numpy as np
import pandas as pd
import pytest

import fsengine
from fsengine.kernels.counting import compute_joint_entropy, make_nlogn_table
from helpers import ROOT, get_verdict

EXPERIMENTS = sorted((ROOT / "deployments/experiments").glob("*.yaml"))
SPLIT = {"columns": {"split": "split"}}


def apply_infotheo_bins(bunny, reference, method="equalfreq"):
    train, edges = bunny[bunny.split == "A"], reference["infotheo"][method]["bin_max_value"]
    return pd.DataFrame({name: np.searchsorted(edges[name], train[name]) for name in edges})


@pytest.mark.parametrize("method", ["equalfreq", "equalwidth"])
def test_information_matches_infotheo(bunny, reference, method):
    frame = apply_infotheo_bins(bunny, reference, method)
    codes, nlogn = np.ascontiguousarray(frame.T, np.uint8), make_nlogn_table(len(frame))

    def compute_entropy(names):
        return compute_joint_entropy(
            codes, np.full(len(codes), 5), frame.columns.get_indexer(names), nlogn
        )

    for name, expected in reference["infotheo"][method]["subsets"].items():
        subset = reference["subsets"][name]
        joint, marginal_sum = compute_entropy(subset), sum(compute_entropy([c]) for c in subset)
        actual = {
            "joint_entropy": joint,
            "mutinformation": joint + compute_entropy(["z"]) - compute_entropy([*subset, "z"]),
            "multiinformation": marginal_sum - joint,
        }
        assert actual == pytest.approx({key: expected[key] for key in actual}, abs=1e-9)
        uncorrected = {"kind": "information", "shuffles": 0, "redundancy": "none"}
        score = fsengine.score(frame, subset, "z", fitness=uncorrected)
        assert score == pytest.approx(expected["mi_over_hz"], abs=1e-9)


def test_linear_fitnesses_match_r(bunny, reference):
    for name, models in reference["lm"].items():
        for form, expected in models.items():
            r2, f, log_p = (
                fsengine.score(
                    bunny, reference["subsets"][name], "z",
                    fitness={"kind": kind, "interactions": form == "pairwise"}, **SPLIT,
                )
                for kind in ("r2", "f-statistic", "p-value")
            )  # fmt: skip
            values = [expected[key] for key in ("validation_r2", "f_statistic", "mean_p_value")]
            np.testing.assert_allclose([r2, f, np.exp(-log_p)], values, rtol=1e-8)


@pytest.mark.parametrize("search", ["forward", "backward"])
def test_greedy_searches_match_fselector(bunny, reference, search):
    for name, fitness in (("exp1_validation_r2", "r2"), ("exp2_f_statistic", "f-statistic")):
        expected = reference["greedy"][name][search]
        selection = fsengine.select(
            bunny, "z", search=search, fitness=fitness, confirm=False, **SPLIT
        )
        assert set(selection.features) == set(expected["selected"])
        assert selection.score == pytest.approx(expected["score"], rel=1e-8)


@pytest.mark.parametrize("by", ["mrmr", "jmi", "cmim"])
def test_rankings_match_praznik(public, bunny, reference, by):
    madelon = pd.read_parquet(public / "madelon_discrete.parquet")
    for name, frame, target in (
        ("bunny_A_equalfreq5", apply_infotheo_bins(bunny, reference), "z"),
        ("madelon_discrete", madelon, "target"),
    ):
        order = reference["praznik"][name][by.upper()]["order"]
        assert fsengine.rank(frame, target, by, len(order), bins=20).feature.tolist() == order


def test_mrmr_matches_pengs_published_top_10(public):
    published = json.loads((public / "peng_reference.json").read_text())
    for name in ("colon", "lung"):
        top = fsengine.rank(public / published[name]["file"], "class", "mrmr", 10).feature
        assert set(top) == set(published[name]["published_mid_top10_unordered"])
    by = {"kind": "mrmr", "form": "quotient"}
    top = fsengine.rank(public / "peng_colon.parquet", "class", by, 10).feature
    assert top.tolist() == published["colon"]["published_miq"]["order"]


@pytest.mark.parametrize("spec", EXPERIMENTS, ids=lambda path: path.stem)
def test_no_experiment_selects_noise(bunny, spec):
    assert {"y"} <= set(fsengine.select(bunny, spec=spec).features) <= {"x", "y"}


def test_experiment_4_matches_the_articles_importances(bunny):
    by = fsengine.Spec.load(EXPERIMENTS[3]).search.by
    train = bunny.drop(columns="split").head(int(0.7 * len(bunny)))  # gbm's train.fraction
    importance = fsengine.rank(train, "z", by).set_index("feature").score
    assert [importance.y, importance.x, importance.drop(["x", "y"]).sum()] == pytest.approx(
        [70, 30, 0], abs=2
    )


def test_published_redundancy_formula_matches_the_articles_selection(bunny):
    fitness = {"kind": "information", "redundancy": "published"}
    selection = fsengine.select(
        bunny.drop(columns="split"), "z", search="annealing", fitness=fitness, bins=5, confirm=False
    )
    assert sorted(name[:11] for name in selection.features) == ["input_noise", "x", "y"]
    assert selection.score == pytest.approx(0.18, abs=0.01)


def test_annealing_selects_x_and_y_with_permuted_noise(bunny):
    success_count = 0
    for seed in range(20):
        rng, frame = np.random.default_rng(seed), bunny.drop(columns="split")
        for name in frame.columns.drop(["x", "y", "z"]):
            frame[name] = rng.permutation(frame[name])
        if seed:  # in file order the rows are autocorrelated, which makes the tests much slower
            frame = frame.sample(frac=1, random_state=seed, ignore_index=True)
        success_count += sorted(fsengine.select(frame, "z", search="annealing").features) == [
            "x",
            "y",
        ]
    assert success_count >= 19


@pytest.mark.parametrize(
    ("name", "target", "pattern"),
    [
        ("gametes_2way_1000", "Class", "^M"),
        ("gametes_2way_heterogeneous", "Class", "^M"),
        ("gametes_2way_missing", "Class", "^M"),
        ("gametes_3way", "Class", "^M"),
        ("xor_4", "Class", "^M"),
        ("multiplexer_11", "Class", "^(?!Class)"),
        ("monk1", "target", "^a[125]$"),
        ("corral", "target", "^[AB][01]$"),
    ],
)
def test_default_method_selects_the_ground_truth(public, name, target, pattern):
    frame = pd.read_parquet(public / f"{name}.parquet")
    indices = np.random.default_rng(0).permutation(frame.shape[1])
    aliases = {column: f"v{index}" for column, index in zip(frame, indices, strict=True)}
    selection = fsengine.select(frame.rename(columns=aliases).sort_index(axis=1), aliases[target])
    assert set(selection.features) == {aliases[column] for column in frame.filter(regex=pattern)}


def test_all_relevant_selects_madelons_20_relevant_columns(public, reference):
    selection = fsengine.select(public / "madelon.parquet", "target", goal="all-relevant")
    assert set(selection.features) <= set(reference["praznik"]["madelon_relevant"])
    assert len(selection.features) >= 19


@pytest.mark.parametrize(
    ("name", "target", "expected"),
    [
        ("Telco-Customer-Churn", "churn", {"Contract", "tenure"}),
        ("ames_housing", "SalePrice", {"Overall Qual", "Gr Liv Area"}),
        ("bank-additional", "y", {"duration"}),
        ("winequality-red", "quality", {"alcohol", "sulphates", "volatile acidity"}),
        ("bike_day", "cnt", {"casual", "registered"}),
    ],
)
def test_raw_files_need_no_preprocessing(public, name, target, expected):
    selection = fsengine.select(
        public / f"raw/{name}.csv", target, screen={"by": "lightgbm", "top": 5}
    )
    assert expected <= set(selection.features)
    for label in {"customerID", "PID"} & set(selection.columns.column):
        assert get_verdict(selection, label).verdict == "set aside"
    # These counters predict the target, so they are tested like any other column.
    assert not {"Order", "instant"} & set(selection.features)


@pytest.fixture(scope="module")
def air_quality(public):
    """The selections from the CSV file, whose values are rounded, and from the XLSX file."""
    files = (public / f"raw/AirQualityUCI.{kind}" for kind in ("csv", "xlsx"))
    return [fsengine.select({"path": path, "missing": -200}, "CO(GT)") for path in files]


@pytest.mark.xdist_group("air quality")
def test_air_quality_formats_give_the_same_row_count_and_score(air_quality):
    from_csv, from_xlsx = air_quality
    assert "NOx(GT)" in from_csv.features and from_csv.rows == from_xlsx.rows
    assert from_csv.dependence == from_xlsx.dependence
    assert from_csv.score == pytest.approx(from_xlsx.score, abs=0.005)


@pytest.mark.xdist_group("air quality")
@pytest.mark.xfail(reason="rounding breaks ties between near duplicates and between weak columns")
def test_air_quality_formats_give_the_same_features(air_quality):
    from_csv, from_xlsx = air_quality
    assert set(from_csv.features) == set(from_xlsx.features)
