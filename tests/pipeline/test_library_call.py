import gc
import json
import sys
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import blobs, easy, near, plants, refusal, run, shell, train
from scipy import sparse

import manyheads as mh
from manyheads._utils.progress import Lines
from manyheads.data.toy import toy2d

pytestmark = pytest.mark.usefixtures("in_tmp")


def numbers(metrics):
    return {name: metrics[name] for name in ("classes", "l2", "temperature", "val", "test", "columns")}


@pytest.mark.parametrize(
    ("words", "keywords"),
    [
        ("", {}),
        (
            "method=ovo coverage=0.8 seed=3 data.drop=soil",
            {"method": "ovo", "coverage": 0.8, "seed": 3, "drop": "soil"},
        ),
        ("fit=sgd fit.optimizer.lr=0.1", {"fit": {"kind": "sgd", "optimizer": {"lr": 0.1}}}),
        ("backbone=mlp trainer.max_epochs=2", {"backbone": "mlp", "trainer.max_epochs": 2}),
    ],
)
@pytest.mark.filterwarnings("ignore::manyheads.DataWarning")
def test_it_gives_the_numbers_of_the_command_and_writes_nothing(words, keywords):
    plants().to_csv("t.csv", index=False)
    state = torch.get_rng_state()
    runs = [mh.train(data, target="kind", **keywords) for data in (plants(), Path("t.csv"))]
    assert [path.name for path in Path().iterdir()] == ["t.csv"]
    assert torch.get_rng_state().equal(state)
    expected = train("data=file", "data.path=t.csv", "data.target=kind", *words.split())
    assert numbers(runs[0].metrics) == numbers(runs[1].metrics) == numbers(expected)


def test_it_needs_neither_hydra_nor_lightning():
    code = "import sys, torch, manyheads as mh; mh.train(torch.randn(50, 3), [0, 1] * 25); print(*sys.modules)"
    assert not {"hydra", "omegaconf", "lightning"} & set(shell(sys.executable, "-c", code).split())


def test_a_run_prints_shows_and_is_saved_later():
    result = mh.train(plants(), "kind")
    assert f"{result.metrics['test']['accuracy']:.2%}" in str(result)
    assert "\x1b" not in repr(result)
    assert result._repr_html_().count("<") == 2
    assert "&lt;svg" in result._repr_html_()
    result.save("later")
    assert json.loads(Path("later/metrics.json").read_text()) == result.metrics
    near(mh.load("later").predict_proba(plants()), result.model.predict_proba(plants()), 0)
    with pytest.raises(mh.InputError, match="never overwritten"):
        result.save("later")


def test_a_run_does_not_keep_the_features_alive():
    features, target = (part.numpy().copy() for part in blobs(300))
    alive, result = weakref.ref(features), mh.train(features, target)
    del features
    gc.collect()
    assert (alive(), result.metrics["rows"]) == (None, {"train": 240, "test": 60})


@pytest.mark.parametrize("form", [np.asarray, torch.as_tensor, sparse.csr_array, np.ndarray.tolist, pd.DataFrame])
def test_arrays_with_their_own_test_and_validation_rows(form):
    parts = [blobs(rows, distance=3, seed=rows) for rows in (200, 60, 80)]
    rows, validation, test = ((form(x.numpy()), [f"c{k}" for k in y]) for x, y in parts)
    result = mh.train(*rows, validation=validation, test=test, weight=np.ones(200))
    assert result.metrics["rows"] == {"train": 200, "val": 60, "test": 80}
    assert (result.model.predict(test[0]) == test[1]).mean() == result.metrics["test"]["accuracy"] > 0.9


def test_a_target_taken_from_the_table_is_no_feature():
    frame = easy()
    for target in (frame.y, frame.y == 1, frame.y.to_numpy(), frame.y.tolist()):
        assert list(mh.train(frame, target, weight=frame.x.abs(), group=frame.x.round(1)).metrics["columns"]) == ["x"]


