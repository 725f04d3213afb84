import json
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import COMMAND, ROOT, blobs, near, plants, refusal, run, shell, train, write_digits
from lightning.pytorch.loggers.logger import DummyLogger
from sklearn.linear_model import LogisticRegression

import manyheads as mh
from manyheads.commands.config import compose, resolved
from manyheads.data.toy import toy2d
from manyheads.pipeline.settings import TrainSettings, bound

pytestmark = pytest.mark.usefixtures("in_tmp")


@pytest.mark.parametrize(
    "file", sorted((ROOT / "conf").glob("*/*.yaml")), ids=lambda file: f"{file.parent.name}={file.stem}"
)
def test_every_config_composes(file):
    config = resolved(compose(["+" * (file.parent.name == "experiment") + f"{file.parent.name}={file.stem}"]))
    settings = TrainSettings.of(config)
    nodes = (config["data"], settings.method, settings.backbone.network, config["fit"].get("optimizer"))
    assert all(callable(bound(node)) for node in nodes if node and "_target_" in node)
    assert TrainSettings.of(settings.nested()) == settings


@pytest.mark.parametrize("method", ["softmax", "ovr", "ovo"])
def test_a_run_its_outputs_and_its_model(method, capsys):
    metrics = train(f"method={method}")
    model, test = mh.load("run/model"), toy2d(0).test
    matrix = np.zeros((4, 4), int)
    np.add.at(matrix, (test.target, [model.classes.index(name) for name in model.predict(test.features)]), 1)
    assert metrics["test"]["confusion_matrix"] == matrix.tolist()
    assert metrics["test"]["accuracy"] > 0.92
    near(
        -np.log(model.predict_proba(test.features)[range(4000), test.target]).mean(),
        metrics["test"]["log_loss"],
        1e-5,
    )
    assert (metrics["classes"], metrics["rows"], metrics["val"]["rows"]) == (
        list("ABCD"),
        {"train": 200, "test": 4000},
        200,
    )
    assert {"confusion_matrix.png", "decision_regions.png", "report.html"} < {
        path.name for path in Path("run").iterdir()
    }
    assert ("plane" in metrics) == (method == "ovr")
    output = capsys.readouterr()
    assert f"{metrics['test']['accuracy']:.2%}" in output.out
    assert not any(word in output.out + output.err for word in ("Lightning", "GPU", "Warning"))


def test_a_finished_run_is_never_touched():
    train("l2=0.01")
    before = {path: path.read_bytes() for path in Path("run").rglob("*") if path.is_file()}
    assert "never overwritten" in refusal("train", "method=ovo", "out=run")
    assert "never overwritten" in refusal("train", "-m", "seed=0,1", "out=run")
    assert before == {path: path.read_bytes() for path in Path("run").rglob("*") if path.is_file()}


@pytest.mark.parametrize("settings", [[], ["backbone=mlp", "trainer.max_epochs=2"]])
def test_the_same_seed_gives_the_same_model(settings):
    for out, seed in (("a", 1), ("b", 1), ("c", 2)):
        train(*settings, f"seed={seed}", out=out)
    a, b, c = (Path(out, "model", "weights.safetensors").read_bytes() for out in "abc")
    assert a == b != c


def test_the_classic_recipe_and_where_one_vs_rest_fails():
    metrics = train("+experiment=four_classes", "method=ovr")
    head, data = mh.load("run").head, toy2d(0)
    exact = mh.fit(mh.OneVsRestHead(2, 4), data.train.features, data.train.target, l2=0.001)
    reached = head.loss(data.train.features, data.train.target) + 0.001 / 2 * head.weight.square().sum()
    assert reached.item() == pytest.approx(exact.objective, rel=2e-3)
    assert metrics["test"]["accuracy"] == pytest.approx(0.925, abs=0.015)
    assert metrics["test"]["per_class"]["recall"][3] == pytest.approx(0.77, abs=0.09)
    near(head.sigmoids(torch.tensor([0, 0.6])).sum(), 0.27, 0.03)
    near(head.sigmoids(torch.tensor([-3.0, 3])).sum(), 2.08, 0.21)
    assert (head.sigmoids(data.test.features)[:, 3] > 0.5).float().mean() < 0.005
    assert min(metrics["plane"].values()) > 0.05


