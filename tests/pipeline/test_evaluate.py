import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import ROOT, blobs, churn, near, refusal, run
from sklearn import metrics as peer
from sklearn.datasets import dump_svmlight_file

import manyheads as mh
from manyheads.io import arrays, delimited, frames

pytestmark = [pytest.mark.usefixtures("in_tmp"), pytest.mark.filterwarnings("ignore::manyheads.DataWarning")]


@pytest.fixture(scope="module")
def trained():
    return mh.train(churn(), target="left", test=churn(seed=1), drop="joined", l2=0.001)


def same_figures(actual, expected):
    assert actual.keys() == expected.keys()
    for name, figure in expected.items():
        if name == "moved_columns":
            assert actual[name] == figure
        else:
            torch.testing.assert_close(actual[name], figure, atol=1e-5, rtol=1e-5)


def test_the_figures_are_scikit_learns(trained):
    rows, model = churn(seed=2), trained.model
    figures, is_gone = mh.evaluate(model, rows), rows.left == "gone"
    probs, said = model.predict_proba(rows)[:, 0], model.predict(rows) == "gone"
    expected = {
        "roc_auc": peer.roc_auc_score(is_gone, probs),
        "average_precision": peer.average_precision_score(is_gone, probs),
        "brier": peer.brier_score_loss(is_gone, probs),
        "log_loss": peer.log_loss(is_gone, probs),
        "precision": peer.precision_score(is_gone, said),
        "recall": peer.recall_score(is_gone, said),
        "accuracy": peer.accuracy_score(is_gone, said),
    }
    assert {name: figures[name] for name in expected} == pytest.approx(expected, abs=1e-5)
    assert mh.evaluate(model, rows.drop(columns="left"), rows.left.tolist()) == figures


@pytest.mark.parametrize("name", ["new.csv", "new.parquet", "new.xlsx", "new.jsonl", None])
def test_every_format_gives_the_figures_of_the_run(trained, name, monkeypatch):
    monkeypatch.setattr(frames, "_MOST_PARQUET_ROWS", 70)
    monkeypatch.setattr(delimited, "batch_rows", lambda width: 70)
    rows = churn(seed=1)
    rows.to_csv("new.csv", index=False, sep=";", decimal=",")
    rows.to_parquet("new.parquet")
    rows.to_excel("new.xlsx", index=False)
    rows.to_json("new.jsonl", orient="records", lines=True)
    same_figures(mh.evaluate(trained.model, name or rows, out="out"), trained.metrics["test"])
    written, own = pd.read_csv("out/predictions.csv"), trained.predictions.query("split == 'test'")
    assert written.row.tolist() == list(range(600))
    assert written.customer.tolist() == rows.customer.tolist()
    near(written.p_label.to_numpy(), own.p_label.to_numpy(), 1e-6)
    worst = own.p_label.idxmin()
    assert f"row {worst}" in (page := Path("out/report.html").read_text())
    assert f"</span> {rows.customer[worst]}</span>" in page


def test_the_command_prints_and_overwrites_nothing(trained, capsys):
    trained.save("run")
    churn(seed=1).rename(columns={"left": "truth"}).to_csv("new.csv", index=False)
    assert "has no column 'left'" in refusal("evaluate", "model=run", "input=new.csv", "out=check")
    assert not Path("check").exists()
    run("evaluate", "model=run/model", "input=new.csv", "target=truth", "out=check")
    assert f"{trained.metrics['test']['roc_auc']:.4f}" in capsys.readouterr().out
    same_figures(json.loads(Path("check/metrics.json").read_text())["test"], trained.metrics["test"])
    for out in ("check", "run"):
        assert "never overwritten" in refusal("evaluate", "model=run", "input=new.csv", "target=truth", f"out={out}")
    assert "input is not set" in refusal("evaluate", "model=run")


def test_labels_that_the_model_never_saw_are_mistakes(trained):
    rows = churn(seed=1)
    rows.loc[:29, "left"], rows.loc[30:39, "left"] = "paused", None
    with pytest.warns(mh.DataWarning, match="30 labels are none that the model knows: 'paused'"):
        figures = mh.evaluate(trained.model, rows, out="out")
    labelled = rows.dropna()
    said = trained.model.predict(labelled)
    assert (figures["rows"], figures["unknown_labels"]) == (590, {"paused": 30})
    assert (
        figures["confusion_matrix"]
        == peer.confusion_matrix(labelled.left, said, labels=["gone", "stays", "paused"]).tolist()
    )
    assert (pd.read_csv("out/predictions.csv").query("label == 'paused'").p_label == 0).sum() == 30
    with pytest.raises(mh.InputError, match="and the model has 'gone', 'stays'"):
        mh.evaluate(trained.model, rows, "plan")


def test_rows_of_one_class_have_no_auc(trained):
    figures = mh.evaluate(trained.model, churn(seed=1).query("left == 'stays'"), out="out")
    assert "roc_auc" not in figures
    assert 0 < figures["intervals"]["accuracy"][0] < figures["accuracy"]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"fee": lambda rows: rows.fee + 12}, "the mean is 6"),
        ({"fee": lambda rows: rows.fee.where(rows.index % 2 == 0)}, "50% are missing, against 0%"),
        ({"fee": lambda rows: 50 + 3 * (rows.fee - 50)}, "times as much"),
        ({"fee": 50.0}, "stopped varying"),
        ({"plan": "yearly"}, "100% are 'yearly'"),
        ({"plan": lambda rows: rows.plan.replace("yearly", "annual")}, "of no known category"),
    ],
)
def test_a_column_that_has_moved_is_named(trained, change, words):
    trained.model.save("model")
    with pytest.warns(mh.DataWarning, match="has drifted from training"):
        ((name, how),) = mh.evaluate("model", churn(seed=3).assign(**change))["moved_columns"].items()
    assert name in change
    assert words in how


