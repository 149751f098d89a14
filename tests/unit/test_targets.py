"""Rate, survival, multiple and frequency-weighted targets, and the parsing of targets and roles."""

import inspect
import json

import numpy as np
import pandas as pd
import polars as pl
import pytest
import statsmodels.api as sm
from scipy import sparse, stats
lazy import pandera.pandas as pandera

import fsengine
from fsengine import DataError, Selection, Spec, SpecError
from fsengine.inspection.outcomes import make_outcomes
from fsengine.inspection.summary import summarize_model
from fsengine.io.storage import Directory
from fsengine.models.losses import make_loss
from fsengine.pipeline.assessment import make_reference_model
from fsengine.pipeline.comparison import Comparison
from fsengine.preprocessing.ingest import ingest
from fsengine.preprocessing.problem import Problem
from fsengine.preprocessing.sampling import sample_stratified
from fsengine.spec.base import SpecModel
from fsengine.spec.keywords import SpecFields
from helpers import make_noise_frame, make_planted_frame
lazy from fsengine_tasks.shared_table import share_problem


def make_claims():
    frame, rng = make_noise_frame(600, 3)
    years = rng.uniform(0.1, 2, 600)
    frame = frame.assign(years=years, y=rng.poisson(years * np.exp(0.7 * frame.c0)))
    return frame, {"target": "y", "columns": {"exposure": "years"}}


def make_lifetimes():
    frame, rng = make_noise_frame(600, 3)
    event_time, censoring_time = rng.exponential(np.exp(-frame.c0)), rng.uniform(0, 3, 600)
    frame = frame.assign(y=np.minimum(event_time, censoring_time), died=event_time < censoring_time)
    return frame, {"target": "y", "columns": {"event": "died"}}


def make_two_targets():
    frame, rng = make_noise_frame(600, 3)
    left = np.where(frame.c0 + rng.normal(size=600) > 0, "yes", "no")
    return frame.assign(y=frame.c0 + rng.normal(size=600), left=left), {"target": ["y", "left"]}


def make_frequency_table():
    frame = (make_planted_frame(2000, 3, causes=1) > 0).astype(int).value_counts().reset_index()
    return frame, {"target": "y", "columns": {"frequency": "count"}}


def ingest_frame(frame, target="y", **fields):
    return ingest(frame, Spec.parse({"target": target, **fields}))


def get_coefficient(summary, name):
    if isinstance(summary.tables[1], pd.DataFrame):
        return summary.tables[1].loc[name].iloc[0]
    return next(float(row[1]) for row in summary.tables[1].data if row[0] == name)


@pytest.mark.parametrize(
    ("make_case", "task"),
    [
        (make_claims, "rate"),
        (make_lifetimes, "survival"),
        (make_two_targets, "multi-target"),
        (make_frequency_table, "classification"),
    ],
)
def test_each_task_is_selected_assessed_ranked_compared_and_stored(make_case, task):
    frame, fields = make_case()
    selection = fsengine.select(frame, assess=2, **fields)
    assert (selection.features, selection.task, selection.target) == (
        ["c0"],
        task,
        fields["target"],
    )
    assert selection.assessment["selected"] > selection.assessment["chance"] + 0.15
    assert fsengine.rank(frame, by="lightgbm", **fields).feature[0] == "c0"
    fitness = {"kind": "lightgbm", "holdout": 0.3, "params": {"n_estimators": 20}}
    scores = [fsengine.score(frame, k, fitness=fitness, **fields) for k in ("c0", "c1", [])]
    assert scores[0] > max(scores[1:]) + 0.02
    comparison = Comparison(frame, [Spec.parse(fields)])
    assert comparison.score_features(["c0"]) > comparison.score_features(["c1"]) + 0.15
    stored = Selection.from_json(selection.to_json())
    assert stored.target == fields["target"]
    assert stored.table(frame).fingerprint == selection.table().fingerprint


@pytest.mark.parametrize("make_case", [make_claims, make_lifetimes, make_two_targets])
def test_worker_loads_an_identical_table(make_case, tmp_path):
    frame, fields = make_case()
    frame.loc[0, "y"] = 1000
    problem = Problem.from_dataset(ingest_frame(frame, **fields))
    with share_problem(problem, Directory(str(tmp_path))) as reference:
        table = reference.load().table
    assert (table.fingerprint, table.target_limits) == (
        problem.table.fingerprint,
        problem.table.target_limits,
    )
    raw = np.ones((600, make_loss(table).output_count))
    np.testing.assert_array_equal(
        make_loss(table).compute_losses(raw), make_loss(problem.table).compute_losses(raw)
    )


