"""Embed a CSV of texts with a Hugging Face encoder, and train a head on the embeddings.

python scripts/example_embed_texts.py train.csv [--test test.csv] --text text --label category --out runs/texts
"""

import argparse
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from transformers import AutoModel, AutoTokenizer


@torch.no_grad()
def embed(texts, tokenizer, encoder):
    """The mean of each text's token vectors, scaled to length 1."""
    features = torch.empty(len(texts), encoder.config.hidden_size)
    for rows in torch.tensor([len(text) for text in texts]).argsort().split(64):  # like lengths need little padding
        batch = tokenizer([texts[row] for row in rows], padding=True, truncation=True, return_tensors="pt")
        vectors = encoder(**batch).last_hidden_state * batch.attention_mask[..., None]
        features[rows] = torch.nn.functional.normalize(vectors.sum(1))
    return features.numpy()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train", type=Path)
    parser.add_argument("--test", type=Path)
    parser.add_argument("--text", default="text")
    parser.add_argument("--label", default="label")
    parser.add_argument("--encoder", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--out", type=Path, default=Path("runs/texts"))
    options = parser.parse_args()
    if options.out.exists():
        parser.error(f"{options.out} exists; give a new folder with --out")

    files = {key: file for key, file in (("path", options.train), ("test_path", options.test)) if file}
    tables = {key: pd.read_csv(file, dtype=str, keep_default_na=False) for key, file in files.items()}
    for key, table in tables.items():
        if not {options.text, options.label} <= set(table):
            parser.error(f"{files[key]} has the columns {list(table)}; name two of them with --text and --label")

    tokenizer, encoder = AutoTokenizer.from_pretrained(options.encoder), AutoModel.from_pretrained(options.encoder)
    options.out.mkdir(parents=True)
    settings = ["data=file", f"out={options.out}"]
    for key, table in tables.items():
        arrays = options.out / ("train.npz" if key == "path" else "test.npz")
        np.savez(
            arrays,
            features=embed(table[options.text].tolist(), tokenizer, encoder),
            target=table[options.label].tolist(),
        )
        settings.append(f"data.{key}={arrays}")
    sys.exit(subprocess.call([sys.executable, "-m", "manyheads", "train", *settings]))
