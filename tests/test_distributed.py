import json
from pathlib import Path

import pytest
from helpers import COMMAND, ROOT, near, needs_whole_install, shell, torchrun, train

import manyheads as mh

SGD = ["fit=sgd", "trainer.max_epochs=3", "fit.batch_size=7", "data.test_per_class=101", "device=cpu"]


@pytest.mark.parametrize("script", ["ranks_script.py", "shards_script.py"])
def test_two_processes_agree_with_one(in_tmp, script):
    output = torchrun(ROOT / "tests" / script)
    assert "rank 0 agrees" in output
    assert "rank 1 agrees" in output


@pytest.mark.parametrize("settings", [["l2=0.01", "fit.tol=1e-12", "device=cpu"], SGD], ids=["exact", "sgd"])
def test_the_command_under_torchrun(in_tmp, settings):
    needs_whole_install()
    torchrun("-m", "manyheads", "train", *settings, "out=shared")
    assert [path.name for path in in_tmp.iterdir()] == ["shared"]
    alone, shared = train(*settings), json.loads((in_tmp / "shared" / "metrics.json").read_text())
    near(mh.load("shared").head.weight, mh.load("run").head.weight, 1e-4)
    assert (shared["val"]["rows"], shared["test"]["rows"]) == (alone["val"]["rows"], alone["test"]["rows"])


def test_two_devices_in_a_sweep_train_as_one_does(in_tmp):
    needs_whole_install()
    shell(*COMMAND, "train", "-m", *SGD, "trainer.devices=2,1", "out=sweep")
    two, one = (json.loads((in_tmp / "sweep" / job / "metrics.json").read_text()) for job in "01")
    assert [path.name for path in in_tmp.iterdir()] == ["sweep"]
    near(mh.load("sweep/0").head.weight, mh.load("sweep/1").head.weight, 1e-4)
    near(two["fit"]["history"][-1]["val_log_loss"], one["fit"]["history"][-1]["val_log_loss"], 1e-4)
    assert sum(map(sum, two["test"]["confusion_matrix"])) == 404


def test_two_devices_in_a_single_run(in_tmp):
    needs_whole_install()
    shell(*COMMAND, "train", *SGD, "trainer.devices=2", "method=ovo")
    (folder,) = (in_tmp / "runs").iterdir()
    assert json.loads((folder / "metrics.json").read_text())["test"]["rows"] == 404


@pytest.mark.skipif(not Path("/proc/self/task").is_dir(), reason="only Linux lists a process's threads by name")
def test_no_thread_of_the_group_outlives_the_command(in_tmp):
    """One that does can abort the process as it ends."""
    needs_whole_install()
    (in_tmp / "script.py").write_text(
        "from pathlib import Path\n"
        "from manyheads.commands.cli import main\n"
        "main()\n"
        "print('threads:', *(path.read_text().strip() for path in Path('/proc/self/task').glob('*/comm')))\n"
    )
    output = torchrun("script.py", "train", *SGD, "out=shared")
    assert output.count("threads:") == 2
    assert "gloo" not in output
