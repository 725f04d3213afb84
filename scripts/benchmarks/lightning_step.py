"""A training step of ClassifierModule, beside that of the least LightningModule. See docs/benchmarks.md.

python scripts/benchmarks/lightning_step.py [--device cuda] [--rounds N]
"""

import argparse
import logging
import statistics
import time
import warnings

import torch
from lightning.pytorch import LightningModule, Trainer
from measure import print_row
from torch import nn
from torch.nn import functional

import manyheads as mh
from manyheads.training import ClassifierModule

SHAPES = [(32, 64, 10), (256, 768, 100), (1024, 512, 1000)]


class ByHand(LightningModule):
    def __init__(self, width, classes, logs):
        super().__init__()
        self.layer, self.logs = nn.Linear(width, classes), logs

    def training_step(self, batch, index):
        loss = functional.cross_entropy(self.layer(batch[0]), batch[1])
        if self.logs:
            self.log("train_loss", loss)
        return loss

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


def seconds_of_a_step(module, batches, device):
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    trainer = Trainer(accelerator=device, devices=1, max_epochs=1, limit_val_batches=0, **quiet)
    start = time.perf_counter()
    trainer.fit(module, batches)
    return (time.perf_counter() - start) / len(batches)


def race(rows, width, classes, device, rounds):
    batch = torch.randn(rows, width, device=device), torch.randint(classes, (rows,), device=device)
    batches = torch.utils.data.DataLoader([batch] * min(1000, 2**35 // (rows * width * classes)), None)
    makers = [
        lambda: ClassifierModule(mh.SoftmaxHead(width, classes)),
        lambda: ByHand(width, classes, logs=True),
        lambda: ByHand(width, classes, logs=False),
    ]
    times = [[seconds_of_a_step(make(), batches, device) for make in makers] for _ in range(rounds)]
    own, *others = map(statistics.median, zip(*times, strict=True))
    cells = [f"{1000 * other:.3f} ms ({own / other:.2f})" for other in others]
    print_row(f"{rows:,} × {width:,} × {classes:,}", f"{1000 * own:.3f} ms", *cells)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    print_row("Shape", "ClassifierModule", "By hand, logging its loss", "By hand, logging nothing", header=True)
    for shape in SHAPES:
        race(*shape, options.device, options.rounds)
