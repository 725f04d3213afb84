"""Forward and backward of `head.loss` beside the dense loss and other bounded ones. See docs/benchmarks.md.

python scripts/benchmarks/loss.py [--device cuda] [--shrink N]

On a GPU, Liger Kernel and Cut Cross-Entropy join the race if they are installed.
"""

import argparse
from functools import partial
from importlib.util import find_spec

import torch
from measure import least_seconds_in_turn, measured, print_row
from torch.nn import functional

from manyheads._utils.products import matmul, write_product
from manyheads.heads import MultiLabelHead, SoftmaxHead
from manyheads.losses.targets import LabelIndices

SHAPES = {
    "cpu": {"softmax": (4096, 256, 50_000), "sigmoid": (4096, 256, 50_000)},
    "cuda": {"softmax": (16_384, 2048, 128_256), "sigmoid": (4096, 768, 670_091)},
}


def softmax_rivals(features, head, target):
    yield "manyheads", lambda: head.loss(features, target)

    def dense():
        return functional.cross_entropy(functional.linear(features, head.weight).float(), target)

    yield "dense", dense
    if features.is_cuda:
        yield "dense, compiled", torch.compile(dense)
    if hasattr(functional, "linear_cross_entropy"):
        for rows in (256, 512, 1024):
            options = torch.nn.LinearCrossEntropyOptions(batch_chunk_size=rows, chunking_method=None)
            yield (
                f"torch, chunks of {rows}",
                partial(functional.linear_cross_entropy, features, head.weight, target, options=options),
            )
    if features.is_cuda and find_spec("liger_kernel"):
        from liger_kernel.transformers import LigerFusedLinearCrossEntropyLoss

        yield "Liger Kernel", partial(LigerFusedLinearCrossEntropyLoss(), head.weight, features, target)
    if features.is_cuda and find_spec("cut_cross_entropy"):
        from cut_cross_entropy import linear_cross_entropy

        yield "Cut Cross-Entropy", partial(linear_cross_entropy, features, head.weight, target)
        yield "Cut Cross-Entropy, exact", partial(linear_cross_entropy, features, head.weight, target, filter_eps=None)


def sigmoid_rivals(features, head, target):
    yield "manyheads", lambda: head.loss(features, LabelIndices(target[:, None]))
    table = features.new_zeros(len(target), head.num_classes).scatter_(1, target[:, None], 1)  # which is not counted
    yield (
        "dense",
        lambda: (
            functional.binary_cross_entropy_with_logits(
                functional.linear(features, head.weight), table, reduction="sum"
            )
            / len(table)
        ),
    )


def race(kind, rows, width, classes, device):
    like = {"device": device, "dtype": torch.bfloat16 if device == "cuda" else torch.float32}
    head = (SoftmaxHead if kind == "softmax" else MultiLabelHead)(width, classes, bias=False, **like)
    features, target = (
        torch.randn(rows, width, requires_grad=True, **like),
        torch.randint(classes, (rows,), device=device),
    )
    table = torch.empty(rows, classes, **like)

    @torch.no_grad()
    def torchs_products():
        return torch.mm(features, head.weight.T, out=table) @ head.weight, table.T @ features

    @torch.no_grad()
    def our_products():
        return matmul(write_product(table, features, head.weight), head.weight), matmul(table.T, features)

    losses = dict((softmax_rivals if kind == "softmax" else sigmoid_rivals)(features, head, target))
    steps = {name: lambda own=own: torch.autograd.grad(own(), [features, head.weight]) for name, own in losses.items()}
    torchs, ours, *seconds = least_seconds_in_turn([torchs_products, our_products, *steps.values()], 5, device)
    bare = min(torchs, ours)
    for name, least in (("three bare products, torch's", torchs), ("three bare products, ours", ours)):
        print_row(kind, name, f"{1000 * least:,.1f} ms", "", "", f"{least / bare:.2f}")
    for (name, loss_of), least in zip(losses.items(), seconds, strict=True):
        with measured(device) as cost:
            loss = loss_of()
            torch.autograd.grad(loss, [features, head.weight])
        print_row(
            kind,
            name,
            f"{1000 * least:,.1f} ms",
            f"{cost.megabytes:,.0f} MiB",
            f"{loss.item():.5g}",
            f"{least / bare:.2f}",
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", choices=SHAPES)
    parser.add_argument("--shrink", type=int, default=1, help="divide every size by this")
    options = parser.parse_args()
    torch.manual_seed(0)
    print_row("Loss", "Route", "Time", "Extra memory", "Value", "Times the products", header=True)
    for kind, shape in SHAPES[options.device].items():
        race(kind, *(size // options.shrink for size in shape), options.device)