def test_chance_alone_moves_no_column(trained):
    for seed in range(40):
        assert mh.evaluate(trained.model, churn(rows=5 + seed**2 // 4, seed=seed))["moved_columns"] == {}


def test_chance_moves_no_column_that_is_nearly_always_zero():
    def rows(count, seed):
        rng = np.random.default_rng(seed)
        refund = (rng.random(count) < 0.02) * rng.exponential(100, count).round(2)
        return churn(count, seed).assign(flag=(rng.random(count) < 0.003) * 1, refund=refund).drop(columns="joined")

    model = mh.train(rows(5000, 0), target="left", l2=0.01).model
    assert not any(mh.evaluate(model, rows(120, seed))["moved_columns"] for seed in range(1, 60))


def test_each_label_needs_its_column_and_na_is_no_integer():
    rows = churn().assign(a=lambda rows: rows.left == "gone", b=lambda rows: rows.fee > 50).drop(columns="left")
    model = mh.train(rows, target=["a", "b"], method="multilabel", l2=0.01).model
    for target in ("a", ["a"], rows[["a"]]):
        with pytest.raises(mh.InputError, match="no column for 'b'"):
            mh.evaluate(model, rows, target)
    model = mh.train(rows.astype({"a": int}), target="a", l2=0.01).model
    rows.assign(a=["NA"] * 45 + ["x"] + ["1"] * 554).to_csv("new.csv", index=False)
    figures = mh.evaluate(model, "new.csv")
    assert (figures["unlabelled_rows"], figures["unknown_labels"]) == (45, {"x": 1})
    with pytest.raises(mh.InputError, match="give a list or an array"):
        mh.evaluate(model, rows, iter(rows.a))


def test_an_index_and_long_ids_stay_whole():
    ids = pd.array([None, *range(2**53, 2**53 + 599)], dtype="Int64")
    rows = churn().assign(customer=ids).set_axis(pd.array(["a", None] * 300, dtype="string"))
    made = mh.train(rows, target="left", id="customer", l2=0.01, out="run")
    assert made.predictions.customer.tolist()[1:] == ids[1:].tolist()
    mh.evaluate(made.model, rows, out="check")
    assert pd.read_csv("check/predictions.csv")["index"].equals(pd.read_csv("run/predictions.csv")["index"])


def test_the_weights_of_training_count_again():
    rows, new = (churn(seed=seed).assign(share=np.arange(600) % 4) for seed in (0, 1))
    made = mh.train(rows, target="left", test=new, weight="share", l2=0.01)
    same_figures(figures := mh.evaluate(made.model, new), made.metrics["test"])
    expected = peer.roc_auc_score(new.left == "gone", made.model.predict_proba(new)[:, 0], sample_weight=new.share)
    assert figures["roc_auc"] == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("method", ["ovo", "multilabel"])
def test_arrays_in_memory_and_in_files(method, monkeypatch):
    monkeypatch.setattr(arrays, "_BATCH_NUMBERS", 250)
    monkeypatch.setattr(arrays, "_BATCH_LINES", 50)
    (features, target), new = (blobs(multilabel=method == "multilabel", seed=seed) for seed in (0, 1))
    made = mh.train(features, target, test=new, method=method, l2=0.01)
    np.savez("new.npz", features=new[0], target=new[1])
    np.save("x.npy", new[0])
    np.save("y.npy", new[1])
    dump_svmlight_file(new[0].numpy(), new[1].numpy(), "new.svm", zero_based=False, multilabel=method == "multilabel")
    for data in (new, (new,), ("new.npz",), ("x.npy", "y.npy"), ("new.svm",)):
        same_figures(mh.evaluate(made.model, *data), made.metrics["test"])
    with pytest.raises(mh.InputError, match="199 values for 200 rows"):
        mh.evaluate(made.model, new[0], new[1][:199])


def test_tags_that_the_model_never_saw_are_counted():
    rows = churn().assign(tags=lambda rows: rows.left + ";" + rows.plan).drop(columns="left")
    model = mh.train(rows, target="tags", method="multilabel", l2=0.01).model
    figures = mh.evaluate(model, rows.assign(tags=rows.tags + ";vip"))
    assert figures.pop("unknown_labels") == {"vip": 600}
    assert figures["macro_f1"] == mh.evaluate(model, rows)["macro_f1"]


def test_a_model_of_format_1_needs_its_target_named():
    expected = json.loads((ROOT / "tests/fixtures/format1/expected.json").read_text(encoding="utf-8"))["table"]
    model, rows = mh.load(ROOT / "tests/fixtures/format1/table"), pd.DataFrame(expected["rows"])
    with pytest.raises(mh.InputError, match="give it as target"):
        mh.evaluate(model, rows)
    with torch.inference_mode():
        assert mh.evaluate(model, rows, model.predict(rows))["accuracy"] == 1
