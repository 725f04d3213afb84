from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import blobs, churn, near, plants, refusal, run, train
from sklearn import metrics as peer
from sklearn.linear_model import LogisticRegression

import manyheads as mh

pytestmark = [pytest.mark.usefixtures("in_tmp"), pytest.mark.filterwarnings("ignore::manyheads.DataWarning")]


def fitted(rows=None, **settings):
    return mh.train(churn(2000) if rows is None else rows, target="left", **{"l2": 0.001} | settings)


def held_out(made):
    """Whether each validation row is positive, its probability of that, and whether it was predicted to be."""
    rows = made.predictions.query("split == 'val'")
    is_positive = rows.label == made.model.positive
    return is_positive, rows.p_label.where(is_positive, 1 - rows.p_label), rows.prediction == made.model.positive


def test_the_positive_class_is_the_rarer_unless_it_is_named():
    assert fitted(class_weight="balanced").model.positive == "gone"
    made = fitted(positive="Stays")
    made.save("run")
    assert mh.load("run").positive == made.metrics["positive"] == "stays"
    assert made.metrics["test"]["recall"] == made.metrics["test"]["per_class"]["recall"][1]


@pytest.mark.parametrize("method", ["softmax", "ovr", "ovo"])
@pytest.mark.parametrize("positive", ["gone", "stays"])
def test_a_threshold_is_saved_and_can_be_overridden(method, positive):
    rows = churn(seed=1)
    rows.to_csv("new.csv", index=False)
    fitted(method=method, positive=positive, threshold=0.3).model.save("model")
    model = mh.load("model")
    probs = model.predict_proba(rows)[:, model.classes.index(positive)]
    assert model.threshold == 0.3
    assert ((model.predict(rows) == positive) == (probs > 0.3)).all()
    for threshold in (0, 0.7, 1):
        assert ((model.predict(rows, threshold=threshold) == positive) == (probs > threshold)).all()
    run("predict", "model=model", "input=new.csv", "output=out.csv", "threshold=0.7")
    assert ((pd.read_csv("out.csv").prediction == positive) == (probs > 0.7)).all()


@pytest.mark.parametrize("settings", [{}, {"class_weight": {"gone": 4}}, {"positive": "stays"}])
def test_a_demand_gets_the_best_cut_of_scikit_learns_curve(settings):
    settings = settings | {"validation": churn(1500, seed=1)}
    is_positive, probs, said = held_out(fitted(min_precision=0.85, **settings))
    precision, recall, _ = peer.precision_recall_curve(is_positive, probs)
    assert peer.precision_score(is_positive, said) >= 0.85
    assert peer.recall_score(is_positive, said) == pytest.approx(recall[precision >= 0.85].max())
    is_positive, probs, said = held_out(fitted(min_recall=0.9, **settings))
    assert peer.recall_score(is_positive, said) == pytest.approx(recall[recall >= 0.9].min())


@pytest.mark.parametrize("seed", range(4))
def test_a_demand_holds_for_the_saved_model_where_many_rows_share_a_score(seed):
    rng = np.random.default_rng(seed)
    grade = rng.choice(4, 4000, p=[0.1, 0.2, 0.3, 0.4])
    is_bad = rng.random(4000) < np.array([0.8, 0.45, 0.15, 0.03])[grade]
    rows = pd.DataFrame({"grade": np.array(list("ABCD"))[grade], "left": is_bad})
    for key, figure, demand in (
        ("min_recall", "recall", 0.5),
        ("min_recall", "recall", 0.8),
        ("min_precision", "precision", 0.62),
        ("min_accuracy", "answered_accuracy", 0.94),
    ):
        model = fitted(rows, test_fraction=0, **{key: demand}).model
        assert mh.evaluate(model, rows)[figure] >= demand


def test_a_cut_that_rests_on_few_rows_is_warned_of():
    with pytest.warns(mh.DataWarning, match=r"min_recall=0.9 rests on \d+ held-out rows"):
        fitted(churn(100), min_recall=0.9)


def test_test_rows_choose_no_cut():
    models = [fitted(test=churn(seed=seed), min_precision=0.8, min_accuracy=0.9) for seed in (1, 2)]
    assert len({(made.model.threshold, made.metrics["min_confidence"]) for made in models}) == 1


@pytest.mark.parametrize("key", ["min_precision", "min_accuracy"])
def test_a_demand_that_cannot_be_met_gives_the_best_that_can(key):
    noise = churn().assign(left=np.random.default_rng(0).choice(["a", "b"], 600))
    with pytest.raises(mh.InputError, match=f"{key}=0.99 cannot be met") as error:
        fitted(noise, **{key: 0.99})
    best = float(str(error.value).split("The best is ")[1].split(",")[0])
    assert (
        fitted(noise, **{key: best}).metrics["val"][{"min_precision": "precision"}.get(key, "answered_accuracy")]
        >= best
    )
    with pytest.raises(mh.InputError, match="cannot be met"):
        fitted(noise, **{key: best + 0.001})


