"""`mh.sample` beside the transformers warpers and `multinomial`, on 128,256 tokens. See docs/benchmarks.md.

python scripts/benchmarks/sampler.py [--device cuda] [--rows N]
"""

import argparse

import torch
from measure import least_seconds, print_row
from transformers import (
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

import manyheads as mh

TOKENS, TEMPERATURE = 128_256, 0.8
FILTERS = {
    "temperature": ({}, []),
    "top-p 0.9": ({"top_p": 0.9}, [TopPLogitsWarper(0.9)]),
    "top-k 50": ({"top_k": 50}, [TopKLogitsWarper(50)]),
}


def peaked_logits(rows):
    """By Zipf's law, in a random order. The best token has about a third of the probability, as in a language model."""
    return -1.1 * (1 + torch.rand(rows, TOKENS).argsort()).log()


def race(logits, settings, warpers, device):
    def peer():
        scores = logits
        for warper in [TemperatureLogitsWarper(TEMPERATURE), *warpers]:
            scores = warper(None, scores)
        return scores.softmax(-1).multinomial(1)

    ours = least_seconds(lambda: mh.sample(logits, temperature=TEMPERATURE, **settings), 10, device)
    theirs = least_seconds(peer, 5, device)
    return f"{1000 * ours:.2f} ms", f"{1000 * theirs:.2f} ms", f"**{theirs / ours:.1f}**"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--rows", type=int, default=64)
    options = parser.parse_args()
    device, most = options.device, options.rows
    torch.manual_seed(0)
    kinds = {"peaked": peaked_logits(most).to(device), "flat": torch.randn(most, TOKENS, device=device)}
    print_row("Filter", "Logits", "Rows", "manyheads", "Peer", "Ratio", header=True)
    for name, (settings, warpers) in FILTERS.items():
        for rows in (most, 1):
            for kind, logits in kinds.items():
                print_row(name, kind, rows, *race(logits[:rows], settings, warpers, device))
