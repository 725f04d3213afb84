"""Forward and backward of `log_prob`, `entropy` and `kl_div`, beside their dense forms. See docs/benchmarks.md.

python scripts/benchmarks/distribution.py [--device cuda] [--features 64 256] [--budget MIB] [--shrink N]
"""

import argparse

import torch
from measure import least_seconds_in_turn, measured, print_row
from torch.nn import functional

import manyheads as mh

ROWS, CLASSES = 2048, 32_000


def pairs(head, teacher, features, target):
    """Ours, and the dense form in plain torch."""

    def logits(of=head):
        return functional.linear(features, of.weight)

    def dense_entropy(log_probs):
        return -(log_probs.exp() * log_probs).sum(-1)

    def dense_both():
        log_probs = logits().log_softmax(-1)
        return log_probs.gather(-1, target[:, None])[:, 0] + dense_entropy(log_probs)

    def dense_divergence():
        with torch.no_grad():
            taught = logits(teacher).log_softmax(-1)
        return functional.kl_div(logits().log_softmax(-1), taught, reduction="batchmean", log_target=True)

    return {
        "log_prob": (
            lambda: head.log_prob(features, target),
            lambda: -functional.cross_entropy(logits(), target, reduction="none"),
        ),
        "entropy": (lambda: head.entropy(features), lambda: dense_entropy(logits().log_softmax(-1))),
        "both": (lambda: sum(head.log_prob(features, target, return_entropy=True)), dense_both),
        "kl_div": (lambda: head.kl_div(features, teacher, features), dense_divergence),
    }


def race(rows, width, classes, budget, device):
    head, teacher = (mh.SoftmaxHead(width, classes, False, device, memory_budget=budget) for _ in range(2))
    features = torch.randn(rows, width, device=device, requires_grad=True)
    for name, works in pairs(head, teacher, features, torch.randint(classes, (rows,), device=device)).items():
        steps = [lambda own=work: torch.autograd.grad(own().sum(), [features, head.weight]) for work in works]
        seconds = least_seconds_in_turn(steps, 5, device)
        cells, gradients = [], []
        for step, least in zip(steps, seconds, strict=True):
            with measured(device) as cost:
                gradients.append(step()[1])
            cells.append(f"{least:.2f} s, {cost.megabytes:,.0f} MiB")
        difference = (gradients[0] - gradients[1]).norm() / gradients[1].norm()
        print_row(width, name, *cells, f"**{seconds[1] / seconds[0]:.2f}**", f"{difference:.0e}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--features", type=int, nargs="+", default=[64, 256, 1024])
    parser.add_argument("--budget", type=int, default=16, help="MiB")
    parser.add_argument("--shrink", type=int, default=1, help="divide the rows and the classes by this")
    options = parser.parse_args()
    torch.manual_seed(0)
    print_row("Features", "Value", "manyheads", "Dense", "Ratio", "Gradients differ by", header=True)
    for width in options.features:
        race(ROWS // options.shrink, width, CLASSES // options.shrink, options.budget * 2**20, options.device)
