"""The config groups, from a Hydra tree that knows nothing else of manyheads."""

import sys

import pytest
from helpers import ROOT, run, shell
from hydra import compose, initialize_config_dir
from hydra.utils import instantiate
from omegaconf import OmegaConf

CONF = ROOT / "src" / "manyheads" / "conf"
CHOICES = sorted((file.parent.name, file.stem) for file in CONF.glob("*/*.yaml"))


@pytest.mark.parametrize(("group", "choice"), CHOICES)
def test_each_group_composes(group, choice, tmp_path):
    (tmp_path / "own.yaml").write_text("mine: 1\nhydra: {searchpath: ['pkg://manyheads.conf']}", encoding="utf-8")
    with initialize_config_dir(str(tmp_path), version_base="1.3"):
        config = compose("own", [f"+{group}={choice}"])
    assert len(OmegaConf.to_container(config, resolve=True)) > 1
    if group == "method":
        assert instantiate(config.method, 8, 3).num_classes == 3
    if group == "data" and choice not in ("file", "mnist"):
        assert len(instantiate(config.data).train) > 100


def test_ones_own_files_may_have_the_names_of_the_commands(in_tmp):
    run("sample", "draws=1")
    (in_tmp / "predict.yaml").write_text("hydra: {searchpath: ['pkg://manyheads.conf']}", encoding="utf-8")
    with initialize_config_dir(str(in_tmp), version_base="1.3"):
        for _ in range(2):
            assert list(compose("predict", ["+method=focal"])) == ["method"]


def test_the_example_project_sweeps_over_heads(in_tmp):
    words = ["+sweep=heads", "data=toy2d", "batch_size=16", "+trainer.enable_progress_bar=false"]
    output = shell(sys.executable, ROOT / "scripts" / "examples" / "project" / "train.py", *words)
    results = [line.split() for line in output.splitlines() if "test kappa" in line]
    assert [line[0] for line in results[::2]] == ["SoftmaxHead:", "OneVsRestHead:", "OneVsOneHead:"]
    assert min(float(line[-1]) for line in results[1::2]) > 0.8
