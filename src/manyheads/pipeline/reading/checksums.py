"""SHA-256 checksums of a run's data."""

import hashlib
from pathlib import Path

import torch

from manyheads.data.splits import Splits
from manyheads.memory import rows_within, slices

_BLOCK_ENTRIES = 2**22


def file_checksum(path: Path) -> str:
    """Of a folder, only its files' names."""
    if path.is_dir():
        names = sorted(file.relative_to(path).parts for file in path.glob("**/[!.]*"))
        return hashlib.sha256(repr(names).encode()).hexdigest()
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def rows_checksums(splits: Splits) -> dict[str, str]:
    """For rows that came from no file: of each split's encoded features, target and weights."""
    checksums = {}
    for name, split in splits.parts.items():
        digest, features = hashlib.sha256(), split.features
        for run in slices(len(split), rows_within(_BLOCK_ENTRIES, features.row_entries)):
            block = features.take(run)
            parts = [block.crow_indices(), block.col_indices(), block.values()] if features.sparse else [block]
            for part in (*parts, split.target[run], *([] if split.weight is None else [split.weight[run]])):
                digest.update(part.cpu().flatten().contiguous().view(torch.uint8).numpy().data)
        checksums[f"{name} rows"] = digest.hexdigest()
    return checksums
