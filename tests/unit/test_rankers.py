import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy import stats
from sklearn.linear_model import Ridge
from sklearn.metrics import mutual_info_score

import fsengine
from fsengine.rankers import RANKERS
from helpers import make_planted_frame


def rank_features(frame, by, **fields):
    return fsengine.rank(frame, "y", by, **fields).set_index("feature")


def make_discrete_frame(seed, row_count):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame({f"c{j}": rng.integers(0, 2 + j % 4, row_count) for j in range(12)})
    return frame.assign(y=(frame.c1 + frame.c2 * frame.c4 + (rng.random(row_count) < 0.2)) % 3)


@pytest.mark.parametrize("class_count", [0, 2, 3])
@pytest.mark.parametrize("by", RANKERS)
def test_causes_come_first_with_text_and_missing_values(by, class_count):
    frame = make_planted_frame(1000)
    frame["y"] = pd.qcut(frame.y, class_count, labels=False) if class_count else frame.y
    frame["c1"] = np.where(frame.c1 > 0, "up", "down")
    frame.loc[::9, ["c0", "c3"]] = np.nan
    assert set(rank_features(frame, by, top=2).index) == {"c0", "c1"}
    if class_count == 2:  # the search uses only the order, so one target type suffices
        search = {"kind": "ranking", "by": by}
        assert sorted(fsengine.select(frame, "y", search=search).searched) == ["c0", "c1"]


@pytest.mark.parametrize(
    ("by", "reference"), [("pearson", stats.pearsonr), ("spearman", stats.spearmanr)]
)
def test_correlations_match_scipy(by, reference):
    frame = make_planted_frame(200).round(1)
    ranking = rank_features(frame, by)
    expected = np.array([reference(frame[name], frame.y) for name in ranking.index])
    np.testing.assert_allclose(ranking[["correlation", "p_value"]], expected, rtol=1e-8)
    np.testing.assert_allclose(ranking.p_adjusted, stats.false_discovery_control(expected[:, 1]))


def test_missing_values_are_dropped_per_column():
    frame = make_planted_frame(200).assign(c0=lambda f: f.c0.mask(f.c5 > 0.5))
    expected = stats.pearsonr(frame.dropna().c0, frame.dropna().y)
    np.testing.assert_allclose(
        rank_features(frame, "pearson").loc["c0", ["correlation", "p_value"]], expected
    )


@pytest.mark.parametrize("class_count", [2, 4])
def test_anova_matches_scipy(class_count):
    frame = make_planted_frame(200).assign(y=lambda f: pd.qcut(f.y, class_count, labels=False))
    ranking = rank_features(frame, "anova")
    expected = [stats.f_oneway(*(g for _, g in frame.groupby("y")[name])) for name in ranking.index]
    np.testing.assert_allclose(ranking[["score", "p_value"]], expected, rtol=1e-8)


def test_chi_square_and_information_match_scipy():
    frame = make_discrete_frame(0, 500)
    for by, form in (("chi-square", "pearson"), ("information", "log-likelihood")):
        for name, row in rank_features(frame, by).iterrows():
            test = stats.chi2_contingency(pd.crosstab(frame[name], frame.y), False, form)
            assert row.p_value == pytest.approx(test.pvalue)


def test_linear_matches_statsmodels():
    frame = stats.zscore(make_planted_frame(200).to_numpy())
    fit = sm.OLS(frame[:, -1], sm.add_constant(frame[:, :-1])).fit()
    ranking = rank_features(make_planted_frame(200), "linear").sort_index()
    np.testing.assert_allclose(ranking.coefficient, fit.params[1:], rtol=1e-8)
    np.testing.assert_allclose(ranking.p_value, fit.pvalues[1:], rtol=1e-8)


@pytest.mark.parametrize(
    "row_count", [130, 12_001]
)  # short and long columns use different kernel loops
def test_pairs_match_brute_force(row_count):
    frame = make_discrete_frame(row_count, row_count)

    def compute_information(cells):
        counts = np.bincount(cells * 3 + frame.y, minlength=150).reshape(-1, 3)
        return mutual_info_score(None, None, contingency=counts)

    def compute_gain(name, partner):
        return compute_information(frame[name] * 9 + frame[partner]) - compute_information(
            frame[partner]
        )

    for name, row in rank_features(frame, "pairs").iterrows():
        best = max(compute_gain(name, other) for other in frame.columns.drop([name, "y"]))
        assert row.score == pytest.approx(best) == compute_gain(name, row.partner)


