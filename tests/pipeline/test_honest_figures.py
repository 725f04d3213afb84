"""Figures and decisions under shift, imbalance, weights and groups."""

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import near
from scipy.special import expit
from sklearn import metrics
from sklearn.datasets import load_iris

import manyheads as mh

pytestmark = pytest.mark.filterwarnings("ignore::manyheads.DataWarning")


def signal(rows, offset=0.0, seed=0):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(rng.normal(size=(rows, 3)), columns=[*"abc"])
    return frame.assign(y=rng.random(rows) < expit(2 * frame.a + offset))


def test_a_season_in_which_a_class_is_rarer_moves_no_temperature():
    day = np.arange(30_000)
    frame = signal(30_000, np.where((day > 19_000) & (day < 24_000), -3, -1.5)).assign(day=day // 100)
    frame["a"] += np.random.default_rng(1).normal(0, 3, 30_000)
    figures = mh.train(frame, "y", time="day").metrics
    assert figures["test"]["log_loss"] < 1.002 * figures["test_before_calibration"]["log_loss"]


def tagged(seed, rows=3000):
    rng = np.random.default_rng(seed)
    features = rng.normal(size=(rows, 10))
    return features, rng.random((rows, 8)) < np.column_stack([expit(3 * features[:, :3] - 3), np.full((rows, 5), 0.08)])


@pytest.mark.parametrize("seed", range(3))
def test_labels_of_noise_keep_their_threshold(seed):
    features, labels = tagged(seed)
    model = mh.train(features, labels, method="multilabel").model
    assert np.mean(list(map(len, model.predict(features)))) == pytest.approx(labels.sum(1).mean(), abs=0.5)
    assert model.head.thresholds[:3].min() < 0.5


def test_the_asymmetric_loss_gives_sound_probabilities():
    features, labels = tagged(0)
    probs = mh.train(features, labels, method="asymmetric", fit="sgd").model.predict_proba(features)
    near(probs.mean(0), labels.mean(0), 0.03)


def test_a_cosine_head_refuses_amounts():
    with pytest.raises(mh.InputError, match="sees only the direction"):
        mh.train(*load_iris(return_X_y=True), method="cosine", fit="sgd")


@pytest.mark.parametrize("names", [(False, True), (0, 1), ("No", "Yes"), (-1, 1)])
def test_yes_is_positive_even_where_it_is_common(names):
    frame = signal(3000, 2)
    run = mh.train(frame.assign(y=frame.y.map(dict(zip((False, True), names, strict=True)))), "y", min_recall=0.9)
    assert run.model.positive == names[1]
    assert (run.model.predict(frame) == names[1])[frame.y].mean() > 0.89


@pytest.mark.parametrize("names", [("common", "rare"), ("usual", "odd")])
def test_calibration_is_that_of_the_positive_class(names):
    old, new = (one.assign(y=np.array(names)[one.y * 1]) for one in (signal(8000, -5), signal(8000, -5, seed=1)))
    run = mh.train(old, "y", test=new, class_weight="balanced")
    probs, truth = run.model.predict_proba(new)[:, run.model.positive_index], new.y == names[1]
    bins = pd.DataFrame({"said": probs, "true": truth}).groupby((10 * probs).astype(int))
    near(run.metrics["test"]["calibration_error"], (bins.said.sum() - bins.true.sum()).abs().sum() / 8000, 1e-4)
    near(run.metrics["test"]["reliability"]["frequency"], bins.true.mean(), 1e-3)
    assert run.metrics["test"]["calibration_error"] > 0.15
    assert run.metrics["verdict"] is None


@pytest.mark.parametrize("kind", ["two", "three", "labels"])
def test_rows_are_ranked_by_their_logits(kind):
    rng, count = np.random.default_rng(0), 2 if kind == "two" else 3
    head = (mh.MultiLabelHead if kind == "labels" else mh.SoftmaxHead)(count, count, bias=False)
    with torch.no_grad():
        head.weight.copy_(torch.eye(count))
    target, weight = rng.integers(count, size=900), rng.uniform(0.1, 3, 900)
    truth = np.eye(count)[target]
    logits = rng.normal(size=truth.shape) + 2 * truth + 30 * np.eye(count)[-1]
    figures = mh.evaluate(mh.Model(head, range(count)), logits, truth if kind == "labels" else target, weight=weight)
    odds = logits - np.log(np.exp(logits) @ (1 - np.eye(count)))
    if kind == "labels":
        near(
            figures["mean_average_precision"],
            metrics.average_precision_score(truth, logits, sample_weight=weight),
            1e-4,
        )
    else:
        near(
            figures["roc_auc" if kind == "two" else "macro_auc"],
            metrics.roc_auc_score(truth, odds, sample_weight=weight),
            1e-4,
        )


def test_intervals_respect_groups():
    def patients(count, seed):
        rows = signal(count, seed=seed).rename_axis("patient").reset_index().loc[np.arange(count).repeat(40)]
        return rows.assign(a=rows.a + np.random.default_rng(seed).normal(0, 0.01, len(rows)))

    held, others = 0, signal(5000, seed=99)
    for seed in range(25):
        run = mh.train(patients(50, seed), "y", group="patient", curves=False, pairs=0)
        low, high = run.metrics["test"]["intervals"]["accuracy"]
        held += low <= (run.model.predict(others) == others.y).mean() <= high
    assert held >= 22
    low, high = mh.evaluate(run.model, patients(30, 77))["intervals"]["accuracy"]
    assert high - low > 0.2


@pytest.mark.parametrize("seed", range(6))
def test_a_group_with_most_rows_stays_in_training(seed):
    frame = signal(3040).assign(shop=np.append(np.zeros(2560), 1 + np.arange(480) // 120))
    run = mh.train(frame, "y", group="shop", seed=seed)
    assert run.metrics["rows"]["train"] > 2560
    assert run.metrics["rows"]["test"] > 304 or any(
        "differ so much in size" in warning for warning in run.metrics["warnings"]
    )


def test_the_verdict_is_by_log_loss():
    assert mh.train(signal(2000), "y", threshold=0.001).metrics["verdict"] is None
    assert mh.train(signal(60), "y", test=signal(40, seed=1)).metrics["verdict"] is None
    assert "no better than the frequencies" in mh.train(signal(2000).drop(columns="a"), "y").metrics["verdict"]
    shifted = mh.train(signal(2000, 3), "y", test=signal(2000, -4, seed=1)).metrics["verdict"]
    assert "tells the classes apart, but its probabilities are off" in shifted


def test_macro_f1_counts_a_label_that_has_no_rows():
    features, labels = tagged(0)
    model = mh.train(features, labels, method="multilabel").model
    labels[:, -2:] = False
    said = model.head.predict(torch.from_numpy(features))
    near(
        mh.evaluate(model, features, labels)["macro_f1"],
        metrics.f1_score(labels, said, average="macro", zero_division=0),
        1e-9,
    )
