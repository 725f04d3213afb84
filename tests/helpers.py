"""Small things that many tests build. The tests of the core import this with no Hydra, pandas or file readers."""

import gzip
import json
import os
import signal
import struct
import subprocess
import sys
import warnings
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

ROOT = Path(__file__).parents[1]
COMMAND = [sys.executable, "-m", "manyheads"]
IS_CORE_ONLY = not all(map(find_spec, ("hydra", "pandas", "pyarrow", "chardet", "python_calamine")))


def needs_whole_install():
    if IS_CORE_ONLY:
        pytest.skip("Hydra or the file readers are not installed")


def near(actual, expected, tolerance=1e-3):
    actual, expected = (as_tensor(values).detach().cpu().double() for values in (actual, expected))
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=0)


def as_tensor(values):
    return (
        values
        if isinstance(values, torch.Tensor)
        else torch.tensor(getattr(values, "values", values), dtype=torch.float64)
    )


def same_gradients(actual, expected, *leaves):
    """The same values in float64, and the same gradients of a random weighted sum of them."""
    near(actual, expected, 1e-9)
    factors = torch.randn_like(expected)
    gradients = (torch.autograd.grad(one, leaves, factors, retain_graph=True) for one in (actual, expected))
    for one, other in zip(*gradients, strict=True):
        near(one, other, 1e-9)


def transparent(head_class, classes, **options):
    """A head whose scores are its features."""
    scores = head_class.count_scores(classes)
    head = head_class(scores, classes, **options)
    with torch.no_grad():
        head.weight.copy_(torch.eye(scores))
        head.bias.zero_()
    return head


def blobs(rows=200, width=5, classes=4, multilabel=False, seed=0, distance=1.0):
    generator = torch.Generator().manual_seed(seed)
    centres = distance * torch.randn(classes, width, generator=torch.Generator().manual_seed(99))
    target = torch.arange(rows) % classes
    features = centres[target] + torch.randn(rows, width, generator=generator)
    if multilabel:
        target = torch.rand(rows, classes, generator=generator) < (features @ centres.T - 1).sigmoid()
    return features, target


def run(*words):
    """Run the command in this process, which spares each test the imports."""
    needs_whole_install()
    from manyheads.commands import cli

    with (
        mock.patch.object(sys, "argv", ["manyheads", *map(str, words)]),
        mock.patch.object(signal, "signal"),
        mock.patch.object(warnings, "formatwarning"),
        mock.patch.dict(os.environ),
    ):
        cli.main()


def train(*words, out="run"):
    run("train", *words, f"out={out}")
    return json.loads((Path(out) / "metrics.json").read_text())


def refusal(*words):
    """The one line with which the command fails."""
    with pytest.raises(SystemExit) as stop:
        run(*words)
    assert stop.value.code.startswith("Error: ")
    assert "\n" not in stop.value.code
    return stop.value.code


def quiet_trainer(**settings):
    from lightning.pytorch import Trainer

    return Trainer(
        **{"enable_progress_bar": False, "enable_model_summary": False, "num_sanity_val_steps": 0} | settings
    )


def shell(*words, **options):
    done = subprocess.run(list(map(str, words)), capture_output=True, text=True, timeout=500, check=False, **options)
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-4000:]
    return done.stdout


def torchrun(*words, **options):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    paths = os.pathsep.join(str(ROOT / folder) for folder in ("tests", "src"))
    return shell(*launcher, "--nproc-per-node=2", *words, env=os.environ | {"PYTHONPATH": paths}, **options)


class Watch(TorchDispatchMode):
    """Records the size of the largest new tensor, and the multiplications in matrix products."""

    def __init__(self):
        super().__init__()
        self.largest = self.multiplications = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if function.overloadpacket.__name__ in ("mm", "addmm", "addmm_", "bmm"):
            left, right = args[-2:]
            self.multiplications += left.numel() * right.shape[-1]
        if function.overloadpacket.__name__ == "_linear_pointwise":
            self.multiplications += args[0].numel() * len(args[1])
        is_new = not any(value.alias_info for value in function._schema.returns)
        if is_new and isinstance(result, torch.Tensor) and result.layout == torch.strided:
            self.largest = max(self.largest, result.numel())
        return result


class Operators(TorchDispatchMode):
    """Records the name of each operator that is no view."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.names += [] if function.is_view else [function.overloadpacket.__name__]
        return function(*args, **(kwargs or {}))


def write_digits(folder, zipped=False):
    """IDX files under MNIST's names: 200 noisy 12 × 12 images in which digit d lights row d."""
    digits = (torch.arange(200) % 10).byte()
    images = torch.randint(60, (200, 12, 12), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    images[torch.arange(200), digits.long()] = 255
    folder.mkdir(parents=True, exist_ok=True)
    for part in ("train", "t10k"):
        for kind, values in (("images", images), ("labels", digits)):
            content = struct.pack(f">{values.ndim + 1}I", 0x800 + values.ndim, *values.shape) + values.numpy().tobytes()
            name = f"{part}-{kind}-idx{values.ndim}-ubyte"
            (folder / (name + ".gz" * zipped)).write_bytes(gzip.compress(content) if zipped else content)
    return images, digits


def easy(rows=400, seed=0):
    """One number that allows 93%."""
    import pandas as pd

    rng = np.random.default_rng(seed)
    y = rng.integers(2, size=rows)
    return pd.DataFrame({"x": (3 * y + rng.normal(size=rows)).round(5), "y": y})


def plants(rows=90):
    """A small table with a number, a count, a category, a date and a label."""
    import pandas as pd

    rng, kind = np.random.default_rng(0), np.arange(rows) % 3
    return pd.DataFrame(
        {
            "kind": np.array(["zebra grass", "ant fern", "rosé"])[kind],
            "Height (cm)": (10 + 3 * kind + rng.normal(size=rows)).round(2),
            "seeds": rng.integers(900, 4000, rows),
            "soil": rng.choice(["clay", "sand, wet", "loam"], rows),
            "sown": (pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(0, 200, rows), "D")).strftime(
                "%Y-%m-%d"
            ),
        }
    )


def churn(rows=600, seed=0):
    """Customers in order of time, of whom about a quarter leave."""
    needs_whole_install()
    import pandas as pd

    rng = np.random.default_rng(seed)
    fee, plan = rng.normal(50, 10, rows).round(2), rng.choice(["monthly", "yearly"], rows)
    leaves = rng.logistic(size=rows) < (fee - 50) / 5 + np.where(plan == "monthly", -1, -3)
    return pd.DataFrame(
        {
            "customer": [f"C{seed}-{row}" for row in range(rows)],
            "joined": (pd.Timestamp("2023-01-01") + pd.to_timedelta(np.arange(rows) // 2, "D")).strftime("%Y-%m-%d"),
            "fee": fee,
            "plan": plan,
            "left": np.where(leaves, "gone", "stays"),
        }
    )


def from_the_hub(name):
    from transformers import AutoConfig

    try:
        AutoConfig.from_pretrained(name)
    except OSError:
        pytest.skip(f"{name} cannot be downloaded")
    return name
