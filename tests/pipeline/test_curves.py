"""Curves, pairs and the choices among features."""

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import near
from scipy.special import expit
from sklearn.datasets import load_digits, load_wine
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.metrics import log_loss

import manyheads as mh

pytestmark = pytest.mark.filterwarnings("ignore:.*far outside the training range")


def kinds(run):
    return {(term.kind, term.name) for term in run.model.inputs.columns}


def bent(rows, seed):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(rng.normal(size=(rows, 5)), columns=list("abcde")).assign(shop=rng.choice([*"xyz"], rows))
    log_odds = 2 * np.sin(2 * frame.a) + 1.5 * frame.b * frame.c + frame.d * (frame.shop == "x")
    return frame.assign(y=rng.random(rows) < expit(log_odds)), log_odds


def test_curves_and_pairs_come_near_the_true_probabilities():
    (old, _), (new, log_odds) = bent(6000, 0), bent(6000, 1)
    run, linear = mh.train(old, "y"), mh.train(old, "y", curves=False, pairs=0)
    assert {("curve", "a"), ("pair", "b × c"), ("pair", "d × shop")} <= kinds(run)
    assert {kind for kind, _ in kinds(linear)} == {"number", "categories"}
    features = [frame.drop(columns="y").astype({"shop": "category"}) for frame in (old, new)]
    boosted = HistGradientBoostingClassifier(early_stopping=True, random_state=0).fit(features[0], old.y)
    loss = mh.evaluate(run.model, new)["log_loss"]
    assert loss < min(1.06 * log_loss(new.y, expit(log_odds)), log_loss(new.y, boosted.predict_proba(features[1])))


@pytest.mark.parametrize("seed", range(6))
def test_a_small_linear_table_loses_nothing_and_its_validation_is_honest(seed):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(rng.normal(size=(5400, 15))).add_prefix("x")
    frame["y"] = rng.random(5400) < expit(frame.x0 - frame.x1)
    auto, linear, forced = (
        mh.train(frame[:400], "y", test=frame[400:], **options).metrics
        for options in ({}, {"curves": False, "pairs": 0}, {"curves": False, "pairs": 20})
    )
    assert auto["test"]["log_loss"] < 1.03 * linear["test"]["log_loss"]
    assert forced["val"]["log_loss"] > 0.98 * linear["val"]["log_loss"]


@pytest.mark.parametrize("method", ["softmax", "ovr", "ovo", "multilabel"])
@pytest.mark.parametrize("given", [{}, {"l2": 1e-4}, {"l1": "auto"}, {"validation": bent(800, 2)[0]}])
def test_every_head_bends_and_comes_back_from_its_files(method, given, tmp_path):
    def labelled(frame):
        return frame.assign(y=np.where(frame.a.abs() > 1, "far", np.where(frame.b * frame.c > 0, "same", "other")))

    given = {name: labelled(one) if name == "validation" else one for name, one in given.items()}
    run = mh.train(frame := labelled(bent(1200, 0)[0]), "y", method=method, out=tmp_path / "run", **given)
    assert run.metrics["test"]["accuracy"] > 0.85
    near(mh.load(tmp_path / "run").predict_proba(frame), run.model.predict_proba(frame), 0)


@pytest.mark.parametrize(("spread", "share"), [(1, 0.01), (2.5, 0.01), (2, 0.003)])
@pytest.mark.parametrize("seed", range(3))
def test_a_rare_tail_that_holds_the_label(spread, share, seed):
    amount = np.random.default_rng(seed).lognormal(3, spread, 20_000)
    frame = pd.DataFrame({"amount": amount, "y": amount > np.quantile(amount, 1 - share)})
    test = mh.train(frame, "y").metrics["test"]
    assert min(test["recall"], test["precision"]) > 0.8
    assert test["log_loss"] < test["baseline"]["log_loss"] / 10


def test_a_training_row_is_predicted_as_it_was_fitted():
    amount = np.random.default_rng(0).lognormal(3, 2, 20_000)
    frame = pd.DataFrame({"amount": amount, "y": amount > np.quantile(amount, 0.997)})
    model = mh.train(frame, "y", curves=False, test_fraction=0, calibrate=False).model
    # At the optimum the bias has no slope, so the mean probability is the share of the class.
    assert model.predict_proba(frame)[:, 1].mean() == pytest.approx(frame.y.mean(), rel=0.02)


def test_a_ratio_of_skewed_amounts():
    debt, income = np.random.default_rng(0).lognormal(8, 2, (2, 2000))
    run = mh.train(pd.DataFrame({"debt": debt, "income": income, "y": debt > 2 * income}), "y")
    assert run.metrics["test"]["accuracy"] > 0.97


@pytest.mark.parametrize("wild", [None, 1e12])
def test_amounts_that_grow_beyond_those_of_training(wild):
    rng, day = np.random.default_rng(0), np.arange(3000)
    first, second = np.exp(day / 600) * rng.lognormal(0, 0.2, (2, 3000))
    frame = pd.DataFrame({"day": day, "first": first, "second": second, "y": first > second})
    frame.loc[100, "first"] = wild or frame["first"][100]
    assert mh.train(frame, "y", time="day").metrics["test"]["accuracy"] > 0.95