@pytest.mark.parametrize(
    ("make_case", "message"),
    [
        (make_claims, "columns.exposure"),
        (make_lifetimes, "columns.event"),
        (make_two_targets, "several"),
    ],
)
def test_unsupported_method_is_named_in_the_error(make_case, message):
    frame, fields = make_case()
    for method, name in (
        ({"search": "forward"}, "information"),
        ({"fitness": "r2"}, "r2"),
        ({"screen": {"by": "forest", "top": 2}}, "forest"),
    ):
        with pytest.raises(SpecError, match=f"'{name}' cannot honour {message}"):
            fsengine.select(frame, **fields, **method)
    for option in ({"metric": "mae"}, {"params": {"loss": "l1"}}):
        with pytest.raises(SpecError, match="task"):
            fsengine.score(frame, "c0", fitness={"kind": "lightgbm", **option}, **fields)


def test_large_exposure_is_not_winsorized_and_a_small_table_is_scored():
    rng, kind = np.random.default_rng(0), np.arange(60) % 3
    years = np.r_[rng.uniform(50, 100, 57), [1e4] * 3]
    frame = pd.DataFrame({"kind": np.array(list("abc"))[kind], "years": years})
    frame["y"] = rng.poisson(years * (1 + kind))
    dataset = ingest_frame(frame, columns={"exposure": "years"})
    assert dataset.table.target_limits is None
    model = make_reference_model(dataset.table, dataset.spec)
    assert model.score_fold([0], model.folds[0]) > 0.5


def test_lightgbm_with_a_custom_loss_accepts_an_unsplittable_column():
    frame, fields = make_claims()
    frame["rare"] = np.arange(600) == 0
    scores = [fsengine.score(frame, k, fitness="lightgbm", **fields) for k in ("rare", [])]
    assert scores[0] == pytest.approx(scores[1])


def test_summaries_match_statsmodels():
    def summarize_stored(frame, fields):
        selection = fsengine.select(frame, size=1, **fields)
        return Selection.from_json(selection.to_json()).summary(frame)

    frame, fields = make_claims()
    inputs = sm.add_constant(frame[["c0"]])
    fit = sm.GLM(frame.y, inputs, sm.families.Poisson(), exposure=frame.years.to_numpy()).fit()
    assert get_coefficient(summarize_stored(frame, fields), "c0") == pytest.approx(
        fit.params.c0, abs=1e-4
    )
    frame, fields = make_lifetimes()
    fit = sm.PHReg(frame.y, frame[["c0"]], frame.died).fit()
    assert get_coefficient(summarize_stored(frame, fields), "c0") == pytest.approx(fit.params[0])
    frame, fields = make_two_targets()
    fit = sm.Logit(frame.left == "yes", inputs).fit(disp=False)
    assert get_coefficient(summarize_stored(frame, fields)["left"], "c0") == pytest.approx(
        fit.params.c0, abs=1e-4
    )


