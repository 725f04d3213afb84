"""Multi-label targets: columns of yes and no, or one column with several tags in a cell."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from manyheads.data.labels import Labels, typed_names
from manyheads.errors import InputError
from manyheads.io.cells import distinct, folded, is_filled, is_lists, is_numeric, matches, text_of
from manyheads.io.table import Column, Source

_PRINTED_COLLECTION = r"(?s)^([\[({].*[\])}]|set\(\))?$"  # as Python, NumPy, JSON or SQL print one
_PRINTED_TAG = re.compile(r"""'((?:\\.|[^'])*)'|"((?:\\.|[^"])*)"|([\d.]+(?=\s)|(?:True|False)(?=\s)|[^,\s][^,]*)""")
_YES, _NO = ("1", "true", "yes", "y"), ("0", "false", "no", "n")


def tag_labels(columns: Sequence[Column], separator: str | None = None) -> Labels:
    """`separator` is the training file's, if it had one."""
    first = columns[0]
    if len(columns) == 1 and pa.types.is_struct(first.cells.type):  # a dict in each row, such as spaCy's cats
        parts = zip(first.cells.type, first.cells.flatten(), strict=True)
        columns = [replace(first, name=key.name, cells=cells.cast(pa.string()).fill_null("0")) for key, cells in parts]
        first = columns[0]
    if len(columns) == 1 and is_lists(first.cells):
        return _from_lists(first, separator)
    if len(columns) > 1 or _answers(first) <= {*_YES, *_NO}:
        rows, indices = np.stack([_is_yes(column) for column in columns], 1).nonzero()
        return Labels([column.name for column in columns], indices, rows, ordered=True)
    lists, separator = _split(first, separator)
    return _from_lists(replace(first, source=Source(first.source.name), cells=lists), separator)


def _from_lists(column: Column, separator: str | None) -> Labels:
    """Each row lists its tags, or has a 0 or 1 for every label."""
    rows = pc.list_parent_indices(column.cells).to_numpy()
    tags = replace(column, cells=column.cells.flatten(), lines=rows, numbers=None)
    widths = pc.list_value_length(column.cells).unique().to_pylist()
    if len(widths) == 1 and (widths[0] or 0) > 1 and _answers(tags) <= {"0", "1", "true", "false"}:
        rows, indices = _is_yes(tags).reshape(len(column), -1).nonzero()
        return Labels(list(range(widths[0])), indices, rows, ordered=True, is_numbered=True)
    if pa.types.is_fixed_size_list(column.cells.type) and is_numeric(tags.cells):
        raise InputError(f"{column.source.name}: method=multilabel needs a 0 or 1 for each row and label of a matrix.")
    is_named = is_filled(tags)
    names, indices = typed_names(replace(tags, cells=tags.cells.filter(is_named), lines=rows[is_named]))
    return Labels(names, indices, rows[is_named], separator=separator)


def refuse_tags_parted_by_spaces(column: Column, labels: Labels) -> None:
    """They cannot be told from tags of several words."""
    is_unparted = not (labels.separator or labels.ordered or is_lists(column.cells))
    words = [word for name in labels.names for word in str(name).split()]
    if is_unparted and len(set(words)) < len(words):
        what = "could be one tag or several. Part tags with | or a comma, or give each row's as a list."
        raise InputError(column.complaint(matches(text_of(column), " "), what))


def _split(column: Column, separator: str | None) -> tuple[Any, str | None]:
    text = text_of(column)
    if matches(text, _PRINTED_COLLECTION).all():
        if (is_dict := matches(text, r"""(?s)^\{\s*['"].*['"]\s*:""")).any():
            raise InputError(column.complaint(is_dict, "is a dict in text. Give a list of tags, or a column for each."))
        cells, indices = distinct(text, lambda cell: "" if cell == "set()" else cell[1:-1])
        return pa.array(map(_printed_tags, cells), pa.list_(pa.string())).take(indices), ","
    separator = separator or next((mark for mark in "|;," if pc.any(pc.match_substring(text, mark)).as_py()), None)
    return pc.split_pattern(text, separator or "|"), separator


def _printed_tags(content: str) -> list[str]:
    tags = []
    for single, double, bare in _PRINTED_TAG.findall(content):
        with suppress(ValueError):
            double = json.loads(f'"{double}"')
        tags.append(single.replace("\\'", "'") or double or bare)
    return tags


def _answers(column: Column) -> set[str]:
    return set(distinct(text_of(column), folded)[0])


def _is_yes(column: Column) -> np.ndarray:
    answers, indices = distinct(text_of(column), folded)
    if (unclear := ~np.isin(answers, _YES + _NO)[indices]).any():
        raise InputError(column.complaint(unclear, "is neither 0 nor 1, as a label column must be."))
    return np.isin(answers, _YES)[indices]