@pytest.mark.parametrize("form", ["frame", "csv"])
def test_the_time_between_two_timestamps(form, tmp_path):
    rng = np.random.default_rng(0)
    start = pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(3e7, size=1500), "s")
    minutes = rng.integers(2, 60, 1500)
    frame = pd.DataFrame({"start": start, "end": start + pd.to_timedelta(minutes, "min"), "y": minutes > 25})
    frame.to_csv(tmp_path / "trips.csv", index=False)
    run = mh.train(frame if form == "frame" else tmp_path / "trips.csv", "y", out=tmp_path / "run")
    assert run.metrics["test"]["accuracy"] > 0.95
    assert mh.load(tmp_path / "run").importance().idxmax() == "end − start"
    assert (mh.load(tmp_path / "run").predict(frame) == frame.y).mean() > 0.95


@pytest.mark.parametrize("backbone", [None, "mlp"])
def test_an_array_whose_columns_differ_in_scale_does_as_well_as_a_frame(backbone, tmp_path):
    frame, target = load_wine(return_X_y=True, as_frame=True)
    array, table = (
        mh.train(rows[::2], target[::2].to_numpy(), backbone=backbone, test_fraction=0).model
        for rows in (frame.to_numpy(), frame)
    )
    array.save(tmp_path / "model")
    right = (mh.load(tmp_path / "model").predict(frame.to_numpy()[1::2]) == target[1::2]).mean()
    assert right >= (table.predict(frame[1::2]) == target[1::2]).mean() - 0.012


def test_pixels_are_fitted_as_they_are():
    pixels, target = load_digits(return_X_y=True)
    run = mh.train(pixels, target, test_fraction=0)
    plain = mh.fit(mh.SoftmaxHead(64, 10, dtype=torch.float64), pixels, target, l2=run.metrics["l2"])
    near(run.model.head.weight, plain.weight, 0.02)


def test_words_of_noise_cost_nothing_beside_a_price():
    rng = np.random.default_rng(0)
    price, words = rng.uniform(0, 30, 1500), [a + b + c for a in "bdfgk" for b in "aeiou" for c in "lmnprst"]
    frame = pd.DataFrame({"price": price, "note": [" ".join(rng.choice(words, 5)) for _ in price], "y": price // 1})
    both, alone = (mh.train(frame, "y", drop=drop).metrics["test"]["accuracy"] for drop in (None, ["note"]))
    assert both >= alone - 0.01 > 0.9


def test_rows_that_stand_once_with_their_count():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"deck": rng.choice([*"abc"], 9000), "sex": rng.choice([*"fm"], 9000)})
    frame["y"] = rng.random(9000) < expit(2 * (frame.sex == "f") - (frame.deck == "c") - 0.5)
    whole, counted = mh.train(frame, "y"), mh.train(frame.value_counts().reset_index(), "y", weight="count")
    near(counted.model.predict_proba(frame), whole.model.predict_proba(frame), 0.03)
    assert counted.predictions.index.tolist() == list(range(12))


def test_l1_names_the_columns_that_it_keeps():
    frame = bent(2000, 0)[0]
    run = mh.train(frame.assign(y=frame.a + frame.e > 0), "y", l1=0.02, l2=0)
    assert (run.metrics["kept_columns"], run.metrics["l1"]) == (["a", "e"], 0.02)
    assert "2: 'a', 'e'" in str(run)


@pytest.mark.parametrize("options", [{"l1": 0.1}, {"curves": True}, {"pairs": 3}])
def test_gradient_steps_refuse_what_only_the_exact_fit_does(options):
    with pytest.raises(mh.InputError, match="is for fit=exact"):
        mh.train(bent(100, 0)[0], "y", fit="sgd", **options)


def test_the_seed_hardly_moves_a_customers_probability(real_data):
    frame = pd.read_csv(real_data / "tables" / "telco.csv.gz")
    odd = frame[frame.total_charges.isna()]
    probs = [mh.train(frame, "churn", test_fraction=0, seed=seed).model.predict_proba(odd) for seed in range(6)]
    assert np.ptp(probs, axis=0).max() < 0.15


@pytest.mark.parametrize("form", ["frame", "array"])
def test_many_copies_of_measured_rows_stay_together(form):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(150, 3)), columns=[*"abc"])
    frame = pd.concat([frame.assign(y=frame.a + rng.logistic(size=150) > 0)] * 5)
    run = mh.train(frame, "y") if form == "frame" else mh.train(frame[[*"abc"]].to_numpy(), frame.y.to_numpy())
    assert "600 rows are duplicates" in str(run)
    assert run.metrics["test"]["accuracy"] < 0.85


@pytest.mark.filterwarnings("ignore::manyheads.DataWarning")
@pytest.mark.parametrize("rows", [12, 60, 600])
def test_curves_and_pairs_that_are_asked_for_are_there(rows):
    frame = bent(rows, 0)[0][["a", "e"]].assign(y=np.arange(rows) % 2)
    assert {("curve", "a"), ("pair", "a × e")} <= kinds(mh.train(frame, "y", curves=True, pairs=1))


def test_a_column_that_is_named_like_a_pair_keeps_its_own_share(tmp_path):
    frame = bent(2000, 0)[0].rename(columns={"e": "b × c"})
    importance = mh.train(frame, "y", out=tmp_path / "run").model.importance()
    assert importance["b × c (derived)"] > 5 * importance["b × c"]


def test_with_no_room_for_a_curve_nothing_is_screened_unless_asked(monkeypatch):
    monkeypatch.setattr("manyheads.pipeline.fits.candidates._MOST_WEIGHTS", 40)  # as 2,500 classes would leave
    frame = bent(2000, 0)[0]
    assert ("curve", "a") in kinds(mh.train(frame, "y", curves=True))
    monkeypatch.delattr("manyheads.pipeline.fits.selection.Selection.residuals")
    assert {kind for kind, _ in kinds(mh.train(frame, "y"))} == {"number", "categories"}
