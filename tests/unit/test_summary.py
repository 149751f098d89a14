import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm

import fsengine
from fsengine.inspection.summary import summarize_model
from fsengine.preprocessing.ingest import ingest


def make_summary(frame, **fields):
    return summarize_model(ingest(frame, fsengine.Spec(target="y", **fields)).table, "y")


def get_estimates(summary):
    """Each term's coefficient and standard error; for several classes, those of the last."""
    rows = summary.tables[1].data
    return {row[0].strip(): (float(row[1]), float(row[2])) for row in rows if "coef" not in row[1]}


def make_frame(row_count=400):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"x": rng.normal(size=row_count), "flag": rng.random(row_count) < 0.2})
    frame["years"] = rng.uniform(1, 2, row_count)
    return frame, 2 * frame.x + rng.logistic(size=row_count)


@pytest.mark.parametrize("kind", ["complete", "quasi", "multiclass", "rate"])
def test_separation_gives_a_penalized_fit(kind):
    frame, latent = make_frame()
    frame["y"] = {
        "complete": frame.x > 0,
        "quasi": (latent > 0) | frame.flag,
        "multiclass": np.where(frame.flag, 0, np.digitize(latent, [-1, 1])),
        "rate": latent.clip(0).round() * ~frame.flag,
    }[kind]
    summary = make_summary(frame, columns={"exposure": "years"} if kind == "rate" else {})
    assert "penalized" in summary.as_text()
    assert np.abs([*get_estimates(summary).values()]).max() < 30


def test_penalized_log_odds_equal_those_of_the_smoothed_counts():
    frame = pd.DataFrame({"flag": [0] * 80 + [1] * 20, "y": [0] * 60 + [1] * 40})
    low, high = (np.array([0.25, 1]) + 0.02 * 0.4) / 1.02
    expected = np.log(high / (1 - high)) - np.log(low / (1 - low))
    assert get_estimates(make_summary(frame))["flag"][0] == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("cuts", [[0], [-1, 1]])
def test_regular_fit_is_not_penalized_whatever_the_units(cuts):
    frame, latent = make_frame()
    frame["day"] = pd.Timestamp("2026-01-01") + pd.to_timedelta(frame.pop("years") * 30, "D")
    summary = make_summary(frame.assign(x=frame.x * 1e5 + 1e7, y=np.digitize(latent, cuts)))
    assert "penalized" not in summary.as_text()


def test_cox_model_with_a_monotone_likelihood_is_an_error():
    frame, latent = make_frame()
    frame = frame.assign(y=np.exp(latent), died=~frame.flag)
    with pytest.raises(fsengine.DataError, match="diverges"):
        make_summary(frame, columns={"event": "died"})


def test_collinear_terms_are_omitted():
    frame, latent = make_frame()
    frame = frame.assign(y=(latent > 0) * 1, z=frame.x - 2 * frame.years)
    summary = make_summary(frame)
    fit = sm.Logit(frame.y, sm.add_constant(frame[["flag", "x", "years"]] * 1.0)).fit(disp=False)
    assert "collinear with earlier terms: z." in summary.as_text()
    assert get_estimates(summary)["x"] == pytest.approx((fit.params.x, fit.bse.x), abs=1e-3)


@pytest.mark.parametrize(
    ("positive", "negative", "threshold"),
    [("churned", "stayed", 1), ("stayed", "churned", 1), ("yes", "no", -0.3), (2, 1, -0.3)],
)
def test_all_functions_agree_on_the_positive_class(positive, negative, threshold):
    frame, latent = make_frame()
    frame = frame[["x"]].assign(y=np.where(latent > threshold, positive, negative))
    selection = fsengine.select(frame, "y")
    assert get_estimates(selection.summary())["x"][0] > 0
    assert selection.rules().outcome[0] == str(positive)
    assert fsengine.rank(frame, "y", "spearman").correlation[0] > 0
    assert fsengine.rank(frame, "y", "linear").coefficient[0] > 0
