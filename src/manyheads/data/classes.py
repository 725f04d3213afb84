"""The labels of several files, or of new rows, meet in one list of classes."""

import re
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from manyheads.data.labels import Labels, class_labels
from manyheads.data.tags import tag_labels
from manyheads.errors import DataWarning, InputError, listed
from manyheads.io.cells import folded, is_filled
from manyheads.io.table import Column

MAX_CLASSES = 200_000


def target_for(columns: Sequence[Column], classes: Sequence[Any], multilabel: bool) -> Tensor:
    """Class indices (N,) or booleans (N, K), for labels and the classes of a model."""
    if not multilabel and not (known := is_filled(columns[0])).all():
        raise InputError(f"{columns[0].place(int(known.argmin()))} has no label. Leave such rows out.")
    read = labels_for(columns, classes, multilabel, None)
    places = places_of(read, classes)
    if unknown := [name for name, place in zip(read.names, places, strict=True) if place < 0]:
        raise InputError(f"the labels {listed(unknown)} are not among the model's classes, {listed(classes)}.")
    return read.target(len(columns[0]), places, len(classes))


def labels_for(columns: Sequence[Column], classes: Sequence[Any], multilabel: bool, separator: str | None) -> Labels:
    """`separator` is that of the training file's tags, if it is known."""
    if not multilabel:
        if len(columns) > 1:
            raise InputError(f"the target names {len(columns)} columns, and this model picks one class; name one.")
        return class_labels(columns[0])
    return tag_labels(columns, separator or ("|" if any({",", ";"} & set(str(name)) for name in classes) else None))


def places_of(labels: Labels, classes: Sequence[Any]) -> np.ndarray:
    """Columns of zeros and ones must cover all of a model's labels, since an absent one is not known to be 0."""
    if labels.is_numbered and len(labels.names) == len(classes):
        return np.arange(len(classes))
    places = places_among(labels.names, classes)
    if labels.ordered and labels.rows is not None and (absent := sorted({*range(len(classes))} - {*places})):
        raise InputError(
            f"the target has no column for {listed([classes[place] for place in absent])}. Give one for each label."
        )
    return places


def places_among(names: Sequence[Any], classes: Sequence[Any]) -> np.ndarray:
    """The index of each name's class, which may be of another type or differ by a slip; -1 where there is none."""
    alike = {folded(str(name)): place for place, name in enumerate(classes)}
    places = alike | {str(name): place for place, name in enumerate(classes)}
    by_value = {name: place for place, name in enumerate(classes)}  # in which True is 1
    found = (places.get(str(name), places.get(folded(str(name)), by_value.get(name, -1))) for name in names)
    return np.fromiter(found, np.int64)


def unite(files: dict[str, Labels]) -> tuple[list[Any], list[np.ndarray]]:
    """One list of classes, led by the first file's, and for each file the place of each of its names there."""
    (first_file, first), *others = files.items()
    classes = list(first.names) if first.ordered else sorted(first.names, key=_natural)
    if len(classes) > MAX_CLASSES:
        raise InputError(f"{first_file} has {len(classes):,} classes; the limit is {MAX_CLASSES:,}. Check the target.")
    if len(set(classes)) < len(classes):
        raise InputError(f"{first_file} gives two classes the same name; make them differ.")
    alike = {folded(str(name)): name for name in classes}
    if twins := [f"{name} / {twin}" for name in classes if (twin := alike[folded(str(name))]) != name]:
        warnings.warn(f"labels that look alike are separate classes: {listed(twins)}.", DataWarning, stacklevel=2)
    for file, labels in others:
        places = places_among(labels.names, classes)
        new = [name for name, place in zip(labels.names, places, strict=True) if place < 0]
        if new and len(new) == len(labels.names):
            raise InputError(
                f"{file} has the labels {listed(new)}, and {first_file} has {listed(classes)}. Make them agree."
            )
        # A test label must not change the type in which the model answers.
        if new and not isinstance(classes[0], str) and type(new[0]) is not type(classes[0]):
            raise InputError(
                f"{file} has the label {new[0]!r}, and {first_file} has {listed(classes)}. Make them agree."
            )
        classes += [str(name) for name in new] if isinstance(classes[0], str) else new
    return classes, [places_among(labels.names, classes) for labels in files.values()]


def _natural(label: Any) -> tuple[float, list[str], str]:
    """Numbers by their value, then words alphabetically, with "class 2" before "class 10"."""
    name = str(label)
    value = float(label) if not isinstance(label, str) or re.fullmatch(r"[-+]?\d+(\.\d+)?", name) else np.inf
    return value, [part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", name.casefold())], name