@pytest.mark.parametrize("method", ["softmax", "ovo", "multilabel"])
def test_as_many_rows_are_answered_as_the_accuracy_allows(method):
    features, target = blobs(3000, multilabel=method == "multilabel", distance=2 if method == "multilabel" else 0.8)
    made = mh.train(features, target, method=method, min_accuracy=0.9, l2=0.001, out="run")
    rows = made.predictions.assign(right=lambda rows: rows.label == rows.prediction)
    val, test = (rows[rows.split == name] for name in ("val", "test"))
    assert 0.9 <= val.right[~val.unsure].mean() < 0.905
    assert 0.1 < made.metrics["test"]["answered"] == pytest.approx(1 - test.unsure.mean())
    assert made.metrics["test"]["answered_accuracy"] == pytest.approx(test.right[~test.unsure].mean())
    assert mh.load("run").predict_unsure(features[test.index]).tolist() == test.unsure.tolist()
    np.save("new.npy", features[test.index])
    for _ in range(2):  # the second time, over its own output
        run("predict", "model=run", "input=new.npy", "output=out.csv")
    assert pd.read_csv("out.csv").unsure.tolist() == test.unsure.tolist()


def test_the_cuts_belong_to_their_weights_and_reach_onnx():
    import onnxruntime

    features, target = blobs(1000, classes=2, distance=0.5)
    model = mh.train(features, target, threshold=0.2, min_accuracy=0.9, l2=0.01, curves=False, pairs=0, out="run").model
    run("export", "model=run", "output=model.onnx")
    outputs = onnxruntime.InferenceSession("model.onnx").run(["prediction", "unsure"], {"features": features.numpy()})
    near(np.stack(outputs), np.stack([model.predict(features), model.predict_unsure(features)]), 0)
    with torch.no_grad():
        model.head.weight.mul_(2)
    with pytest.raises(mh.InputError, match="weights have changed"):
        model.predict_unsure(features)
    mh.calibrate(model, features, target)
    assert model.threshold == 0.5


def test_coverage_is_told_for_each_class():
    rows = churn(2000)
    made = fitted(rows, coverage=0.8)
    test = rows.loc[made.predictions.query("split == 'test'").index]
    is_covered = pd.Series([label in one for label, one in zip(test.left, made.model.predict_set(test), strict=True)])
    expected = is_covered.groupby(test.left.to_numpy()).mean()
    assert made.metrics["test"]["per_class"]["coverage"] == pytest.approx(expected.tolist())
    assert f"{expected.min():.1%}, of the rows of gone" in str(made)


def test_class_weights_by_name_are_scikit_learns():
    features, target = blobs(classes=3)
    names, weights = np.array([">50K", "a: b", "it's"])[target], {">50K": 5, "a: b": 0.5}
    np.savez("a.npz", features=features, target=names)
    train("data=file", "data.path=a.npz", "data.test_fraction=0", "l2=0.01", "class_weight={>50K: 5, a: b: 0.5}")
    made = mh.train(features, names, test_fraction=0, l2=0.01, class_weight=weights)
    total = sum(weights.get(name, 1) for name in names)
    theirs = LogisticRegression(C=1 / (0.01 * total), class_weight=weights | {"it's": 1}, tol=1e-8).fit(features, names)
    for model in (made.model, mh.load("run")):
        near(model.coefficients().to_numpy().T, theirs.coef_, 0.02)


def test_coefficients_bear_their_names():
    rows = plants().assign(seeds=lambda rows: rows.seeds.where(rows.index % 4 > 0))
    model = mh.train(rows, target="kind", method="ovo", l2=0.01, curves=False, pairs=0, out="run").model
    weights = model.coefficients()
    assert sorted(weights.index) == sorted(
        ["Height (cm)", "seeds", "seeds is missing", "soil=clay", "soil=loam", "soil=sand, wet", "sown"]
    )
    assert weights.columns.tolist() == ["ant fern vs rosé", "ant fern vs zebra grass", "rosé vs zebra grass"]
    clay, loam = (model(model.inputs.encode(rows[:1].assign(soil=soil)).take())[0] for soil in ("clay", "loam"))
    near(clay - loam, (weights.loc["soil=clay"] - weights.loc["soil=loam"]).to_numpy(), 1e-5)
    assert Path("run/report.html").read_text().split('class="weights"')[1].split('"text">')[1].startswith("Height (cm)")
    with pytest.raises(mh.InputError, match="backbone"):
        mh.Model(model.head, model.classes, backbone=torch.nn.Identity()).coefficients()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("threshold=0.3", "threshold is for a choice between two classes"),
        ("positive=A", "positive is for a choice between two classes"),
        ("data=toy2d_tags method=multilabel min_recall=0.9", "min_recall is for a choice between two classes"),
        ("threshold=0.3 min_recall=0.9", "give only one"),
        ("min_accuracy=98", "a share above 0, up to 1"),
        ("min_accuracy=0.9 fit=sgd fit.val_fraction=0", "this run has none"),
        ("class_weight={E:2}", "class_weight names 'E'; choose from 'A'"),
        ("class_weight={A:-1}", "positive weights by name"),
        ("class_weight=A:2", "positive weights by name"),
    ],
)
def test_settings_that_have_no_meaning_are_refused(words, message):
    assert message in refusal("train", *words.split(), "out=run")
    assert not Path("run").exists()


def test_adult(real_data):
    files = [real_data / "adult" / name for name in ("train.csv.gz", "test.csv.gz")]
    figures = mh.train(files[0], target="target", test=files[1], min_precision=0.9).metrics["test"]
    assert figures["roc_auc"] >= 0.904
    assert figures["precision"] >= 0.88


def test_banking77(real_data):
    files = [real_data / "banking77" / name for name in ("train.npz", "test.npz")]
    figures = mh.train(files[0], test=files[1], min_accuracy=0.98).metrics["test"]
    assert figures["answered"] > 0.82
    assert figures["answered_accuracy"] > 0.975
