"""Multi-label targets: columns of yes and no, or one column with several tags in a cell."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow.compute as pc

from manyheads.data.labels import Labels, typed_names
from manyheads.errors import InputError
from manyheads.io.cells import distinct, folded, is_filled, is_lists, matches, text_of
from manyheads.io.table import Column, Source

_YES, _NO = ("1", "true", "yes", "y"), ("0", "false", "no", "n")


def tag_labels(columns: Sequence[Column], separator: str | None = None) -> Labels:
    """`separator` is the training file's, if it had one."""
    first = columns[0]
    if len(columns) == 1 and is_lists(first.cells):
        return _from_lists(first, separator)
    if len(columns) > 1 or _answers(first) <= {*_YES, *_NO}:
        rows, indices = np.stack([_is_yes(column) for column in columns], 1).nonzero()
        return Labels([column.name for column in columns], indices, rows, ordered=True)
    lists, separator = _split(text_of(first), separator)
    return _from_lists(replace(first, source=Source(first.source.name), cells=lists), separator)


def _from_lists(column: Column, separator: str | None) -> Labels:
    """Each row lists its tags, or has a 0 or 1 for every label."""
    rows = pc.list_parent_indices(column.cells).to_numpy()
    tags = replace(column, cells=column.cells.flatten(), lines=rows)
    widths = pc.list_value_length(column.cells).unique().to_pylist()
    if len(widths) == 1 and (widths[0] or 0) > 1 and _answers(tags) <= {"0", "1", "true", "false"}:
        rows, indices = _is_yes(tags).reshape(len(column), -1).nonzero()
        return Labels(list(range(widths[0])), indices, rows, ordered=True, is_numbered=True)
    is_named = is_filled(tags)
    names, indices = typed_names(replace(tags, cells=tags.cells.filter(is_named), lines=rows[is_named]))
    return Labels(names, indices, rows[is_named], separator=separator)


def _split(text: Any, separator: str | None) -> tuple[Any, str | None]:
    text = pc.replace_substring_regex(text, r"^set\(\)$", "")
    if matches(text, r"(?s)^([\[({].*[\])}])?$").all():  # as Python, NumPy or SQL print a collection
        text = pc.replace_substring_regex(text, r"^.\s*|\s*.$", "")
        has_no_commas = matches(text, r"^(\s*([\d.]+|True|False))*$")
        text = pc.if_else(has_no_commas, pc.replace_substring_regex(text, r"\s+", ","), text)
        text = pc.replace_substring_regex(pc.replace_substring_regex(text, r"""['"]\s+['"]""", ","), "['\"]", "")
        separator = ","
    separator = separator or next((mark for mark in "|;," if pc.any(pc.match_substring(text, mark)).as_py()), None)
    return pc.split_pattern(text, separator or "|"), separator


def _answers(column: Column) -> set[str]:
    return set(distinct(text_of(column), folded)[0])


def _is_yes(column: Column) -> np.ndarray:
    answers, indices = distinct(text_of(column), folded)
    if (unclear := ~np.isin(answers, _YES + _NO)[indices]).any():
        raise InputError(column.complaint(unclear, "is neither 0 nor 1, as a label column must be."))
    return np.isin(answers, _YES)[indices]