def test_several_labels_as_columns_a_matrix_or_lists():
    features, target = blobs(multilabel=True)
    frame, table = pd.DataFrame(features.numpy()), pd.DataFrame(target.numpy(), columns=list("abcd"))
    lists = [list(table.columns[row]) for row in target.numpy()]
    runs = [
        mh.train(*given, method="multilabel")
        for given in ((frame.join(table), list("abcd")), (frame, lists), (frame, target))
    ]
    assert runs[0].metrics["test"] == runs[1].metrics["test"] == runs[2].metrics["test"]
    near(mh.tune_thresholds(runs[0].model, frame, lists), mh.tune_thresholds(runs[2].model, frame, target), 0)


def test_a_dataset_and_ones_own_head():
    class Own(mh.OneVsRestHead):
        pass

    given, expected = Own(2, 4), train("method=ovr")["test"]
    before = given.weight.clone()
    for method in (Own, given):
        result = mh.train(toy2d(0), method=method)
        assert (type(result.model.head), result.metrics["test"]) == (Own, expected)
    assert given.weight.equal(before)


def test_ones_own_backbone_on_rows_of_any_shape():
    target = np.arange(200) % 2
    images = np.random.default_rng(0).normal(size=(200, 3, 4, 4)) + target[:, None, None, None]
    backbone = torch.nn.Sequential(torch.nn.Conv2d(3, 6, 4), torch.nn.Flatten())
    result = mh.train(images, target, backbone=backbone, trainer={"max_epochs": 30}, out="own")
    assert (mh.load("own", backbone=backbone).predict(images) == target).mean() > 0.95
    assert result.model.backbone is not backbone
    assert (mh.train(images, target).model.predict(images) == target).mean() > 0.95


@pytest.mark.parametrize(
    ("keywords", "words"),
    [
        ({"sead": 1}, "no setting sead. Did you mean seed"),
        ({"head": 1}, "as method"),
        ({"method": "svm"}, "choose one of softmax"),
        ({"method": mh.SoftmaxHead(2, 3)}, "the data has 6 and 3"),
        ({"backbone": torch.nn.Linear(2, 3)}, r"cannot read rows of shape \(6,\)"),
        ({"fit": {"patience": 1}}, "no setting fit.patience"),
        ({"fit": "newton"}, "choose one of exact, sgd"),
        ({"test_fraction": 0.9}, "test_fraction is 0.9"),
        ({"calibrate": "yes"}, "give true or false"),
        ({"curves": "yes"}, "give auto or true or false"),
        ({"resume": True}, "resume needs out"),
        ({"coverage_per_class": True}, "such as coverage=0.9"),
        ({"backbone": {"network": {"hidden": [8]}}}, "'hidden' are given, but not what they are for"),
        ({"target": None}, "name the label column"),
        ({"target": np.zeros(7)}, "7 values for 90 rows"),
        ({"test": np.zeros((3, 6))}, "all tables, all arrays"),
    ],
)
def test_refusals(keywords, words):
    with pytest.raises(mh.InputError, match=words):
        mh.train(plants(), **{"target": "kind"} | keywords)


def test_a_model_is_calibrated_and_conformalised_on_raw_rows():
    frame = plants(600)
    model, twin = (mh.train(frame[:90], "kind", calibrate=False).model for _ in range(2))
    held_out = frame[90:]
    features, indices = twin.inputs.encode(held_out).take(), [twin.classes.index(name) for name in held_out.kind]
    assert mh.calibrate(model, held_out, held_out.kind) == mh.calibrate(twin.head, features, indices) != 1
    mh.conformalize(model, held_out, "kind", coverage=0.9)
    mh.conformalize(twin.head, features, indices, coverage=0.9)
    assert model.predict_set(frame) == twin.predict_set(frame)
    with pytest.raises(mh.InputError, match="'moss' are not among the model's classes"):
        mh.calibrate(model, held_out, held_out.kind.replace("rosé", "moss"))


def test_a_model_that_has_learnt_nothing_says_so_first(capsys):
    frame = easy().assign(x=np.random.default_rng(1).normal(size=400), note=[f"ticket {row}" for row in range(400)])
    with pytest.warns(mh.DataWarning, match="no better than the frequencies of the classes.*'note'"):
        mh.train(frame, "y")
    frame.to_csv("t.csv")
    run("train", "data=file", "data.path=t.csv", "data.target=y", "out=run")
    assert "no better than" in capsys.readouterr().out.splitlines()[1]
    assert "no better than" in Path("run/report.html").read_text()
    assert mh.train(easy(), "y").metrics["verdict"] is None


