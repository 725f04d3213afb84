"""`manyheads train` on real data: its test figures, time and peak memory, under Linux. See docs/benchmarks.md.

MANYHEADS_DATA=FOLDER python scripts/benchmarks/accuracy.py [RUN ...]
"""

import argparse
import json
import os
import tempfile
import zipfile
from pathlib import Path

import fit_problems
import pandas as pd
from measure import command_cost, print_row


def files(name, suffix):
    return f"data=file data.path=data/{name}/train.{suffix} data.test_path=data/{name}/test.{suffix}"


MNIST, EMBEDDINGS = "data=mnist data.root=data/mnist", files("banking77", "npz")
ADULT, QUERIES = f"{files('adult', 'csv.gz')} data.target=target", f"{files('banking77', 'csv')} data.target=category"
MINILM, PHOTOS = "encoder=sentence-transformers/all-MiniLM-L6-v2", "data=file data.path=train data.test_path=test"
RUNS = {
    f"{name}-{method}": f"{data} method={method}"
    for name, data in (("toy", "data=toy2d"), ("mnist", MNIST), ("banking77", EMBEDDINGS))
    for method in ("softmax", "ovr", "ovo")
} | {
    "mnist-multilabel": f"{MNIST} method=multilabel",
    "mnist-sgd": f"{MNIST} fit=sgd",
    "mnist-mlp": f"{MNIST} backbone=mlp",
    "mnist-cnn": f"{MNIST} backbone=cnn",
    "goemotions": f"{files('goemotions', 'npz')} data.val_path=data/goemotions/val.npz method=multilabel",
    "adult": ADULT,
    "adult-precision": f"{ADULT} min_precision=0.9",
    "banking77-unsure": f"{EMBEDDINGS} min_accuracy=0.98",
    "tfidf": QUERIES,
    "minilm": f"{QUERIES} {MINILM}",
    "minilm-few": f"{QUERIES} {MINILM} data.path=few.csv",
    "minilm-finetune": f"{QUERIES} {MINILM} fit=finetune",
    "reuters": f"{files('reuters', 'parquet')} data.target=topics method=multilabel",
    "cifar": PHOTOS,
    "cifar-resnet": f"{PHOTOS} encoder=microsoft/resnet-50",
}
RUNS |= {
    f"{name}-{seed}": f"data=file data.path=data/penguins/{name}.csv data.target={target} seed={seed}"
    for name, target in (("penguins", "species"), ("penguins-raw", "Species"))
    for seed in range(5)
}
FIGURES = ("accuracy", "log_loss", "calibration_error", "macro_f1", "micro_f1", "roc_auc", "average_precision")
FIGURES += ("precision", "recall", "answered", "answered_accuracy")


def prepare(folder):
    data = fit_problems.folder().resolve()
    (folder / "data").symlink_to(data)
    pd.read_csv(data / "banking77" / "train.csv").groupby("category").head(8).to_csv(folder / "few.csv", index=False)
    with zipfile.ZipFile(data / "cifar" / "images.zip") as archive:
        archive.extractall(folder)


def listed(figures):
    return ", ".join(f"{name} {figures[name]:.4f}" for name in FIGURES if name in figures)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, epilog=f"The runs: {', '.join(RUNS)}.")
    parser.add_argument("runs", nargs="*", default=RUNS)
    options = parser.parse_args()
    os.environ["MANYHEADS_CACHE"] = "off"
    with tempfile.TemporaryDirectory() as temporary:
        prepare(folder := Path(temporary))
        print_row("Run", "Time", "Peak memory", "Fit time", "Test", "Before calibration", header=True)
        for name in options.runs:
            cost = command_cost(f"train {RUNS[name]} out={name}", folder)
            metrics = json.loads((folder / name / "metrics.json").read_text())
            stages = (listed(metrics[stage]) for stage in ("test", "test_before_calibration"))
            print_row(name, *cost, f"{metrics['fit']['seconds']:.2f} s", *stages)
