import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import COMMAND, plants, refusal, run, shell
from hydra._internal.core_plugins.basic_launcher import BasicLauncher
from omegaconf import OmegaConf

import manyheads as mh
from manyheads.commands.arguments import Arguments
from manyheads.commands.config import compose, initialised, overrides_of, resolved
from manyheads.report.sweep import SweepJob, report_sweep

pytestmark = pytest.mark.usefixtures("in_tmp")


def test_a_failed_job_is_listed_and_stops_no_other(capsys):
    assert "2 of 6 runs failed" in refusal(
        "train", "method=multilabel,ovr,softmax", "-m", "seed=0,1", "l2=0.001", "out=s"
    )
    summary = pd.read_csv("s/summary.csv")
    assert summary[["method", "runs", "failed"]].to_numpy().tolist() == [
        ["softmax", 2, 0],
        ["ovr", 2, 0],
        ["multilabel", 0, 2],
    ]
    accuracies = [json.loads(Path(f"s/{job}/metrics.json").read_text())["test"]["accuracy"] for job in (4, 5)]
    assert [summary.test_accuracy[0], summary.test_accuracy_std[0]] == pytest.approx(
        [np.mean(accuracies), np.std(accuracies, ddof=1)]
    )
    assert "Run 1 (method=multilabel seed=1) failed: MultiLabelHead needs" in capsys.readouterr().out
    page = Path("s/report.html").read_text()
    assert (page.count("data:image/png"), page.count("no model says yes in")) == (2, 1)


def test_the_ranking_ignores_test_figures(in_tmp):
    def job(name, val, test):
        return SweepJob(
            in_tmp / name,
            {"name": name},
            {"val": {"log_loss": val}, "test": {"log_loss": test}, "fit": {"seconds": 1}},
            None,
        )

    report_sweep([job("good at test", 2, 0), job("=good at val", 1, 9)], in_tmp)
    assert pd.read_csv("summary.csv").name.tolist() == ["'=good at val", "good at test"]


@pytest.mark.parametrize(
    "launcher", [["hydra/launcher=joblib", "hydra.launcher.n_jobs=2"], ["hydra/launcher=submitit_local"]]
)
def test_launchers_and_a_users_own_configs(launcher):
    for name, content in {
        "method/warm.yaml": "_target_: my_parts.WarmHead",
        "data/line.yaml": "_target_: my_parts.line\nrows: 60",
        "my_parts.py": (
            "import torch\nimport manyheads as mh\nfrom manyheads.data.dataset import Dataset, Split\n"
            "class WarmHead(mh.SoftmaxHead):\n    def evidence(self, tempered):\n        return tempered / 2\n"
            "def line(rows, seed):\n    x = torch.linspace(-1, 1, rows)\n"
            "    return Dataset(['low', 'high'], Split(x[:, None], x > 0))\n"
        ),
    }.items():
        Path("mine", name).parent.mkdir(parents=True, exist_ok=True)
        Path("mine", name).write_text(content)
    output = shell(*COMMAND, "train", "-m", "method=warm,ovo", "data=line", "--config-dir", "mine", "out=s", *launcher)
    summary = pd.read_csv("s/summary.csv")
    assert sorted(summary.method) == ["ovo", "warm"]
    assert (summary.test_accuracy > 0.9).all()
    assert "Ranked by validation" in output
    with pytest.raises(mh.InputError, match=r"my_parts\.WarmHead"):
        mh.load("s/0/model")


def test_a_config_that_would_be_ignored_is_refused():
    Path("mine/method").mkdir(parents=True)
    Path("mine/method/ovo.yaml").write_text("_target_: x")
    assert "name of a built-in config" in refusal("train", "--config-dir=mine")


def test_commas_in_text_still_sweep():
    plants().to_csv("a (1).csv", index=False)
    run(
        "train",
        "-m",
        "data=file",
        "data.path=a (1).csv",
        "data.target=kind",
        "data.drop=[sown, soil],Height (cm)",
        "l2=0.01",
        "out=s",
    )
    assert pd.read_csv("s/summary.csv")["data.drop"].tolist() == ["['sown', 'soil']", "Height (cm)"]


@pytest.mark.parametrize(
    "text",
    [
        "1.0",
        "null",
        "a,b",
        "~/x",
        "it's #1 & 类别",
        "a=b",
        r"C:\x\\",
        "${oc.env:HOME}",
        r"\${x}",
        '"a" or "b"',
        "[a]",
        " a ",
    ],
)
def test_text_reaches_the_command_as_typed(text):
    arguments = Arguments.parse([f"positive={text}"])
    assert resolved(compose(overrides_of(arguments, None)))["positive"] == arguments.values()["positive"] == text


def test_optuna_minimises_the_validation_log_loss_and_passes_over_failures():
    plants().to_csv("a (1).csv", index=False)
    words = ["data=file", "data.path=a (1).csv", "data.target=kind", "data.drop=choice(sown, Height (cm))"]
    space = ["l2=tag(log,interval(1e-4,1))", "method=choice(softmax,multilabel,ovo)", "class_weight={rosé: 2}"]
    sweeper = ["hydra/sweeper=optuna", "hydra.sweeper.n_trials=6", "hydra.sweeper.sampler.seed=0"]
    sweeper += ["hydra.sweeper.storage=sqlite:///study.db"]
    assert "runs failed" in refusal("train", "-m", *words, *space, "coverage=0.5", *sweeper, "out=s")
    summary, found = pd.read_csv("s/summary.csv"), OmegaConf.load("s/optimization_results.yaml")
    assert len(summary) == 6
    assert set(summary.query("failed > 0").method) == {"multilabel"}
    assert (found.best_value, found.best_params.l2) == pytest.approx((summary.val_log_loss[0], summary.l2[0]), rel=1e-5)
    assert "add -m" in refusal("train", *sweeper)
    assert "add hydra/sweeper=optuna" in refusal("train", "-m", space[0])


@pytest.mark.parametrize("jobs", [0, 1])
def test_a_launcher_that_fails_fails_the_sweep(jobs, monkeypatch):
    launch = BasicLauncher.launch

    def failing(self, overrides, initial_job_idx):
        launch(self, overrides[:jobs], initial_job_idx)
        raise RuntimeError("the queue is down")

    with initialised():  # Hydra imports its plugins anew
        monkeypatch.setattr("hydra._internal.core_plugins.basic_launcher.BasicLauncher.launch", failing)
    assert "the launcher failed: the queue is down" in refusal("train", "-m", "l2=0.1,0.01", "out=s")
    assert Path("s/summary.csv").is_file() == bool(jobs)