def test_options_of_a_named_method_and_backbone():
    dotted = {"method.decision": "coupling", "backbone.network.hidden": [8]}
    backbone, trainer = {"network": "mlp", "lr": 0.01}, {"max_epochs": 1}
    model = mh.train(plants(), "kind", method="ovo", backbone=backbone, trainer=trainer, **dotted).model
    assert (model.head.decision, model.head.in_features) == ("coupling", 8)


def test_predictions_from_several_threads_leave_a_training_model_as_it_was():
    model, features = mh.Model(mh.SoftmaxHead(5, 2), "ab", backbone=torch.nn.BatchNorm1d(5)), torch.randn(3000, 5)
    expected = model.predict_proba(features)
    with ThreadPoolExecutor(3) as threads:
        for probs in threads.map(model.predict_proba, [features] * 100):
            near(probs, expected, 1e-6)
    assert (model.backbone.training, model.backbone.num_batches_tracked) == (True, 0)


def test_runs_in_threads_keep_their_own_warnings_and_leave_those_of_others():
    tables = [easy().assign(**{f"count{number}": np.arange(400)}) for number in range(4)]
    with pytest.warns(mh.DataWarning), ThreadPoolExecutor(4) as threads:
        runs = list(threads.map(lambda table: mh.train(table, "y"), tables))
    assert [[message[:8] for message in run.metrics["warnings"]] for run in runs] == [[f"'count{n}'"] for n in range(4)]

    def outdated():
        warnings.warn("this backbone is outdated", FutureWarning, stacklevel=1)
        return torch.nn.Linear(1, 2)

    with pytest.warns(FutureWarning, match="outdated"):
        made = mh.train(easy(), "y", backbone=outdated, trainer={"max_epochs": 1})
    assert made.metrics["warnings"] == []


def test_the_help_lists_every_keyword_and_an_error_names_pythons():
    for keyword in ("drop", "group", "decimal", "min_recall", "progress", "fit.patience", "trainer.max_epochs"):
        assert f" {keyword}: " in mh.train.__doc__
    with pytest.raises(mh.InputError, match=r"^test_fraction is 0\.9"):
        mh.train(plants(), "kind", test_fraction=0.9)
    assert "data.test_fraction is 0.9" in refusal("train", "data=file", "data.path=t.csv", "data.test_fraction=0.9")


def test_the_version_and_the_keys_of_a_file_come_first(capsys):
    run("--version")
    run("train", "--help")
    first, _, third, *_ = capsys.readouterr().out.splitlines()
    assert (first, third[:10]) == (f"manyheads {version('manyheads')}", "data.path:")


def test_progress_says_what_is_being_done_and_can_be_turned_off(capsys, monkeypatch):
    monkeypatch.setattr(Lines.__init__, "__defaults__", (0, ""))
    mh.train(plants(), "kind", progress=False)
    assert capsys.readouterr().err == ""
    mh.train(plants(), "kind")
    told = capsys.readouterr().err
    assert ("Reading the data" in told, "% of the way" in told, "objective" in told) == (True, True, False)


def test_a_plateau_scheduler_in_a_run():
    scheduler = {"_target_": "torch.optim.lr_scheduler.ReduceLROnPlateau"}
    fit = {"kind": "sgd", "val_fraction": 0.2, "scheduler": scheduler}
    assert mh.train(*blobs(distance=3), fit=fit, trainer={"max_epochs": 3}).metrics["test"]["accuracy"] > 0.8


def test_na_among_codes_is_a_class():
    pd.DataFrame({"x": np.arange(90) % 3 + 0.5, "y": ["007", "1.10", "NA"] * 30}).to_csv("codes.csv", index=False)
    with pytest.warns(mh.DataWarning, match="'NA' is taken as a class"):
        assert mh.train("codes.csv", "y").model.classes == ["007", "1.10", "NA"]
