"""Shares of a prediction, their plots, and a table's graph for ONNX."""

import functools

import numpy as np
import pandas as pd
import pytest
from helpers import near, run
from matplotlib.figure import Figure
from scipy.special import logit

import manyheads as mh
from manyheads import plots
from manyheads.export import export_onnx

pytestmark = pytest.mark.filterwarnings("ignore::manyheads.DataWarning")


def customers(rows=3000, classes=2):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(
        {
            "age": rng.uniform(18, 80, rows),
            "spend ($)": rng.lognormal(4, 1, rows),
            "branch": rng.integers(8, size=rows),
            "prediction": rng.choice(["Gold", "Basic", None], rows),
            "noise": rng.normal(size=rows),
        }
    )
    is_gold = frame.prediction == "Gold"
    log_odds = (
        ((frame.age - 50) / 15) ** 2 + (2 * is_gold - 1) * (np.log(frame["spend ($)"]) - 4) + frame.branch % 2 - 2
    )
    frame.loc[::20, "age"] = np.nan
    noisy = log_odds + rng.logistic(size=rows)
    return frame.assign(y=np.where(noisy > 0, "stay", "leave") if classes == 2 else np.digitize(noisy, [-1, 1]))


@functools.cache
def trained(method="softmax", classes=2):
    return mh.train(customers(classes=classes), "y", method=method).model


@pytest.mark.parametrize("method", ["softmax", "ovr", "ovo"])
def test_shares_sum_to_the_calibrated_log_odds(method):
    model, rows = trained(method), customers()[5:200:3]
    model.head.temperature = 1.3
    shares = model.explain(rows)
    assert shares.index.equals(rows.index)
    assert {*rows.columns} - {"y"} | {"bias", "spend ($) × prediction"} <= {*shares.columns}
    near(shares.sum(axis=1), logit(model.predict_proba(rows)[:, model.positive_index]), 1e-3)
    assert np.ptp(shares.bias) < 1e-3
    changed = model.explain(rows.assign(age=50.0)) - shares
    assert {name for name in changed if changed[name].abs().max() > 1e-3} == {name for name in shares if "age" in name}


@pytest.mark.parametrize("method", ["softmax", "ovr", "multilabel"])
def test_shares_of_many_classes_sum_to_the_predicted_logit(method):
    model, rows = trained(method, 3), customers()[:50]
    logits = model(model.inputs.encode(rows).take()).detach() / model.head.temperature
    shares = model.explain(rows)
    near(shares.sum(axis=1), logits.amax(1), 1e-4)
    assert shares.bias.groupby(logits.argmax(1).numpy()).std().max() < 1e-4


@pytest.mark.parametrize(("method", "classes"), [("softmax", 2), ("multilabel", 3)])
def test_any_class_or_label_can_be_explained(method, classes):
    model, rows = trained(method, classes), customers()[:50]
    for place, name in enumerate(model.classes):
        near(model.explain(rows, of=name).sum(axis=1), logit(model.predict_proba(rows)[:, place]), 1e-3)
    with pytest.raises(mh.InputError, match="of is 'other'; choose from"):
        model.explain(rows, of="other")


def test_importance_is_the_mean_size_of_the_shares():
    model = trained()
    importance, sizes = model.importance(), model.explain(customers()).abs().mean()
    assert importance.is_monotonic_decreasing
    assert importance["age"] > 5 * importance["noise"]
    near(model.importance(customers()), sizes[model.importance(customers()).index], 1e-9)
    assert {"age", "noise"} <= {*model.coefficients().index}


def test_words_are_shared_under_their_column():
    rng = np.random.default_rng(0)
    filler = [a + b + c for a in "bdfgk" for b in "aeiou" for c in "lmnprst"]
    is_good = rng.random(600) < 0.5
    notes = [" ".join([*rng.choice(filler, 5), "splendid" if good else "awful"]) for good in is_good]
    frame = pd.DataFrame({"note": notes, "size": rng.normal(size=600), "y": is_good})
    model = mh.train(frame, "y").model
    assert ((model.explain(frame).note > 0) == is_good).all()
    assert {"splendid", "awful"} <= {
        label.get_text() for label in plots.effect(model, "note", ax=Figure().subplots()).get_yticklabels()
    }
    with pytest.raises(mh.InputError, match="column 'note'"):
        export_onnx(model, "never.onnx")


def test_a_curve_is_drawn_in_its_own_units():
    model = trained()
    ages, shares = plots.effect(model, "age", ax=Figure().subplots()).lines[0].get_data()
    assert (ages.min(), ages.max()) == (pytest.approx(18, abs=1), pytest.approx(80, abs=1))
    near(shares, model.explain(customers()[: len(ages)].assign(age=ages)).age, 1e-4)
    assert abs(ages[np.argmin(shares if model.positive == "stay" else -shares)] - 50) < 8
    with pytest.raises(mh.InputError, match="'height' is no column"):
        plots.effect(model, "height")


def test_a_backbone_has_no_shares():
    with pytest.raises(mh.InputError, match="reads a backbone"):
        mh.train(customers(200), "y", backbone="mlp", trainer={"max_epochs": 1}).model.explain(customers(5))


def test_the_command_writes_the_strongest_reasons(in_tmp):
    (model := trained()).save("model")
    customers()[:40].to_csv("rows.csv", index=False)
    for _ in range(2):  # it may replace its own output
        run("predict", "model=model", "input=rows.csv", "output=out.csv", "reasons=3")
    written, shares = pd.read_csv("out.csv"), model.explain("rows.csv").drop(columns="bias")
    assert written.reason1_column.tolist() == shares.abs().idxmax(axis=1).tolist()
    near(written.reason3_share.abs(), np.sort(shares.abs())[:, -3], 1e-5)


@pytest.mark.parametrize(("method", "classes"), [("softmax", 2), ("ovo", 3)])
def test_onnx_reads_the_raw_columns(method, classes, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    model, rows = trained(method, classes), customers()[:300].drop(columns="y")
    assert {"curve", "logarithm", "pair"} <= {term.kind for term in model.inputs.columns}
    rows["prediction"] = [*rows.prediction[:295].fillna(""), "GOLD ", " basic", "Platinum", "N/A", "nan"]
    rows.loc[:3, "spend ($)"] = 1e12, 0, -5, np.inf
    rows.loc[4, "branch"] = 99
    export_onnx(model, tmp_path / "model.onnx")
    feeds = {name: rows[name].to_numpy(float) for name in rows if name != "prediction"}
    feeds["prediction (input)"] = rows.prediction.to_numpy(object)
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    near(session.run(["probabilities"], feeds)[0], model.predict_proba(rows), 1e-4)
    near(
        session.run(["probabilities"], {name: cells[:1] for name, cells in feeds.items()})[0],
        model.predict_proba(rows[:1]),
        1e-4,
    )


def test_an_effect_shows_what_is_missing_and_names_its_unit():
    rng = np.random.default_rng(0)
    share, is_missing = rng.uniform(0, 80, 500).round(1), rng.random(500) < 0.4
    frame = pd.DataFrame({"rate": np.where(is_missing, "", np.char.add(share.astype(str), "%")), "y": is_missing})
    model = mh.train(frame, "y").model
    axes = plots.effect(model, "rate", ax=Figure().subplots())
    assert (axes.get_xlabel(), axes.lines[0].get_xdata().max()) == ("rate (%)", pytest.approx(80, abs=2))
    near(axes.lines[-1].get_ydata()[0], model.explain(frame[is_missing]).rate.iloc[0], 1e-5)
