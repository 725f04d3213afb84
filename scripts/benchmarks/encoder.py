"""Encoding texts, beside sentence-transformers on the same model, with no cache.

python scripts/benchmarks/encoder.py [--device cuda] [--rows 3000]
"""

import argparse
import os
import time
from pathlib import Path

import numpy as np
import pandas as pd
from measure import print_row
from sentence_transformers import SentenceTransformer

from manyheads.encoders.kinds import open_encoder

MODELS = ("sentence-transformers/all-MiniLM-L6-v2", "intfloat/e5-small-v2")
PEER_BATCHES = (16, 32, 128)


def timed(function, *arguments, **keywords):
    start = time.perf_counter()
    result = function(*arguments, **keywords)
    return time.perf_counter() - start, result


def race(name, texts, device):
    """Each side's least time of two, in turns, and the peer's at its best batch size."""
    encoder, peer = open_encoder(name).to(device), SentenceTransformer(name, device=device)
    ours, theirs = [], []
    for _ in range(2):
        seconds, vectors = timed(lambda: encoder.embed(texts))
        ours.append(seconds)
        for size in PEER_BATCHES:
            seconds, expected = timed(peer.encode, texts, batch_size=size)
            theirs.append((seconds, size))
    return min(ours), *min(theirs), np.abs(vectors - expected).max()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--rows", type=int, default=2000)
    options, data = parser.parse_args(), Path(os.environ["MANYHEADS_DATA"])
    queries = pd.read_csv(data / "banking77" / "test.csv").text.drop_duplicates().sample(options.rows, random_state=0)
    stories = pd.read_parquet(data / "reuters" / "train.parquet").text.drop_duplicates()[: options.rows // 20]
    print_row("Model", "Texts", "manyheads", "Peer", "Its batch", "Ratio", "Largest difference", header=True)
    for model in MODELS:
        for what, texts in (("Banking77 queries", queries), ("Reuters stories", stories)):
            ours, theirs, size, error = race(model, texts.tolist(), options.device)
            cells = (f"{ours:.2f} s", f"{theirs:.2f} s", size, f"**{theirs / ours:.2f}**", f"{error:.0e}")
            print_row(model.partition("/")[2], f"{len(texts):,} {what}", *cells)