def test_stored_selection_applies_the_roles_present_in_the_table():
    frame = make_planted_frame(200, 2).assign(w=np.arange(200) % 4 + 1, shop=np.arange(200) // 5)
    selection = fsengine.select(frame, "y", columns={"weight": "w", "group": "shop"})
    stored, inputs = (
        Selection.from_json(selection.to_json()),
        sm.add_constant(frame[selection.features]),
    )
    fit = sm.WLS(frame.y, inputs, frame.w).fit(cov_type="cluster", cov_kwds={"groups": frame.shop})
    assert str(stored.summary(frame).tables[1]) == str(fit.summary().tables[1])
    without_roles = stored.summary(frame.drop(columns="w").assign(shop=1))
    assert str(without_roles.tables[1]) == str(sm.OLS(frame.y, inputs).fit().summary().tables[1])


def test_rows_and_columns_dropped_by_a_schema_are_recorded():
    frame = make_planted_frame(200, 3)
    columns = {"c0": pandera.Column(float, pandera.Check.gt(-1)), "y": pandera.Column(float)}
    schema = pandera.DataFrameSchema(columns, strict="filter", drop_invalid_rows=True)
    dataset, valid = ingest_frame(frame, expect=schema), np.flatnonzero(frame.c0 > -1)
    assert dataset.row_counts == {"read": 200, "invalid": 200 - len(valid), "used": len(valid)}
    assert (dataset.table.labels, list(dataset.set_aside)) == (["c0"], ["c1", "c2"])
    np.testing.assert_array_equal(dataset.source_rows, valid)


def test_multiclass_summary_is_weighted():
    frame = make_planted_frame(300, 1, causes=1).assign(y=lambda f: np.digitize(f.y, [-1.5, 0.7]))
    frame["w"] = 1 + 2 * (frame.c0 > frame.y - 1)
    table = ingest_frame(frame, columns={"weight": "w"}).table
    repeated_rows = np.arange(300).repeat(frame.w)
    fit = sm.MNLogit(
        table.target[repeated_rows], sm.add_constant(frame.c0.to_numpy()[repeated_rows])
    ).fit(disp=0)
    row = next(row for row in summarize_model(table, "y").tables[1].data if row[0] == "c0")
    expected = (
        fit.params[1, 0],
        fit.bse[1, 0] * frame.w.mean() ** 0.5,
    )  # fsengine scales weights to mean 1
    assert (float(row[1]), float(row[2])) == pytest.approx(expected, abs=1e-3)


def test_outcomes_average_to_the_rate_and_to_a_relative_hazard_of_one():
    frame, fields = make_claims()
    (rate,) = make_outcomes(ingest_frame(frame, **fields).table, "y")
    assert rate.name == "y per unit of years"
    assert np.average(rate.values, weights=rate.weight) == pytest.approx(
        frame.y.sum() / frame.years.sum()
    )
    frame, fields = make_lifetimes()
    (hazard,) = make_outcomes(ingest_frame(frame, **fields).table, "y")
    assert np.average(hazard.values, weights=hazard.weight) == pytest.approx(1)


def test_frequency_table_is_equivalent_to_its_cases():
    frame = pd.DataFrame({"p": list("aabb"), "y": [0, 1, 0, 1], "n": [30, 20, 15, 35]})
    ranking = fsengine.rank(frame, "y", "chi-square", columns={"frequency": "n"})
    assert ranking.p_value[0] == pytest.approx(
        stats.chi2_contingency([[30, 20], [15, 35]], False).pvalue
    )
    frame, fields = make_frequency_table()
    dataset = ingest_frame(frame.assign(cell=[f"cell{k}" for k in frame.index]), **fields)
    assert dataset.row_counts == {"read": 16, "used": 16, "cases": 2000}
    assert list(dataset.set_aside) == ["cell"]
    assert Comparison(frame, [Spec.parse(fields)]).training.frame["count"].sum() == pytest.approx(
        1500, abs=2
    )


def test_stratified_sample_meets_quotas_and_weights_restore_stratum_sizes():
    strata = np.random.default_rng(0).permutation(np.repeat([0, 1, 3], [900, 90, 10]))
    rows, weight = sample_stratified(strata, [30] * 4)
    assert (np.diff(rows) > 0).all()
    assert np.bincount(strata[rows]).tolist() == [30, 30, 0, 10]
    assert np.bincount(strata[rows], weight).tolist() == [900, 90, 0, 10]


def test_fingerprint_matches_those_in_stored_selections():
    frame = pd.DataFrame({"x": np.arange(12) / 4, "kind": list("aab") * 4, "y": [0, 1] * 6})
    dataset = ingest_frame(
        frame.assign(part=["train"] * 8 + ["test"] * 4), columns={"split": "part"}
    )
    assert dataset.table.fingerprint == "2b29d3cfaaf147236cce606a8a6c35d6"


def test_large_frequency_table_is_sampled_and_retains_the_rare_class(monkeypatch):
    monkeypatch.setattr("fsengine.preprocessing.sampling.MAX_CASES", 10_000)
    frame = pd.DataFrame({"p": list("aabb"), "y": [0, 1, 0, 1], "n": [10**9, 50, 10**9, 150]})
    dataset = ingest_frame(frame, columns={"frequency": "n"})
    assert (dataset.table.target.sum(), "a sample" in dataset.warnings[0]) == (200, True)
    assert np.average(dataset.table.target, weights=dataset.table.weight) == pytest.approx(
        1e-7, rel=0.05
    )


@pytest.mark.parametrize(
    ("make_case", "change", "message"),
    [
        (make_claims, {"y": lambda f: f.y - 1}, "below zero"),
        (make_claims, {"years": lambda f: -f.years}, "none below zero"),
        (make_claims, {"years": lambda f: f.years.mask(f.c0 > 2)}, "'years' has missing values"),
        (make_lifetimes, {"died": lambda f: f.died + 1}, "true, yes or 1"),
        (make_lifetimes, {"died": False}, "at least 2 rows"),
        (make_lifetimes, {"y": lambda f: pd.to_datetime(f.y, unit="D")}, "holds dates"),
        (make_frequency_table, {"count": 1.5}, "whole numbers"),
        (make_frequency_table, {"count": 0}, "a frequency of zero"),
    ],
)
def test_invalid_role_column_raises_data_error(make_case, change, message):
    frame, fields = make_case()
    with pytest.raises(DataError, match=message):
        ingest_frame(frame.assign(**change), **fields)


def test_text_events_duration_targets_and_zero_exposure():
    frame, fields = make_lifetimes()
    typed = frame.assign(died=np.where(frame.died, "Yes", "no"), y=pd.to_timedelta(frame.y, "D"))
    np.testing.assert_array_equal(ingest_frame(typed, **fields).table.event, frame.died)
    frame, fields = make_claims()
    frame.loc[:9, "years"] = 0
    assert ingest_frame(frame, **fields).row_counts == {
        "read": 600,
        "without_exposure": 10,
        "used": 590,
    }


@pytest.mark.parametrize("marker", ["NA", "NULL", "#N/A", "nan", "?", "\\N"])
def test_missing_markers_in_a_text_target_drop_their_rows(marker):
    frame = make_noise_frame(90, 1)[0].assign(y=["yes", "no", marker] * 30)
    dataset = ingest_frame(frame)
    assert (dataset.table.class_count, dataset.row_counts["without_target"]) == (2, 30)
    assert repr(marker) in dataset.warnings[0]


def test_merged_spellings_are_reported_and_none_is_a_class():
    dataset = ingest_frame(
        make_noise_frame(100, 1)[0].assign(y=["Mild", "Mild", "mild.", "None", "Severe"] * 20)
    )
    assert list(dataset.table.class_names) == ["Mild", "None", "Severe"]
    assert "'mild.' as 'Mild'" in dataset.warnings[0]


@pytest.mark.parametrize(
    ("name", "train_value", "test_value"),
    [
        ("part", "Training set", "Test set"),
        ("part", "learn", "holdout"),
        ("part", "train", "not_train"),
        ("part", "rest", "Eval"),
        ("part", "A", "B"),
        ("is_train", True, False),
        ("is_test", 0, 1),
    ],
)
def test_training_value_of_a_split_column_is_recognized(name, train_value, test_value):
    frame = make_planted_frame(40).assign(**{name: [test_value, train_value] * 20})
    assert (
        ingest_frame(frame, columns={"split": name}).table.train_mask.tolist() == [False, True] * 20
    )


def test_target_can_be_passed_as_an_array():
    frame = make_planted_frame(200, 3)
    X, y = frame.drop(columns="y"), frame.y
    expected = fsengine.rank(frame, "y", "pearson")
    for values in (y, y.to_numpy(), y.tolist(), y.to_frame(), pl.from_pandas(y), y.rename("c0")):
        pd.testing.assert_frame_equal(fsengine.rank(X, values, "pearson"), expected)
    pd.testing.assert_frame_equal(fsengine.rank(frame, y, "pearson"), expected)
    assert sorted(fsengine.select(X.to_numpy(), y.to_numpy()).features) == [0, 1]
    assert sorted(fsengine.select(sparse.csr_array(X.to_numpy()), y).features) == [0, 1]
    assert list(X) == ["c0", "c1", "c2"]
    with pytest.raises(DataError, match="200 rows, but the target has 199"):
        fsengine.select(X, y[1:])
    with pytest.raises(DataError, match="another order"):
        fsengine.select(X, y[::-1])


def test_every_keyword_and_field_is_documented():
    fields = set(Spec.model_fields) - {"data", "target", "by", "credentials"}
    assert set(SpecFields.__annotations__) == fields | {"spec"}
    assert all(f"`{name}`" in fsengine.select.__doc__ for name in fields)
    for each in (fsengine.select, fsengine.rank, fsengine.score, fsengine.FeatureSelector):
        lines = [line.strip(" *").split(" : ")[0] for line in each.__doc__.splitlines()]
        assert set(inspect.signature(each).parameters) <= set(lines)

    def list_subclasses(base):
        return [base, *(model for each in base.__subclasses__() for model in list_subclasses(each))]

    undocumented = [
        f"{model.__name__}.{name}"
        for model in list_subclasses(SpecModel)
        for name, field in model.model_fields.items()
        if not field.description and name != "kind"
    ]
    assert not undocumented, json.dumps(undocumented)
