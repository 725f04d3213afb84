"""Nothing is lost, and a run can be resumed and repeated."""

import errno
import json
import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pandas as pd
import pytest
import torch
from helpers import churn, plants, refusal, run, train

import manyheads as mh
from manyheads.export import export_onnx
from manyheads.report.page import RunPage

pytestmark = pytest.mark.usefixtures("in_tmp")
FILE = ["data=file", "data.path=t.csv", "data.target=kind"]


@pytest.fixture(autouse=True)
def _table(in_tmp):
    plants().to_csv("t.csv", index=False)


@contextmanager
def interrupted(monkeypatch, after_pages=0):
    """Ctrl-C comes once a model is saved, and before its metrics are."""
    write, written = RunPage.write, []

    def write_or_stop(page, folder):
        if len(written) == after_pages:
            raise KeyboardInterrupt
        written.append(write(page, folder))

    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="130"):  # noqa: PT012
        patch.setattr(RunPage, "write", write_or_stop)
        yield


def weights(folder):
    return Path(folder, "model", "weights.safetensors").read_bytes()


@pytest.mark.parametrize("settings", [[], ["fit=sgd", "fit.patience=1", "fit.optimizer.lr=1"]], ids=["exact", "sgd"])
def test_a_run_stopped_before_its_metrics_is_finished(settings, monkeypatch, capsys):
    words = [*FILE, *settings, "seed=7"]
    with interrupted(monkeypatch):
        run("train", *words, "out=cut")
    assert "out=cut resume=true" in capsys.readouterr().err
    assert "Add resume=true" in refusal("train", *words, "out=cut")
    assert "seed was 7 and is 0" in refusal("train", *words[:-1], "out=cut", "resume=true")
    plants(91).to_csv("t.csv", index=False)
    assert "data has changed" in refusal("train", *words, "out=cut", "resume=true")
    plants().to_csv("t.csv", index=False)
    resumed, unbroken = train(*words, "resume=true", out="cut"), train(*words)
    assert (resumed["test"], resumed["fit"].get("history")) == (unbroken["test"], unbroken["fit"].get("history"))
    assert "seed: 7" in Path("cut/.hydra/config.yaml").read_text()


def test_a_sweep_stopped_in_its_second_job_is_finished(monkeypatch):
    words = ["train", "-m", *FILE, "seed=0,1,2", "l2=0.01", "out=s"]
    with interrupted(monkeypatch, after_pages=1):
        run(*words)
    first = Path("s/0/metrics.json").stat().st_mtime_ns
    assert "Add resume=true" in refusal(*words)
    assert "holds the sweep of" in refusal(*words, "resume=true", "method=ovo")
    plants(91).to_csv("t.csv", index=False)
    assert "data has changed" in refusal(*words, "resume=true")
    plants().to_csv("t.csv", index=False)
    run(*words, "resume=true")
    assert Path("s/0/metrics.json").stat().st_mtime_ns == first
    assert Path("s/summary.csv").read_text().splitlines()[1].startswith("3,0,")


def test_rows_in_memory_are_known_again_too(monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):  # noqa: PT012
        patch.setattr(RunPage, "write", lambda *_: 1 / 0)
        mh.train(plants(), "kind", out="cut")
    with pytest.raises(mh.InputError, match="data has changed"):
        mh.train(plants().assign(seeds=lambda frame: frame.seeds[::-1].to_numpy()), "kind", out="cut", resume=True)
    assert mh.train(plants(), "kind", out="cut", resume=True).metrics == json.loads(
        Path("cut/metrics.json").read_text()
    )
    assert "in memory" in refusal("repeat", "run=cut", "out=again")


@pytest.mark.parametrize("words", [[*FILE, "seed=3", "method=ovo"], ["backbone=mlp", "trainer.max_epochs=2"], None])
def test_a_run_is_repeated_from_its_folder(words, monkeypatch):
    if words:
        train(*words)
    else:
        mh.train("t.csv", "kind", drop=["soil"], fit={"kind": "sgd"}, trainer={"max_epochs": 2}, out="run")
    assert json.loads(Path("run/run.json").read_text()).keys() >= {"version", "directory", "settings", "checksums"}
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    run("repeat", "run=../run", "out=again")
    assert weights("again") == weights("../run")