@pytest.mark.parametrize(
    ("method", "accuracy", "recall"), [("softmax", 0.933, 0.87), ("ovr", 0.925, 0.77), ("ovo", 0.933, 0.87)]
)
def test_the_four_classes_over_seeds(method, accuracy, recall):
    figures = []
    for data in map(toy2d, range(12)):
        mh.fit(head := mh.METHODS[method](2, 4), data.train.features, data.train.target, l2=0.001)
        right = (head.predict(data.test.features) == data.test.target).float()
        centre = head.predict_proba(torch.tensor([0, 0.6]))[3]
        figures.append(
            [right.mean(), right[3000:].mean(), head.loss(data.test.features, data.test.target).item(), centre]
        )
    means = torch.tensor(figures).mean(0)
    near(means[0], accuracy, 0.005)
    near(means[1], recall, 0.03)
    if method == "softmax":
        near(means[2:], [0.180, 0.97], 0.01)


@pytest.mark.parametrize(
    "settings",
    [
        "method=multilabel",
        "method=ovo",
        "backbone=cnn trainer.max_epochs=6",
        "backbone=mlp method=ovr trainer.max_epochs=6 trainer.precision=bf16-mixed",
    ],
)
def test_digits(settings):
    images, digits = write_digits(Path("idx"))
    metrics, model = train("data=mnist", "data.root=idx", *settings.split()), mh.load("run")
    assert metrics["test"]["accuracy"] > 0.95
    assert list(model.predict(images[digits == 8][:1])) == [
        ["even", "five or more", "has a loop"] if model.head.multilabel else "8"
    ]
    near(model.predict_proba(images), model.predict_proba(images.flatten(1) / 255), 0)


@pytest.mark.parametrize("fit", ["exact", "sgd"])
def test_test_and_conformal_rows_steer_nothing(fit):
    features, target = blobs(300)
    np.savez("a.npz", features=features, target=target)
    for out, scale in (("one", 1), ("other", -50)):
        np.savez("b.npz", features=features * scale, target=target)
        metrics = train(
            "data=file",
            "data.path=a.npz",
            "data.test_path=b.npz",
            "coverage=0.9",
            f"fit={fit}",
            "trainer.max_epochs=2",
            out=out,
        )
    assert Path("one/model/weights.safetensors").read_bytes() == Path("other/model/weights.safetensors").read_bytes()
    assert metrics["rows"]["conformal"] == 45 == 300 - metrics["rows"]["train"] - metrics["rows"].get("val", 0)


def test_a_validation_file_is_never_fitted_on_and_balanced_weights_are_scikit_learns():
    features, target = blobs(200)
    target = target.clamp(max=2)
    np.savez("a.npz", features=features, target=target)
    np.savez("v.npz", features=features[:50] + 1, target=target[:50])
    metrics = train(
        "data=file",
        "data.path=a.npz",
        "data.val_path=v.npz",
        "data.test_fraction=0",
        "l2=0.005",
        "class_weight=balanced",
    )
    near(
        mh.load("run").head.weight,
        LogisticRegression(class_weight="balanced", tol=1e-8).fit(features, target).coef_,
        5e-3,
    )
    assert (metrics["val"]["rows"], "test" in metrics) == (50, False)


