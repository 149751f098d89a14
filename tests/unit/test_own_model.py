"""The user's own estimator, scorer and folds. scikit-learn's cross-validation is the oracle."""

import numpy as np
import pandas as pd
import pytest
from lightgbm import LGBMRegressor
from sklearn.compose import TransformedTargetRegressor, make_column_transformer
from sklearn.cross_decomposition import PLSRegression
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.linear_model import LinearRegression, LogisticRegression, Ridge
from sklearn.metrics import fbeta_score, make_scorer, mean_pinball_loss
from sklearn.model_selection import (
    GridSearchCV,
    GroupKFold,
    KFold,
    ShuffleSplit,
    TimeSeriesSplit,
    cross_val_score,
)
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

import fsengine
from fsengine.model_selection.user_folds import attach_user_inputs, get_user_folds
from fsengine.pipeline.run import prepare_dataset

FOLDS = KFold(3)


def make_data(row_count=300):
    """The columns are not in alphabetical order. `b` and `a` matter."""
    rng = np.random.default_rng(0)
    inputs = pd.DataFrame(rng.normal(size=(row_count, 4)), columns=list("dbca"))
    return inputs, (2 * inputs.a + inputs.b + rng.normal(size=row_count)).rename("y")


def score_sparsity(estimator, inputs, target):
    return estimator.score(inputs, target) - 0.01 * np.count_nonzero(estimator.coef_)


@pytest.mark.parametrize("scoring", ["r2", "neg_mean_absolute_error", score_sparsity])
def test_result_is_in_the_users_metric(scoring):
    inputs, target = make_data()
    selection = fsengine.select(inputs, target, estimator=Ridge(), scoring=scoring, cv=FOLDS)
    selected, all_columns = (
        cross_val_score(Ridge(), frame, target, scoring=scoring, cv=FOLDS).mean()
        for frame in (inputs[["b", "a"]], inputs)
    )
    assert selection.features == ["a", "b"]
    assert selection.score == selection.metric["selected"] == pytest.approx(selected)
    assert selection.score_all_columns == pytest.approx(all_columns)
    assert 0.005 < selection.path.error.iloc[-1] < 0.1
    assert fsengine.Selection.from_json(selection.to_json()).metric == selection.metric


@pytest.mark.parametrize(
    ("scoring", "class_count"),
    [
        (make_scorer(fbeta_score, beta=2, pos_label="high"), 2),
        ("neg_brier_score", 3),
        ("roc_auc_ovo", 3),
        ("f1_weighted", 3),
        (lambda estimator, inputs, target: np.mean(estimator.predict(inputs) == target), 3),
    ],
)
def test_class_scorers_match_scikit_learn(scoring, class_count):
    inputs, target = make_data()
    labels = pd.cut(target, class_count, labels=["low", "high", "top"][:class_count]).astype(str)
    model, fields = LogisticRegression(), {"scoring": scoring, "cv": FOLDS}
    expected = cross_val_score(model, inputs[["a"]], labels, **fields).mean()
    actual = fsengine.score(inputs, "a", labels, estimator=model, **fields)
    assert actual == pytest.approx(expected)


@pytest.mark.parametrize("fields", [{"estimator": LinearRegression()}, {"fitness": "r2"}])
def test_index_pairs_refer_to_the_input_rows(fields):
    inputs, target = make_data()
    target[:30] = np.nan
    pairs = list(ShuffleSplit(2, test_size=0.5, train_size=0.3, random_state=0).split(inputs))
    usable = [(train[train >= 30], valid[valid >= 30]) for train, valid in pairs]
    expected = cross_val_score(LinearRegression(), inputs[["a"]], target.fillna(0), cv=usable)
    frame = inputs.assign(y=target, day=np.arange(300)[::-1])  # the table is sorted by `day`
    actual = fsengine.score(frame, "a", "y", cv=iter(pairs), columns={"time": "day"}, **fields)
    assert actual == pytest.approx(expected.mean())


def test_gap_separates_training_from_validation():
    inputs, target = make_data()
    frame = inputs.assign(y=target, day=pd.date_range("2026-01-01", periods=100).repeat(3))
    fields = {"target": "y", "columns": {"time": "day"}, "cv": {"folds": 3, "gap": "7 days"}}
    table = attach_user_inputs(prepare_dataset(frame, fsengine.Spec.parse(fields))).table
    gaps = [
        frame.day[valid].min() - frame.day[train].max() for train, valid in get_user_folds(table)
    ]
    assert gaps == [pd.Timedelta(days=8)] * 3


@pytest.mark.parametrize(
    "make_model",
    [
        lambda signs: HistGradientBoostingRegressor(max_iter=10, monotonic_cst=signs),
        lambda signs: make_pipeline(
            StandardScaler(),
            LGBMRegressor(n_estimators=10, monotone_constraints=signs, verbose=-1, n_jobs=1),
        ),
    ],
)
def test_monotone_constraints_follow_their_columns(make_model):
    inputs, target = make_data()
    expected = cross_val_score(make_model([-1, 1]), inputs[["b", "a"]], target, cv=FOLDS).mean()
    actual = fsengine.score(
        inputs, ["a", "b"], target, estimator=make_model([0, -1, 0, 1]), cv=FOLDS
    )
    assert actual == pytest.approx(expected)


def test_lightgbm_fitness_maps_an_aliased_constraint_to_its_column():
    inputs = pd.DataFrame(np.random.default_rng(0).normal(size=(400, 3)), columns=list("cba"))

    def compute_score(signs):
        fitness = {"kind": "lightgbm", "folds": 2, "params": {"mc": signs}}
        return fsengine.score(inputs, ["a"], 2 * inputs.a.to_numpy(), fitness=fitness)

    assert compute_score([-1, -1, 1]) > 0.9
    assert compute_score([1, 1, -1]) < 0.1