def test_a_repeat_refuses_other_data_and_foreign_code():
    train(*FILE, "l2=0.01")
    plants(91).to_csv("t.csv", index=False)
    assert "checksum differs for 'train'" in refusal("repeat", "run=run", "out=again")
    record = json.loads(Path("run/run.json").read_text())
    for target in ("shutil.rmtree", "manyheads.data.mnist.gzip.open"):
        record["settings"]["data"] = {"_target_": target}
        Path("run/run.json").write_text(json.dumps(record))
        assert "not built in" in refusal("repeat", "run=run", "out=again")
    assert not Path("again").exists()


def test_a_second_run_into_one_folder_is_refused_at_its_start():
    code = "from manyheads.pipeline.folder import *\nwith locked(Path('busy')): print(flush=True); input()"
    with subprocess.Popen([sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as first:
        first.stdout.readline()
        assert "another run is writing to busy" in refusal("train", "out=busy")
        assert [path.name for path in Path("busy").iterdir()] == [".lock"]
        first.kill()
    assert train("l2=0.01", out="busy")["test"]


@pytest.mark.parametrize("words", [["data=file", "data.path=typo.csv"], [*FILE[:2], "data.target=typo"], ["l2=-1"]])
def test_a_mistake_leaves_no_litter(words):
    refusal("train", *words)
    refusal("train", *words, "out=deep/in/here")
    assert [path.name for path in Path().iterdir()] == ["t.csv"]


def test_somebody_elses_files_are_left_alone():
    Path("run.json").write_text('{"mine": 1}')
    assert "run.json exists" in refusal("train", "out=.")
    assert Path("run.json").read_text() == '{"mine": 1}'


def test_a_full_disk_names_the_file(monkeypatch):
    def no_space(*_, **__):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(Path, "write_bytes", no_space)
    assert refusal("train", "l2=0.01", "out=run").endswith("run/model'")


@pytest.mark.parametrize("own", ["checkpoints/best.ckpt", "logs/notes.txt", "train.log", ".hydra/config.yaml"])
def test_a_folder_with_files_that_the_run_would_write_over_is_refused(own):
    Path("run", own).parent.mkdir(parents=True)
    Path("run", own).write_text("mine")
    assert "never overwritten" in refusal("train", "fit=sgd", "out=run")
    assert [path.read_text() for path in Path("run").rglob("*") if path.is_file()] == ["mine"]


def test_predictions_with_a_column_added_and_an_exported_file_are_not_replaced_unasked():
    train(*FILE, "l2=0.01")
    predict, export = (
        ["predict", "model=run", "input=t.csv", "output=p.csv"],
        ["export", "model=run", "output=m.onnx", "encoded=true"],
    )
    run(*predict)
    Path("m.onnx").write_text("mine")
    predictions = pd.read_csv("p.csv")
    for edited in (predictions.assign(p_checked=1), predictions.assign(who="me")[["who", *predictions]]):
        edited.to_csv("p.csv", index=False)
        assert "overwrite=true" in refusal(*predict)
    assert "overwrite=true" in refusal(*export)
    run(*export, "overwrite=true")
    assert Path("m.onnx").stat().st_size > 4


def test_a_threshold_that_is_set_before_saving_is_the_one_that_is_described():
    made, expected = (mh.train(churn(), "left", **given) for given in ({}, {"threshold": 0.1}))
    made.model.threshold = 0.1
    made.save("run")
    saved = json.loads(Path("run/metrics.json").read_text())
    assert (saved["threshold"], mh.load("run").threshold, saved["test"]) == (0.1, 0.1, expected.metrics["test"])
    assert pd.read_csv("run/predictions.csv").prediction.tolist() == expected.predictions.prediction.tolist()
    assert "above a probability of 0.1" in Path("run/report.html").read_text()


def test_a_home_folder_is_one_and_half_precision_is_exported(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    model = mh.Model(mh.SoftmaxHead(4, 3, dtype=torch.bfloat16), "abc")
    model.head.temperature = 2.0
    model.save("~/m")
    export_onnx(model, "~/m.onnx")
    assert sorted(path.name for path in (tmp_path / "home").iterdir()) == ["m", "m.onnx"]
