from itertools import pairwise
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import blobs, churn, near, refusal, run, train
from sklearn.datasets import dump_svmlight_file
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import PredefinedSplit, cross_val_predict

import manyheads as mh
from manyheads.training import ClassifierModule

pytestmark = [pytest.mark.usefixtures("in_tmp"), pytest.mark.filterwarnings("ignore::manyheads.DataWarning")]
SGD = {"fit": "sgd", "trainer": {"max_epochs": 2}}


def rows_of(made, split):
    return made.predictions.index[made.predictions.split == split]


def test_given_folds_score_as_scikit_learns():
    (features, target), folds = blobs(), np.arange(200) // 50 * 3
    search = mh.fit(mh.SoftmaxHead(5, 4), features, target, l2=[0.01], folds=folds, tol=1e-7).search
    theirs = LogisticRegression(C=1 / (0.01 * 150), tol=1e-8)
    probs = cross_val_predict(theirs, features, target, cv=PredefinedSplit(folds), method="predict_proba")
    assert search.folds == 4
    for block in search.held_out:
        near(block.scores.softmax(-1), probs[block.rows], 5e-3)
    assert mh.fit(mh.SoftmaxHead(5, 4), features, target, folds=3).search.folds == 3
    for wrong in (1, 2.5, folds[1:]):
        with pytest.raises(mh.InputError, match="folds is"):
            mh.fit(mh.SoftmaxHead(5, 4), features, target, folds=wrong)


def test_folds_put_every_row_into_the_predictions_with_wrong_labels_first():
    features, target = blobs(7000, classes=3, distance=3)
    rows = pd.DataFrame(features.numpy(), index=np.arange(7000)[::-1] * 2).add_prefix("x").assign(y=target.numpy())
    wrong = rows.index[[5, 900, 4000, 6000]]
    rows.loc[wrong, "y"] = [*(rows.y[wrong[:3]] + 1) % 3, 7]  # the last is a class of one row
    assert len(mh.train(rows, target="y").predictions) < 3000
    predictions = mh.train(rows, target="y", folds=5, coverage=0.9, out="run").predictions
    assert predictions.index.equals(rows.index)
    assert predictions.columns.tolist() == ["split", "label", "prediction", "p_label"]
    assert predictions.label.equals(rows.y)
    assert set(predictions.sort_values("p_label").index[:4]) == set(wrong)
    assert pd.read_csv("run/predictions.csv")["index"].tolist() == rows.index.tolist()


def test_rows_are_numbered_alike_in_every_format():
    rows = churn(100)
    rows.loc[3, "left"] = None
    Path("a.csv").write_text("Customers\n\n" + rows.to_csv(index=False))
    rows.to_parquet("a.parquet")
    rows.to_excel("a.xlsx", index=False)
    expected = mh.train(rows, target="left", l2=0.01).predictions
    assert expected.customer.equals(rows.customer.drop(3))
    for name, first_line in (("a.csv", 4), ("a.xlsx", 2), ("a.parquet", None)):
        predictions = mh.train(name, target="left", l2=0.01).predictions
        if first_line:
            assert (predictions.pop("line") == predictions.index + first_line).all()
        pd.testing.assert_frame_equal(predictions, expected, check_names=False)


def test_an_id_is_carried_and_is_no_feature():
    made = mh.train(churn(100).rename(columns={"fee": "label"}), target="left", id=["label", "plan"], l2=0.01)
    assert made.predictions.columns[:3].tolist() == ["label (input)", "plan", "split"]
    assert made.model.coefficients().index.tolist() == ["joined"]


@pytest.mark.parametrize("rows", [150, 8000])
def test_either_fit_is_judged_on_the_same_rows(rows):
    made = [mh.train(*blobs(rows), **settings) for settings in ({}, SGD, SGD | {"backbone": "mlp", "method": "ovo"})]
    assert len({tuple(rows_of(one, "val")) for one in made}) == 1
    assert len(rows_of(made[0], "val")) == {150: 120, 8000: 1280}[rows]


