"""The labels of several files, or of new rows, meet in one list of classes."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from manyheads.data.labels import Labels, class_labels
from manyheads.data.tags import tag_labels
from manyheads.errors import DataWarning, InputError, listed, warn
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


def unite(training: dict[str, Labels], others: dict[str, Labels]) -> list[Any]:
    """The classes of all files. Those of training come first, as `np.unique` orders them unless a file has an order."""
    (first_file, first), *later = training.items()
    classes = list(first.names)
    if len(set(classes)) < len(classes):
        raise InputError(f"{first_file} gives two classes the same name; make them differ.")
    for file, labels in later:
        classes += _new_classes(file, labels, classes)
    classes = classes if first.ordered else sorted(classes)
    if len(classes) > MAX_CLASSES:
        raise InputError(f"{first_file} has {len(classes):,} classes; the limit is {MAX_CLASSES:,}. Check the target.")
    alike = {folded(str(name)): name for name in classes}
    if twins := [f"{name} / {twin}" for name in classes if (twin := alike[folded(str(name))]) != name]:
        warn(DataWarning(f"labels that look alike are separate classes: {listed(twins)}."))
    for file, labels in others.items():
        if labels.names and (places_among(labels.names, classes) < 0).all():
            raise _disagreement(file, labels.names, classes)
        classes += _new_classes(file, labels, classes)
    return classes


def _new_classes(file: str, labels: Labels, classes: list[Any]) -> list[Any]:
    """In the type of the others, which is that in which the model answers."""
    new = [name for name, place in zip(labels.names, places_among(labels.names, classes), strict=True) if place < 0]
    if classes and isinstance(classes[0], str):
        return list(map(str, new))
    if new and classes and type(new[0]) is not type(classes[0]):
        raise _disagreement(file, new, classes)
    return new


def _disagreement(file: str, names: list[Any], classes: list[Any]) -> InputError:
    return InputError(f"{file} has the labels {listed(names)}, and training has {listed(classes)}. Make them agree.")
