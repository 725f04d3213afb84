"""Columns of vectors: given as such, or made by a pretrained encoder of texts or images. An empty cell is all zeros."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from manyheads.errors import InputError
from manyheads.io.cells import as_array, is_filled, is_lists, is_numeric, is_text, matches, spellings, text_of
from manyheads.io.formats import IMAGE_SUFFIXES
from manyheads.io.images import content_hash
from manyheads.io.table import Column
from manyheads.preprocessing.drift import Profile, drift_of_a_vector
from manyheads.preprocessing.terms import Encoded, Finding, all_missing

_SAMPLE_ROWS = 100
_IMAGE_NAME = rf"(?i)\.({'|'.join(suffix[1:] for suffix in IMAGE_SUFFIXES)})$"
# As Python and NumPy print a list of numbers, and so as a CSV file holds one.
_NUMBER, _WRAPPING = r"[-+]?(\d+\.?\d*|\.\d+|nan|inf)([eE][-+]?\d+)?", r"np\.\w+\(|[\[\]()]"
_PRINTED_VECTOR = rf"^[\[(]\s*(((np\.\w+\()?{_NUMBER}\)?|\.\.\.)[,\s]*){{2,}}[\])]$"


@dataclass(frozen=True)
class Vector:
    """A list of numbers in each cell, such as an embedding, used as it is."""

    has_telling_names: ClassVar[bool] = False
    name: str
    width: int
    kind: str = "vector"

    @property
    def feature_names(self) -> list[str]:
        return [f"{self.name}[{index}]" for index in range(self.width)]

    def drift(self, then: Profile, now: Profile) -> str | None:
        return drift_of_a_vector(then, now)

    def encode(self, column: Column) -> Encoded:
        vectors = np.zeros((len(column), self.width), dtype=np.float32)
        lists = _lists_in(column)
        lengths, is_given = pc.list_value_length(lists).fill_null(self.width).to_numpy(), as_array(lists.is_valid())
        if (wrong := lengths != self.width).any():
            row = int(wrong.argmax())
            raise InputError(f"{column.place(row)}: the vector has {lengths[row]} numbers, not {self.width}.")
        vectors[is_given] = as_array(lists.flatten()).reshape(-1, self.width)
        if (wrong := ~np.isfinite(vectors).all(1)).any():
            raise InputError(f"{column.place(int(wrong.argmax()))}: the vector holds NaN or infinity. Mend or drop it.")
        return Encoded(vectors, [all_missing(column, ~is_given, is_usual=True)])


@dataclass(frozen=True)
class Embedded(Vector):
    """Its kind is "text" or "image"."""

    encoder: Any = field(default=None, compare=False, repr=False)  # which is saved apart

    def items(self, column: Column) -> list[Any]:
        """What the encoder reads of each cell; None for an empty one."""
        return image_paths(column) if self.kind == "image" else [text or None for text in text_of(column).to_pylist()]

    def encode(self, column: Column) -> Encoded:
        vectors, items = np.zeros((len(column), self.width), dtype=np.float32), self.items(column)
        is_given, is_cut = np.array([item is not None for item in items], dtype=bool), np.zeros(len(items), dtype=bool)
        if filled := [item for item in items if item is not None]:
            vectors[is_given] = self.encoder.embed(filled)
        if self.kind == "image":
            return Encoded(vectors, [Finding(column, ~is_given, "names no image", "It adds nothing to a score.")])
        is_cut[is_given] = self.encoder.are_too_long(filled)
        cut = f"is a text of over {self.encoder.max_tokens:,} tokens", "Such a text is cut short there."
        return Encoded(vectors, [Finding(column, is_cut, *cut), all_missing(column, ~is_given, is_usual=True)])


def vector_width(column: Column) -> int:
    """0 unless it is a column of lists of numbers. Printed ones that repeat, as the bins (0, 10] do, are names."""
    if is_text(column.cells):
        column = column.subset(np.flatnonzero(is_filled(column))[:_SAMPLE_ROWS])
        are_printed = matches(text_of(column), _PRINTED_VECTOR)
        if 2 * len(column.cells.filter(are_printed).unique()) <= len(column):
            return 0
        column = column.subset(np.flatnonzero(are_printed))
    elif not (is_lists(column.cells) and is_numeric(column.cells.values)):
        return 0
    lengths = pc.list_value_length(_lists_in(column)).drop_null()
    width, count = pc.mode(lengths)[0].as_py().values() if len(lengths) else (0, 0)
    return width if count > 0.9 * len(lengths) or is_lists(column.cells) else 0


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


def _lists_in(column: Column) -> Any:
    if is_lists(column.cells) and is_numeric(column.cells.values):
        return column.cells
    text, indices = spellings(column)
    if (is_stray := ~matches(text, f"{_PRINTED_VECTOR}|^$")[indices]).any():
        raise InputError(column.complaint(is_stray, "is no vector, as the other cells are. Mend or empty it."))
    if (is_cut := matches(text, r"\.\.\.")[indices]).any():
        raise InputError(column.complaint(is_cut, "is a vector that was printed only in part. Save it as Parquet."))
    bare = pc.utf8_trim(pc.replace_substring_regex(text, _WRAPPING, ""), ", \t\r\n")
    lists = pc.split_pattern_regex(pc.if_else(pc.equal(text, ""), None, bare), r"[,\s]+")
    return lists.cast(pa.list_(pa.float32())).take(indices)


def _paths(column: Column) -> list[Path | None]:
    """From the table's own folder or, if nothing is there, from the working directory."""
    spelled, indices = spellings(column)
    is_missing = matches(spelled, "^$")[indices]
    paths: list[Path | None] = []
    for cell, line, missing in zip(text_of(column).to_pylist(), column.lines, is_missing, strict=True):
        names = (cell, cell.replace("\\", "/"))  # as Windows writes it
        places = [folder / name for folder in (column.source.part(line).folder, Path()) for name in names]
        paths.append(None if missing else next(filter(os.path.isfile, places), places[0]))
    return paths
