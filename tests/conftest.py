import os
from pathlib import Path

import pytest
import torch
from helpers import IS_CORE_ONLY

if "PYTEST_XDIST_WORKER" in os.environ:  # workers that each use every core only fight each other
    os.environ["OMP_NUM_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = "1"
    torch.set_num_threads(1)

if IS_CORE_ONLY:  # as under scripts/gpu-check
    collect_ignore = ["commands", "data", "encoders", "io", "pipeline", "report", "test_docs.py", "test_docstrings.py"]
    collect_ignore += ["test_conf.py", "test_model.py", "test_packaging.py", "test_plots.py"]


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("no GPU")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _no_cache_of_embeddings(monkeypatch):
    monkeypatch.setenv("MANYHEADS_CACHE", "off")


@pytest.fixture
def real_data():
    folder = Path(os.environ.get("MANYHEADS_DATA", "no such folder"))
    if not folder.is_dir():
        pytest.skip("MANYHEADS_DATA does not name the folder of real data sets; see docs/benchmarks.md")
    return folder


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    return request.param


@pytest.fixture
def in_tmp(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path
