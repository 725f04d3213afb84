"""The everyday calls of a head, each beside the plain torch lines that it replaces. See docs/benchmarks.md.

python scripts/benchmarks/ordinary.py [--device cuda] [--seconds S] [--only WORD]
"""

import argparse

import torch
from measure import print_row, typical_seconds_in_turn
from torch import nn
from torch.nn import functional

import manyheads as mh

STEPS = [(32, 64, 10), (256, 768, 100), (100, 300, 50), (1024, 512, 1000), (4096, 1024, 1000), (500, 768, 50_257)]
PREDICTIONS = [(1, 768, 10), (1, 2048, 1000), (1, 768, 50_257), (256, 768, 100)]
SAMPLES = [(1, 1000), (1, 50_257), (8, 32_000), (64, 128_256)]
IMAGES = [(4, 256, 64), (8, 64, 128), (4, 64, 512)]  # images, channels, and pixels along a side
PIXEL_CLASSES, VOID = 21, 255


def step_of(loss_of, *leaves):
    def step():
        for leaf in leaves:
            leaf.grad = None
        (loss := loss_of()).backward()
        return loss

    return step


def training_steps(kind, rows, width, classes, target, plain_loss, **options):
    layer, features = nn.Linear(width, classes), torch.randn(rows, width, requires_grad=True)
    head, leaves = kind.from_linear(layer), [features, *layer.parameters()]
    ours = step_of(lambda: head.loss(features, target, **options), *leaves)
    return ours, step_of(lambda: plain_loss(layer(features)), *leaves)


def softmax_step(rows, width, classes):
    target = torch.randint(classes, (rows,))
    return training_steps(mh.SoftmaxHead, rows, width, classes, target, lambda x: functional.cross_entropy(x, target))


def weighted_step(rows, width, classes):
    target, weight = torch.randint(classes, (rows,)), torch.rand(classes) + 0.5

    def plain(logits):
        return functional.cross_entropy(logits, target, weight)

    return training_steps(mh.SoftmaxHead, rows, width, classes, target, plain, class_weight=weight)


def soft_step(rows, width, classes):
    target = torch.randn(rows, classes).softmax(-1)
    return training_steps(mh.SoftmaxHead, rows, width, classes, target, lambda x: functional.cross_entropy(x, target))


def sigmoid_step(rows, width, classes):
    target = (torch.rand(rows, classes) < 0.1).float()

    def plain(logits):
        return functional.binary_cross_entropy_with_logits(logits, target)

    ours, theirs = training_steps(mh.MultiLabelHead, rows, width, classes, target, plain)
    return ours, theirs, classes  # torch takes the mean over the labels too


def pixel_step(images, channels, side):
    """A twentieth of the pixels have no class."""
    convolution, head = nn.Conv2d(channels, PIXEL_CLASSES, 1), mh.SoftmaxHead(channels, PIXEL_CLASSES)
    head.load_state_dict({"weight": convolution.weight.flatten(1), "bias": convolution.bias})
    maps = torch.randn(images, channels, side, side, requires_grad=True)
    target = torch.randint(PIXEL_CLASSES, (images, side, side)).masked_fill(torch.rand(images, side, side) < 0.05, VOID)
    return (
        step_of(lambda: head.loss(maps.movedim(1, -1), target, ignore_index=VOID), maps, *head.parameters()),
        step_of(
            lambda: functional.cross_entropy(convolution(maps), target, ignore_index=VOID),
            maps,
            *convolution.parameters(),
        ),
    )


def prediction(rows, width, classes):
    layer, features = nn.Linear(width, classes), torch.randn(rows, width)
    head = mh.SoftmaxHead.from_linear(layer)
    head.temperature = 1.5

    def plain():
        with torch.no_grad():
            return (layer(features) / 1.5).softmax(-1)

    return lambda: head.predict_proba(features), plain


def top_k_sample(rows, tokens):
    logits = 3 * torch.randn(rows, tokens)

    def plain():
        best, indices = logits.topk(20)
        indices.gather(-1, best.softmax(-1).multinomial(1))

    return lambda: mh.sample(logits, top_k=20), plain


CALLS = {
    "softmax step": (softmax_step, STEPS),
    "sigmoid step": (sigmoid_step, STEPS),
    "softmax step, class weights": (weighted_step, STEPS[:2]),
    "softmax step, soft targets": (soft_step, STEPS[:2]),
    "per-pixel step, 21 classes": (pixel_step, IMAGES),
    "calibrated predict_proba": (prediction, PREDICTIONS),
    "sample, top_k=20": (top_k_sample, SAMPLES),
}


def race(name, shape, ours, theirs, factor=1, *, seconds, device):
    if (expected := theirs()) is not None:  # a draw has no one right answer
        torch.testing.assert_close(ours(), factor * expected, rtol=2e-3, atol=1e-6)
    own, plain = typical_seconds_in_turn([ours, theirs], seconds, device)
    sizes = " × ".join(f"{size:,}" for size in shape)
    print_row(name, sizes, f"{1000 * own:.3f} ms", f"{1000 * plain:.3f} ms", f"**{plain / own:.2f}**")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--seconds", type=float, default=2, help="to spend on each row")
    parser.add_argument("--only", default="", help="the calls whose name holds this")
    options = parser.parse_args()
    torch.manual_seed(0)
    print_row("Call", "Shape", "manyheads", "torch", "Ratio", header=True)
    for name, (make, shapes) in CALLS.items():
        for shape in shapes if options.only in name else ():
            with torch.device(options.device):
                contestants = make(*shape)
            race(name, shape, *contestants, seconds=options.seconds, device=options.device)