@pytest.mark.parametrize("columns", [[2], [-3], ["c"], slice(2, 3), np.arange(5) == 2])
def test_pipeline_addresses_columns_in_the_input_order(columns):
    inputs, target = make_data()
    inputs = inputs.assign(c=np.where(inputs.b > 0, "p", "q"), constant=1)

    def make_model(columns):
        encoder = make_column_transformer((OneHotEncoder(), columns), remainder="passthrough")
        return make_pipeline(encoder, Ridge())

    expected = cross_val_score(make_model(["c"]), inputs[["c", "a"]], target, cv=FOLDS).mean()
    actual = fsengine.score(inputs, ["a", "c"], target, estimator=make_model(columns), cv=FOLDS)
    assert actual == pytest.approx(expected)


def test_weights_and_groups_reach_nested_estimators():
    inputs, target = make_data()
    frame = inputs.assign(y=target, w=np.exp(target / 2), g=np.arange(300) // 10)
    pipeline = make_pipeline(TransformedTargetRegressor(LinearRegression()))
    model = GridSearchCV(pipeline, {"verbose": [False]}, cv=GroupKFold(2))
    train, valid = frame[:200], frame[200:]
    fit = LinearRegression().fit(train[["a"]], train.y, train.w)
    fields = {"cv": [(train.index, valid.index)], "columns": {"weight": "w", "group": "g"}}
    actual = fsengine.score(frame, "a", "y", estimator=model, **fields)
    assert actual == pytest.approx(fit.score(valid[["a"]], valid.y, valid.w))


def test_list_grows_until_the_estimator_accepts_it():
    selection = fsengine.select(*make_data(), estimator=PLSRegression(3))
    assert len(selection.features) == selection.path["size"].iloc[1] == 3
    assert set(selection.features) > {"a", "b"}


def test_linear_estimator_gets_both_monotone_copies_that_it_needs():
    inputs, _ = make_data()
    inputs["cube"], inputs["exp"] = inputs.a**3, np.exp(inputs.a)
    target = 3 * inputs.a + inputs.cube + inputs.pop("d") / 2
    assert set(fsengine.select(inputs, target, estimator=Ridge()).features) == {"a", "cube"}


def test_column_that_moves_only_a_quantile_is_proven():
    inputs, _ = make_data(1000)
    target = 5 * inputs.a + np.where(inputs.b > 0, 3, 0.5) * inputs.pop("d")
    scoring = make_scorer(mean_pinball_loss, alpha=0.9, greater_is_better=False)
    selection = fsengine.select(inputs, target, scoring=scoring, cv=2)
    assert selection.features == ["a", "b"]
    assert selection.columns.set_index("column").proven["b"]
    assert fsengine.select(inputs, target).features == ["a"]


@pytest.mark.parametrize("scale", [1, 1000])
def test_default_model_is_scored_in_the_targets_units(scale):
    inputs, target = make_data()
    selection = fsengine.select(inputs, scale * (target + 9), scoring="neg_root_mean_squared_error")
    assert selection.score == pytest.approx(-scale, rel=0.15)  # the noise has variance 1


def test_tolerance_gives_up_a_significant_column():
    assert fsengine.select(*make_data(), tolerance=0.3).features == ["a"]
    assert fsengine.select(*make_data(), tolerance=0.3, estimator="Ridge").features == ["a"]
    assert fsengine.select(*make_data(), tolerance=0.1).features == ["a", "b"]


def test_checkpoints_depend_on_the_estimators_parameters(tmp_path):
    def count_reused(alpha):
        fields = {"estimator": Ridge(alpha), "cv": TimeSeriesSplit(2), "output": str(tmp_path)}
        return fsengine.select(*make_data(), **fields).evaluations["reused"]

    assert [count_reused(alpha) > 0 for alpha in (1, 2, 1)] == [False, False, True]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"scoring": "roc_auk"}, "did you mean 'roc_auc'"),
        ({"scoring": "recall"}, "does not fit a regression"),
        ({"cv": GroupKFold(2)}, "set columns.group"),
        ({"cv": [([0, 1], [300])]}, "the input's 300 rows"),
        ({"cv": [([0, 1, 2], [2])]}, "validates on training rows"),
        ({"cv": {"gap": "7 days"}}, "requires columns.time"),
        ({"estimator": "Ridge", "fitness": "r2"}, "set one"),
        ({"estimator": LGBMRegressor(monotone_constraints=[0] * 5)}, "input's 4 columns"),
    ],
)
def test_invalid_fields_are_rejected(fields, message):
    with pytest.raises(fsengine.SpecError, match=message):
        fsengine.select(*make_data(), **fields)


def test_confirmation_keeps_what_a_custom_fitness_needs():
    def score_spread(inputs, target):
        return np.abs(inputs.sum(axis=1).corr(target.abs()))

    inputs, _ = make_data(600)
    target = np.exp(inputs.b / 2) * inputs.pop("d")  # its mean is 0 for every value of `b`
    assert fsengine.select(inputs, target, search="forward", fitness=score_spread).features == ["b"]


def test_xgboost_constraints_follow_their_columns():
    regressor = pytest.importorskip("xgboost").XGBRegressor
    inputs, target = make_data()
    options = {"n_estimators": 5, "n_jobs": 1, "interaction_constraints": [["a"], ["b"]]}
    model = regressor(monotone_constraints=(-1, 1), **options)
    expected = cross_val_score(model, inputs[["b", "a"]], target, cv=FOLDS).mean()
    model = regressor(monotone_constraints="(0,-1,0,1)", **options)
    actual = fsengine.score(inputs, ["a", "b"], target, estimator=model, cv=FOLDS)
    assert actual == pytest.approx(expected)
