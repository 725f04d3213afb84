"""Columns of texts or of images that a pretrained encoder turns into vectors. An empty cell is all zeros."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.compute as pc

from manyheads.errors import InputError
from manyheads.io.cells import Finding, is_text, matches, spellings, text_of
from manyheads.io.formats import IMAGE_SUFFIXES
from manyheads.io.images import content_hash
from manyheads.io.table import Column
from manyheads.memory import slices
from manyheads.preprocessing.columns import Encoded, Vector

_ROWS_AT_ONCE, _SAMPLE_ROWS = 8192, 100
_IMAGE_NAME = rf"(?i)\.({'|'.join(suffix[1:] for suffix in IMAGE_SUFFIXES)})$"


@dataclass(frozen=True)
class Embedded(Vector):
    encoder: Any = field(default=None, compare=False, repr=False)  # which is saved apart

    def items(self, column: Column) -> tuple[list[Any], list[Finding]]:
        """What the encoder reads of each cell; None for an empty one."""
        raise NotImplementedError

    def encode(self, column: Column) -> Encoded:
        vectors, findings = np.zeros((len(column), self.width), dtype=np.float32), []
        for run in slices(len(column), _ROWS_AT_ONCE):
            rows = np.arange(run.start, run.stop)
            items, found = self.items(column.subset(rows))
            if filled := [place for place, item in enumerate(items) if item is not None]:
                vectors[rows[filled]] = self.encoder.embed([items[place] for place in filled])
            findings += [
                one._replace(column=column, where=np.pad(one.where, (run.start, len(column) - run.stop)))
                for one in found
            ]
        return Encoded(vectors, findings)


@dataclass(frozen=True)
class EmbeddedText(Embedded):
    kind: str = "text"

    def items(self, column: Column) -> tuple[list[Any], list[Finding]]:
        texts = text_of(column).to_pylist()
        tokens, is_cut = self.encoder.tokens(texts)
        what = f"is a text of over {self.encoder.recipe.max_tokens:,} tokens"
        finding = Finding(column, np.array(is_cut, dtype=bool), what, "Such a text is cut short there.")
        return [item if text and len(item) else None for text, item in zip(texts, tokens, strict=True)], [finding]


@dataclass(frozen=True)
class EmbeddedImage(Embedded):
    kind: str = "image"

    def items(self, column: Column) -> tuple[list[Any], list[Finding]]:
        paths = image_paths(column)
        is_empty = np.array([path is None for path in paths], dtype=bool)
        return paths, [Finding(column, is_empty, "names no image", "Such a cell adds nothing to a score.")]


def names_images(column: Column) -> bool:
    """Whether most of its first filled cells end as the name of one does."""
    if not is_text(column.cells):
        return False
    first = column.cells.drop_null()[: 10 * _SAMPLE_ROWS]
    return 2 * matches(pc.utf8_trim_whitespace(first), _IMAGE_NAME).sum() > matches(first, r"\S{5}").sum()


def holds_images(column: Column) -> bool:
    """Whether those names lead to files, and are no mere identifiers."""
    if not names_images(column):
        return False
    sample = column.subset(np.arange(0, len(column), 1 + len(column) // _SAMPLE_ROWS))
    return any(path and os.path.isfile(path) for path in _paths(sample))


def image_paths(column: Column) -> list[Path | None]:
    paths = _paths(column)
    if (is_lost := np.array([bool(path and not os.path.isfile(path)) for path in paths], dtype=bool)).any():
        what = "is no file. Give each image's path from the table's folder, or empty the cell."
        raise InputError(column.complaint(is_lost, what))
    return paths


def image_hashes(column: Column) -> list[bytes]:
    return [content_hash(path) if path else b"" for path in image_paths(column)]


def _paths(column: Column) -> list[Path | None]:
    """From the table's own folder or, if nothing is there, from the working directory."""
    spelled, indices = spellings(column)
    is_missing = np.array([not cell for cell in spelled.to_pylist()], dtype=bool)[indices]
    paths: list[Path | None] = []
    for cell, line, missing in zip(text_of(column).to_pylist(), column.lines, is_missing, strict=True):
        names = (cell, cell.replace("\\", "/"))  # as Windows writes it
        places = [folder / name for folder in (column.source.part(line).folder, Path()) for name in names]
        paths.append(None if missing else next(filter(os.path.isfile, places), places[0]))
    return paths