def test_a_class_of_one_row_and_names_that_hydra_would_refuse():
    frame = plants().rename(columns={"kind": "druh [类别], #1 ${oc.env:HOME}"})
    frame.iloc[0, 0] = "unicorn"
    Path(name := "večer's data (1), a=b\\").mkdir()
    frame.to_csv(f"{name}/1.0", index=False)
    metrics = train(
        "data=file",
        f"data.path={name}/1.0",
        f"data.target={frame.columns[0]}",
        "data.drop=[Height (cm), sown]",
        out=f"{name}/true",
    )
    assert (metrics["classes"][2], list(metrics["columns"])) == ("unicorn", ["seeds", "soil"])
    assert metrics["test"]["per_class"]["support"][2] == 0


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ("method=multilabel", "toy2d has one class a row"),
        ("data=toy2d_tags", "Use method=multilabel"),
        ("data=tokens method=multilabel", "one class a row"),
        ("data=tokens backbone=none", "need backbone=embedding"),
        ("backbone=embedding", "data=tokens"),
        ("backbone=cnn", "reads images"),
        ("backbone=mlp fit=exact", "use fit=sgd"),
        ("method=svm", "no method 'svm'; choose one of asymmetric, cosine, focal"),
        ("method=ovo,ovr", "add -m"),
        ("epochs=3", "epochs"),
        ("l2=-1", "l2 is -1"),
        ("seed=x", "seed is 'x'"),
        ("device=tpu", "device is 'tpu'"),
        ("data.spread=-1", "data.spread is -1"),
        ("coverage=0.999", "at least 999 held-out rows"),
        ("data=mnist data.root=nowhere", "nowhere lacks train-images"),
        ("data=file", "needs data.path"),
        ("data=file data.path=none.csv", "no file none.csv"),
        ("fit=sgd trainer.precision=7", "Precision"),
        ("fit=sgd resume=true", "to resume from"),
        ("l2=1e-9 fit.max_iterations=1", "did not converge"),
        ("fit=sgd fit.optimizer._target_=torch.optim.SGD fit.optimizer.lr=1e30 l2=1 trainer.max_epochs=2", "diverged"),
        ("data.path=a.csv", "need data=file"),
        ("data=a.csv", "data=file data.path=FILE"),
        ("softmax", "key=value"),
    ],
)
def test_refusals_give_the_reason(settings, words):
    assert words in refusal("train", *settings.split())