def test_no_copy_learns_from_the_rows_that_it_scores():
    features, target = torch.eye(100), torch.arange(100) % 2  # which can only be learnt by heart
    made = mh.train(features, target, test_fraction=0, fit="sgd", trainer={"max_epochs": 5}, calibrate=False, out="run")
    assert made.predictions.p_label.max() < 0.6
    assert made.model.predict_proba(features)[torch.arange(100), target].min() > 0.5
    kept = made.metrics["fit"]["history"][made.metrics["fit"]["kept_epoch"] - 1]
    assert kept["val_weighted_log_loss"] == pytest.approx(made.metrics["val"]["log_loss"])
    module = ClassifierModule.load_from_checkpoint("run/checkpoints/best.ckpt", head=mh.SoftmaxHead(100, 2))
    near(module.head.weight, made.model.head.weight, 0)


class Closed(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(100, 100)
        self.block = lambda rows: self.layer(rows).relu()

    def forward(self, rows):
        return self.block(rows)


def test_a_backbone_whose_copy_would_share_its_layers_is_not_copied():
    rows = (torch.eye(100), torch.arange(100) % 2)
    assert mh.train(*rows, backbone=Closed, **SGD).metrics["fit"]["validation"] == "never fitted on"
    for settings in ({"backbone": Closed()}, {"backbone": Closed, "folds": 3}):
        with pytest.raises(mh.InputError, match="refers to the module itself"):
            mh.train(*rows, **settings, **SGD)


def test_a_held_out_row_does_not_reach_its_copys_batch_norm():
    features, target = blobs()
    groups, network = np.arange(200) // 100, torch.nn.BatchNorm1d(5)
    changed = torch.cat([100 * features[:1], features[1:]])
    settings = {"test_fraction": 0, "calibrate": False, "fit": "sgd", "trainer": {"max_epochs": 1}}
    first, second = (
        mh.train(rows, target, group=groups, folds=2, backbone=network, **settings) for rows in (features, changed)
    )
    near(first.predictions.p_label[1:100].to_numpy(), second.predictions.p_label[1:100].to_numpy(), 1e-6)


def test_the_copies_leave_the_models_own_training_as_it_is():
    settings = {"trainer": {"max_epochs": 1, "gradient_clip_val": 0.1}, "calibrate": False}
    fits = [{"kind": "sgd", "optimizer": torch.optim.SGD, "val_fraction": share} for share in (None, 0)]
    beside, alone = (mh.train(*blobs(), fit=fit, **settings).model.head.weight for fit in fits)
    near(beside, alone, 1e-6)


def test_sgd_one_vs_one_is_as_good_as_the_exact_fit_on_few_rows():
    assert train("fit=sgd", "method=ovo")["test"]["accuracy"] > 0.925


@pytest.mark.parametrize("settings", [{}, SGD, {"coverage": 0.9}])
def test_time_orders_every_split(settings):
    rows = churn().sample(frac=1, random_state=0)
    made = mh.train(rows, target="left", time="joined", **settings)
    days = [rows.joined[rows_of(made, split)] for split in ("val", "conformal", "test")]
    days = [rows.joined.drop(made.predictions.index), *(part for part in days if len(part))]
    assert all(earlier.max() < later.min() for earlier, later in pairwise(days))
    assert len(days[-1]) == 120
    assert f"test {days[-1].min()} to {days[-1].max()}." in str(made)
    assert "joined" not in made.model.coefficients().index


def test_time_in_any_spelling_and_as_a_feature():
    rows = churn()
    expected = mh.train(rows, target="left", time="joined", l2=0.01).metrics["test"]
    for times in (pd.to_datetime(rows.joined), pd.to_datetime(rows.joined).dt.strftime("%d/%m/%Y"), rows.index // 2):
        assert mh.train(rows.assign(joined=times), target="left", time="joined", l2=0.01).metrics["test"] == expected
    made = mh.train(rows, target="left", time="joined", columns=["fee", "joined"], l2=0.01)
    assert list(made.metrics["test"]["moved_columns"]) == ["joined"]
    assert rows_of(mh.train(*blobs(), time=-np.arange(200), l2=0.01), "test").tolist() == list(range(40))


@pytest.mark.parametrize(
    ("times", "settings", "message"),
    [
        (lambda rows: rows.joined.mask(rows.index == 7), {}, "row 7, column 'joined': 'None' is no time"),
        (lambda rows: rows.plan, {}, "gives no order in time"),
        (lambda rows: pd.to_datetime(rows.joined).dt.strftime("%m.%Y"), {}, "not in order as a number"),
        (lambda rows: pd.to_datetime(rows.joined).dt.strftime("%d%m%Y").astype(int), {}, "not in order as a number"),
        (lambda rows: pd.to_datetime(rows.joined).dt.strftime("%m.%y"), {}, "not in order as a number"),
        (lambda rows: pd.to_datetime(rows.joined).dt.strftime("%y-%m-%d"), {}, "year first or last"),
        (lambda rows: rows.index // 300, {}, "too few different times"),
        (lambda rows: rows.joined, {"folds": 5}, "Give only one"),
        (lambda rows: rows.joined, {"group": "plan"}, "Give one"),
    ],
)
def test_time_that_gives_no_honest_split_is_refused(times, settings, message):
    with pytest.raises(mh.InputError, match=message):
        mh.train(churn().assign(joined=times), target="left", time="joined", **settings)


@pytest.mark.parametrize("second", ["alike.csv", "german.csv", "typed.parquet", "sheet.xlsx"])
def test_several_files_train_as_one(second):
    rows = churn().assign(joined=lambda rows: pd.to_datetime(rows.joined), fee=lambda rows: rows.fee / 10)
    rows["fee"] = rows.fee.round(3)
    first, later = rows[:250], rows[250:]
    first.to_csv("first.csv", index=False, date_format="%m/%d/%Y")
    later.to_csv("alike.csv", index=False, date_format="%m/%d/%Y")
    later.iloc[:, ::-1].rename(columns=str.upper).to_csv(
        "german.csv", index=False, sep=";", decimal=",", date_format="%d.%m.%Y"
    )
    later.to_parquet("typed.parquet", index=False)
    later.to_excel("sheet.xlsx", index=False)
    made, whole = (mh.train(data, target="left", l2=0.01) for data in (["first.csv", Path(second)], rows))
    near(made.predictions.p_label.to_numpy(), whole.predictions.p_label.to_numpy(), 1e-6)
    assert made.predictions.query("file == @second").index.tolist() == list(range(350))
    near(made.model.predict_proba(second), whole.model.predict_proba(later), 1e-6)


@pytest.mark.parametrize(
    ("first", "second", "key", "value", "expected"),
    [
        (["05/01/2024", "05/02/2024"], ["27.06.2024", "28.06.2024"], "dates", "month-first", [19844, 19902]),
        (["1907", "2000"], ["1.703", "5.100"], "decimal", ",", [1703, 5100]),
        (["1.91", "2.5"], ["1,703", "5,100"], "decimal", ",", [1.703, 5.1]),
    ],
)
def test_no_file_settles_the_spelling_of_one_unlike_it(first, second, key, value, expected):
    for name, cells, separator in (("a.csv", first, ","), ("b.csv", second, ";")):
        pd.DataFrame({"x": cells * 10, "y": ["u", "v"] * 10}).to_csv(name, index=False, sep=separator)
    with pytest.raises(mh.InputError, match=f" {key}="):
        mh.train(["a.csv", "b.csv"], target="y")
    assert list(mh.train(["a.csv", "b.csv"], target="y", **{key: value}).model.inputs.columns[0].seen) == expected


@pytest.mark.parametrize("kind", [float, bool])
def test_whole_numbers_agree_across_files_however_they_are_spelled(kind):
    rows = churn().assign(left=lambda rows: (rows.left == "gone") * 1, shop=np.arange(600) % 50)
    rows[:300].to_csv("a.csv", index=False)
    rows[300:].astype({"left": kind, "shop": float}).to_csv("b.csv", index=False, sep=";", decimal=",")
    made = mh.train(["a.csv", "b.csv"], target="left", group="shop", l2=0.01)
    assert made.model.classes == [0, 1]
    assert made.predictions.groupby(made.predictions.index % 50).split.nunique().max() == 1


def test_a_given_test_file_that_is_not_later_is_warned_of():
    with pytest.warns(mh.DataWarning, match="100 rows of the test data are earlier"):
        mh.train(churn()[100:], target="left", time="joined", test=churn()[:100], l2=0.01)


def test_several_files_from_the_command():
    churn().to_csv("may (1).csv", index=False)
    churn(seed=1).assign(note="x", share=np.where(np.arange(600) == 4, -1, 1)).to_csv("june.csv", index=False)
    words = ["data=file", "data.path=[may (1).csv, june.csv]", "data.target=left", "l2=0.01"]
    assert "may (1).csv has no column 'note', 'share'" in refusal("train", *words)
    churn().assign(share=1).to_csv("may (1).csv", index=False)
    assert "june.csv, line 6, column 'share'" in refusal("train", *words, "data.drop=note", "data.weight=share")
    assert "is the training file" in refusal("train", *words, "data.test_path=june.csv")
    assert "given twice" in refusal("train", *words, "data.path=[june.csv,./june.csv]")
    assert train(*words, "data.drop=note")["rows"] == {"train": 960, "test": 240}
    pd.read_csv("june.csv")[1:].to_csv("june.csv", index=False)
    assert "differs for 'train 2'" in refusal("repeat", "run=run", "out=again")


def test_several_array_files_train_as_one():
    features, target = blobs()
    features, target = features[target.argsort()], target.sort().values  # so that no file has every class
    for name, part in (("a", slice(70)), ("b", slice(70, None))):
        np.savez(name, features=features[part], target=target[part])
        dump_svmlight_file(features[part].numpy(), target[part].numpy(), f"{name}.svm")
    expected = mh.train(features, target, l2=0.01).predictions.p_label.to_numpy()
    for suffix in ("npz", "svm"):
        near(mh.train([f"a.{suffix}", f"b.{suffix}"], l2=0.01).predictions.p_label.to_numpy(), expected, 0.03)


def test_a_sweep_ranks_on_the_rows_that_its_runs_share(capsys):
    np.savez("a.npz", **dict(zip(("features", "target"), blobs(8000), strict=True)))
    run("train", "-m", "data=file", "data.path=a.npz", "folds=null,2", "l2=0.01", "out=s")
    assert "on the 1,280 rows that all runs held out" in capsys.readouterr().out
    part, every = (pd.read_csv(f"s/{job}/predictions.csv", index_col="row").query("split == 'val'") for job in (0, 1))
    summary = pd.read_csv("s/summary.csv").sort_values("folders")
    near(
        summary.shared_val_log_loss.to_numpy(),
        [-np.log(rows.p_label[part.index]).mean() for rows in (part, every)],
        1e-9,
    )


@pytest.mark.parametrize(
    ("swept", "heading"),
    [
        ("data.test_fraction=0.1,0.4", "rows that all runs held out"),
        ("data.time=null,joined", "order unsure"),
        ("data.val_path=b.csv,c.csv", "order unsure"),
        ("data.drop=fee,plan", "log loss:"),
    ],
)
def test_a_sweep_says_on_which_rows_it_ranks(swept, heading, capsys):
    for seed, name in enumerate("abc"):
        churn(200, seed).to_csv(f"{name}.csv", index=False)
    run("train", "-m", "data=file", "data.path=a.csv", "data.target=left", "l2=0.01", swept, "out=s")
    assert heading in capsys.readouterr().out
