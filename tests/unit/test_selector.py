import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import sparse
from sklearn import config_context
from sklearn.base import clone
from sklearn.linear_model import LinearRegression, Ridge
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import parametrize_with_checks

import fsengine
from fsengine import FeatureSelector
from helpers import make_planted_frame


@pytest.mark.filterwarnings("ignore:No features were selected")
@parametrize_with_checks([FeatureSelector()])
def test_passes_scikit_learn_estimator_checks(estimator, check):
    check(estimator)


def test_parameters_match_the_spec_fields():
    fields = set(fsengine.Spec.model_fields) - {"data", "target", "credentials", "by"}
    assert set(FeatureSelector().get_params()) == fields | {"n_jobs", "random_state"}


def test_grid_search_tunes_it_inside_a_pipeline():
    frame = make_planted_frame(causes=3)
    pipeline = make_pipeline(FeatureSelector("forward", "r2"), LinearRegression())
    grid = GridSearchCV(pipeline, {"featureselector__size": [1, 3]}, cv=2, error_score="raise")
    grid.fit(frame.drop(columns="y"), frame.y)
    assert grid.best_estimator_[0].get_feature_names_out().tolist() == ["c0", "c1", "c2"]


@pytest.mark.parametrize("output", ["pandas", "polars"])
def test_set_output_keeps_text(output):
    frame = make_planted_frame().assign(c1=lambda f: np.where(f.c1 > 0, "up", "down"))
    selected = (
        FeatureSelector().set_output(transform=output).fit_transform(frame.iloc[:, :-1], frame.y)
    )
    assert type(selected).__module__.startswith(output)
    assert (list(selected.columns), list(selected["c1"])) == (["c0", "c1"], list(frame.c1))


def test_weights_and_groups_match_select():
    frame, weight, group = make_planted_frame(), np.arange(600) % 3, np.arange(600) // 4
    selector = FeatureSelector().fit(frame.iloc[:, :-1], frame.y, weight, group)
    roles = {"weight": "w", "group": "g"}
    expected = fsengine.select(frame.assign(w=weight, g=group), "y", columns=roles)
    assert (selector.selection_.features, selector.selection_.score) == (
        expected.features,
        expected.score,
    )


@pytest.mark.parametrize("convert", [pl.DataFrame, pl.DataFrame.to_pandas, pl.DataFrame.to_arrow])
def test_polars_output_keeps_the_dtypes(convert):
    frame = pl.from_pandas(make_planted_frame(100, 3)).with_columns(
        c0=pl.col("c0").cast(pl.Float32),
        c1=pl.col("c1").cast(pl.Int8),
        c2=(pl.col("c2") * 1e12).cast(pl.Int64).cast(pl.Datetime("us")),
        c3=pl.Series(["a", "b"] * 50),
    )
    X, selector = frame.drop("y"), FeatureSelector(columns={"force": ["c0", "c1", "c2", "c3"]})
    selected = selector.set_output(transform="polars").fit_transform(convert(X), frame["y"])
    assert selected.schema == X.schema
    assert selected.equals(X)


@pytest.fixture(scope="module")
def fitted():
    """A selector that keeps c1 and c0 of the columns c3, c1, constant, c0 and c2."""
    frame = make_planted_frame(300).assign(constant=1.0)
    X = frame[["c3", "c1", "constant", "c0", "c2"]]
    return FeatureSelector().fit(X, frame.y), X


def test_ranking_and_importances_follow_the_input_order(fitted):
    selector, X = fitted
    assert selector.ranking_[[1, 3, 2]].tolist() == [1, 1, 4]
    assert sorted(selector.ranking_[[0, 4]]) == [2, 3]
    contributions = selector.selection_.columns.set_index("column").contribution
    np.testing.assert_array_equal(selector.feature_importances_, contributions[X.columns].fillna(0))


@pytest.mark.parametrize("convert", [pd.DataFrame, pl.from_pandas])
def test_transform_needs_only_the_selected_columns(fitted, convert):
    selector, X = fitted
    for labels in (["c0", "c1"], ["c2", "c1", "c0"]):
        np.testing.assert_array_equal(selector.transform(convert(X[labels])), X[["c1", "c0"]])
    with pytest.raises(ValueError, match="missing:\n- c0"):
        selector.transform(convert(X.drop(columns="c0")))


@pytest.mark.parametrize(
    "dtype", ["Float64", "Int8", "boolean", "double[pyarrow]", "int64[pyarrow]", "bool[pyarrow]"]
)
def test_nullable_columns_become_floats_with_nan(fitted, dtype):
    selector, _ = fitted
    X = pd.DataFrame({"c1": [True, None], "c0": [False, True]}, dtype="boolean").astype(dtype)
    selected = selector.transform(X)
    assert selected.dtype.kind == "f"
    np.testing.assert_array_equal(selected, [[1, 0], [np.nan, 1]])
    np.testing.assert_array_equal(
        selector.inverse_transform(X), [[0, 1, 0, 0, 0], [0, np.nan, 0, 1, 0]]
    )
    with_text = selector.transform(X.assign(c0=pd.array([None, "a"], "string[pyarrow]")))
    assert (with_text != with_text).tolist() == [[False, True], [True, False]]