def test_limits_are_enforced_before_anything_is_allocated():
    np.savez("a.npz", features=np.zeros((3000, 300), "f2"), target=np.arange(3000))
    assert "4,498,500 pairs" in refusal("train", "data=file", "data.path=a.npz", "method=ovo")
    np.savez("a.npz", features=np.zeros((3000, 300), "f2"), target=np.arange(3000) % 1500)
    assert "past the limit of 134,217,728 weights" in refusal("train", "data=file", "data.path=a.npz", "method=ovo")


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_run_resumes_to_the_same_model(stop):
    settings = ["backbone=mlp", "backbone.network.hidden=[8]", "trainer.max_epochs=25", "device=cpu"]
    with subprocess.Popen(
        [*COMMAND, "train", *settings, "out=cut"],
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        while not Path("cut/checkpoints/best.ckpt").exists() and process.poll() is None:
            time.sleep(0.01)
        process.send_signal(stop)
        message = process.communicate()[1]
    assert process.returncode != 0
    assert "resume=true" in message
    assert "Traceback" not in message
    assert torch.load("cut/checkpoints/last.ckpt", weights_only=True)["epoch"] < 24
    assert "resume=true" in refusal("train", *settings, "out=cut")
    assert "seed was 0 and is 7" in refusal("train", *settings, "out=cut", "resume=true", "seed=7")
    resumed, unbroken = train(*settings, "resume=true", out="cut"), train(*settings)
    assert resumed["fit"]["history"] == unbroken["fit"]["history"]
    assert resumed["test"] == unbroken["test"]
    assert resumed["warnings"] == []
    logs = (pd.read_csv(f"{out}/logs/metrics.csv").dropna(subset="val_loss") for out in ("cut", "run"))
    pd.testing.assert_frame_equal(*(log[["epoch", "step", "val_loss"]].reset_index(drop=True) for log in logs))


def test_a_run_resumes_from_before_its_first_epoch(monkeypatch):
    settings = ["fit=sgd", "trainer.max_epochs=2"]
    with monkeypatch.context() as patch, pytest.raises(SystemExit):  # noqa: PT012
        patch.setattr(mh.SoftmaxHead, "loss", lambda *_, **__: sys.exit())
        run("train", *settings, "out=cut")
    assert train(*settings, "resume=true", out="cut")["test"] == train(*settings)["test"]


def test_early_stopping_keeps_the_best_epoch():
    fit = train("fit=sgd", "fit.patience=2", "fit.optimizer.lr=3", "fit.scheduler=null", "calibrate=false")["fit"]
    losses = [epoch["val_log_loss"] for epoch in fit["history"]]
    assert fit["kept_epoch"] == 1 + np.argmin(losses) == fit["epochs"] - 2
    near(json.loads(Path("run/metrics.json").read_text())["val"]["log_loss"], min(losses), 1e-5)


def test_help_imports_nothing_heavy():
    code = "import sys; from manyheads.commands.cli import main; main(); print(*sys.modules)"
    for words, expected in ((["--help"], "manyheads predict"), (["train", "data=file", "--help"], "test_fraction")):
        output = shell(sys.executable, "-c", code, *words)
        assert expected in output
        assert "torch" not in output.split()


def test_an_exact_run_does_not_import_lightning():
    code = "import sys; from manyheads.commands.cli import main; main(); print(*sys.modules)"
    modules = shell(sys.executable, "-c", code, "train", "out=run").split()
    assert ("torchmetrics" in modules, "lightning" in modules) == (True, False)


class Tracker(DummyLogger):
    """Like MLflow's, it takes neither a name nor a version."""

    def __init__(self, save_dir, experiment_name):
        super().__init__()
        self.file = Path(save_dir, experiment_name)

    def log_hyperparams(self, params):
        self.file.write_text(json.dumps(params))


@pytest.mark.parametrize("fit", ["exact", "sgd"])
def test_a_logger_gets_the_settings_and_the_final_figures(fit, monkeypatch):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    words = [f"fit={fit}", "l2=0.01", "trainer.max_epochs=2"]
    metrics = train(*words, "trainer.logger._target_=lightning.pytorch.loggers.TensorBoardLogger")
    (event,) = EventAccumulator("run/logs").Reload().Scalars("final_test_accuracy")
    assert event.value == pytest.approx(metrics["test"]["accuracy"])
    assert "l2: 0.01" in Path("run/logs/hparams.yaml").read_text()
    monkeypatch.setattr("helpers.Tracker", Tracker, raising=False)
    train(*words, "trainer.logger._target_=helpers.Tracker", "+trainer.logger.experiment_name=mine", out="other")
    assert json.loads(Path("other/mine").read_text())["l2"] == 0.01


def test_a_logger_that_fails_costs_no_fit(in_tmp, monkeypatch):
    with pytest.raises(mh.InputError, match="cannot be started"):
        mh.train(*blobs(), trainer={"logger": Tracker("no such folder", "mine")})
    monkeypatch.setattr(Tracker, "log_metrics", lambda *_, **__: 1 / 0)
    with pytest.warns(mh.DataWarning, match="did not take the final metrics"):
        mh.train(*blobs(), class_weight={1: 2}, trainer={"logger": Tracker(in_tmp, "mine")}, out="run")
    assert json.loads(Path("mine").read_text())["class_weight"] == '{"1": 2.0}'
    assert Path("run/metrics.json").is_file()


def test_adult(real_data):
    files = [f"data.{key}={real_data}/adult/{name}.csv.gz" for key, name in (("path", "train"), ("test_path", "test"))]
    assert train("data=file", *files, "data.target=target")["test"]["accuracy"] >= 0.852


@pytest.mark.parametrize("file", ["penguins.csv", "penguins-raw.csv"])
def test_penguins(real_data, file):
    metrics = train("data=file", f"data.path={real_data}/penguins/{file}", "data.target=species")
    assert metrics["test"]["accuracy"] >= 0.97