def test_pairs_use_only_the_most_relevant_partners_over_the_scan_limit(monkeypatch):
    frame = make_discrete_frame(0, 500)
    complete = rank_features(frame, "pairs")
    anchor = rank_features(frame, "information").index[0]
    monkeypatch.setattr("fsengine.rankers.joint.MAX_PAIR_SCAN_WORDS", 1)
    limited = rank_features(frame, "pairs")
    assert set(limited.partners_tried) == {1}
    assert set(limited.partner.drop(anchor)) == {anchor}
    assert limited.score[anchor] == pytest.approx(complete.score[anchor])


@pytest.mark.parametrize(
    ("by", "statistic"), [("pearson", "correlation"), ("linear", "coefficient")]
)
@pytest.mark.parametrize(("positive", "negative"), [("yes", "no"), (10, 9), ("fraud", "normal")])
def test_sign_refers_to_the_positive_class(by, statistic, positive, negative):
    frame = make_planted_frame(200).assign(y=lambda f: np.where(f.y > 1, positive, negative))
    assert rank_features(frame, by).loc["c0", statistic] > 0


@pytest.mark.parametrize("by", ["mrmr", "jmi", "cmim"])
def test_greedy_rankers_follow_their_formulas(by):
    frame = make_discrete_frame(0, 700)

    def compute_criterion(name, selected):
        relevance = mutual_info_score(frame[name], frame.y)
        joint = [mutual_info_score(frame[name] * 9 + frame[k], frame.y) for k in selected]
        if by == "mrmr":
            return relevance - np.mean([mutual_info_score(frame[name], frame[k]) for k in selected])
        conditional = np.subtract(joint, [mutual_info_score(frame[k], frame.y) for k in selected])
        return sum(joint) if by == "jmi" else min(relevance, *conditional)

    ranking = rank_features(frame, by, top=5)
    for index in range(1, 5):
        selected = list(ranking.index[:index])
        best = max(
            compute_criterion(name, selected) for name in frame.columns.drop([*selected, "y"])
        )
        assert ranking.score.iloc[index] == pytest.approx(best)


@pytest.mark.parametrize(("row_count", "category_count"), [(600, 30), (600, 2), (12, 2)])
def test_projection_matches_scikit_learn_ridge(row_count, category_count):
    frame = make_planted_frame(row_count, 14 if row_count < 20 else 3).assign(
        y=lambda f: (f.y > 0).astype(int)
    )
    frame["kind"] = [f"k{k % category_count:02}" for k in range(row_count)]
    terms = stats.zscore(pd.get_dummies(frame.drop(columns="y"), drop_first=True).to_numpy(float))
    weights = Ridge(max(terms.shape[1], row_count / 100)).fit(terms, frame.y).coef_
    numeric_count = frame.shape[1] - 2
    norms = np.r_[np.abs(weights[:numeric_count]), np.linalg.norm(weights[numeric_count:])]
    ranking = rank_features(frame, "projection").score[frame.columns.drop("y")]
    np.testing.assert_allclose(ranking, 100 * norms / norms.sum())


@pytest.mark.parametrize("class_count", [0, 2, 3])
@pytest.mark.parametrize(
    "by", [{"kind": "forest", "trees": 40}, {"kind": "lightgbm", "params": {"n_estimators": 40}}]
)
def test_trees_rank_a_weak_flag_above_high_cardinality_noise(by, class_count):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"flag": rng.integers(2, size=1000), "number": rng.normal(size=1000)})
    frame["code"] = [f"k{k}" for k in rng.integers(40, size=1000)]
    y = 0.6 * frame.flag + rng.normal(size=1000)
    frame["y"] = pd.qcut(y, class_count, labels=False) if class_count else y
    assert rank_features(frame, by).score["flag"] > 60


def test_lightgbm_ranks_by_the_gradient_of_its_objective():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"spread": rng.integers(2, size=1000), "mean": rng.normal(size=1000)})
    frame["y"] = 0.4 * frame["mean"] + (1 + 2 * frame.spread) * rng.normal(size=1000)
    for objective, expected in ("l2", "mean"), ("quantile", "spread"):
        by = {"kind": "lightgbm", "params": {"objective": objective, "n_estimators": 30}}
        assert rank_features(frame, by).index[0] == expected