@pytest.mark.parametrize("output", ["pandas", "polars"])
def test_columns_of_an_object_array_get_their_own_types(output):
    frame = make_planted_frame(300, 3).assign(c1=lambda f: np.where(f.c1 > 0, "up", "down"))
    selector = FeatureSelector().set_output(transform=output)
    selected = selector.fit_transform(frame.iloc[:, :-1].to_numpy(), frame.y)
    assert (selected["x0"].to_numpy().dtype, list(selected["x1"])) == (float, list(frame.c1))


@pytest.mark.parametrize("output", ["default", "pandas", "polars"])
def test_empty_selection_keeps_the_row_count(output):
    X, y = pl.DataFrame({"a": [1.0] * 20, "b": [0.5, 1.5] * 10}), [1, 1, 2, 2] * 5
    selector = FeatureSelector().set_output(transform=output).fit(X, y)
    assert selector.transform(X).shape == (20, 0)
    np.testing.assert_array_equal(
        selector.inverse_transform(selector.transform(X)), np.zeros((20, 2))
    )


@pytest.mark.parametrize(
    ("name", "field", "key", "expected"),
    [
        ("size", None, "max", {"max": 5}),
        ("size", 2, "max", {"min": 2, "max": 5}),
        ("search", "genetic", "population", {"kind": "genetic", "population": 5}),
        ("screen", {"by": "forest"}, "by__trees", {"by": {"kind": "forest", "trees": 5}}),
    ],
)
def test_nested_parameters_are_set_on_a_copy(name, field, key, expected):
    original = repr(field)
    selector = clone(FeatureSelector(**{name: field}).set_params(**{f"{name}__{key}": 5}))
    assert (getattr(selector, name), repr(field)) == (expected, original)


def test_nested_parameters_reach_estimators():
    selector = FeatureSelector(fitness=Ridge(), size={"max": 3}).set_params(fitness__alpha=7)
    assert [selector.get_params()[key] for key in ("fitness__alpha", "size__max")] == [7, 3]
    with pytest.raises(ValueError, match="Invalid parameter 'sise'"):
        selector.set_params(sise__max=1)


def test_n_jobs_and_random_state_reach_the_spec():
    frame = make_planted_frame(60, 2)

    def get_spec(**params):
        return FeatureSelector(**params).fit(frame.iloc[:, :-1], frame.y).selection_.spec

    spec = get_spec(n_jobs=1, random_state=np.int64(7), runner="threads")
    assert (spec["seed"], spec["runner"]["workers"]) == (7, 1)
    seeds = [get_spec(random_state=np.random.RandomState(k))["seed"] for k in (1, 1, 2)]
    assert seeds[0] == seeds[1] != seeds[2]


def test_metadata_is_routed_and_its_source_column_remains_a_candidate():
    frame = make_planted_frame(300, 3).assign(c1=lambda f: f.c1 + 9)
    with config_context(enable_metadata_routing=True):
        selector = FeatureSelector().set_fit_request(sample_weight=True)
        pipeline = make_pipeline(selector, Ridge().set_fit_request(sample_weight=False))
        pipeline.fit(frame.iloc[:, :-1], frame.y, sample_weight=frame.c1, groups=frame.index // 3)
    assert {"weight", "group"} <= pipeline[0].selection_.spec["columns"].keys()
    assert pipeline[0].get_feature_names_out().tolist() == ["c0", "c1"]


@pytest.mark.parametrize("order", [["died", "days"], ["days", "died"]])
def test_structured_target_equals_a_declared_event(order):
    frame, rng = make_planted_frame(300, 3).drop(columns="y"), np.random.default_rng(0)
    outcome = pd.DataFrame(
        {"died": rng.random(300) < 0.7, "days": rng.exponential(np.exp(frame.c0))}
    )
    selection = FeatureSelector().fit(frame, outcome[order].to_records(False)).selection_
    expected = fsengine.select(frame.join(outcome), "days", columns={"event": "died"})
    assert (selection.task, selection.score) == ("survival", expected.score)
    with pytest.raises(fsengine.DataError, match="boolean event indicator"):
        FeatureSelector().fit(frame, frame.iloc[:, :2].to_records(False))


@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_array])
def test_multilabel_target_omits_labels_with_under_two_positives(convert):
    frame = make_planted_frame(300, 3)
    labels = np.column_stack([frame.y > 0, np.zeros(300), frame.y > 1, frame.index == 5])
    selector = FeatureSelector().fit(frame.iloc[:, :-1], convert(labels))
    assert selector.selection_.target == ["target_0", "target_2"]
    assert selector.get_feature_names_out().tolist() == ["c0", "c1"]


def test_empty_sparse_columns_do_not_count_against_the_limit():
    frame, indices = make_planted_frame(300, 3), [900_000, 5, 70_000]
    X = sparse.lil_array((300, 2**20))
    X[:, indices] = frame.iloc[:, :-1].to_numpy()
    selector = FeatureSelector().fit(X, frame.y)
    assert selector.get_support(indices=True).tolist() == [5, 900_000]
    assert len(selector.selection_.verdicts) == 3


def test_groups_are_never_selected():
    frame, groups = make_planted_frame(300, 3).assign(day=np.arange(300) // 10), np.arange(300) % 10
    selector = FeatureSelector(columns={"time": "day", "ignore": "c2"})
    selector.fit(frame.drop(columns="y"), frame.y + groups % 3 * 2, groups=groups)
    assert set(selector.selection_.features) == set(selector.get_feature_names_out())
