"""Which columns of a training table are features."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from manyheads.data.duplicates import copies_in_columns, row_hashes, with_same_content
from manyheads.errors import InputError, listed
from manyheads.io.cells import is_plain, is_text, matches, text_of
from manyheads.io.frames import given_columns
from manyheads.io.numbers import plain_values
from manyheads.io.table import Column, Table
from manyheads.matrix import Matrix
from manyheads.pipeline.reading.labelled import Labelled, Roles, named, warn_of_a_sorted_file
from manyheads.pipeline.settings import FileSettings, names_in
from manyheads.preprocessing.columns import Vector, is_vectors
from manyheads.preprocessing.embedded import holds_images, image_hashes
from manyheads.preprocessing.inference import EncoderFor
from manyheads.preprocessing.inputs import Inputs
from manyheads.preprocessing.schema import Schema
from manyheads.preprocessing.words import is_prose

Learner = Callable[[Table], tuple[Inputs, dict[str, str]]]
_MOST_REPEATS = 10  # on average. Phrases that repeat more often are categories.


def feature_names(file: Labelled, roles: Roles, settings: FileSettings) -> list[str]:
    table, picked = file.features, names_in(settings.columns)
    taken = _columns_given_as_values(table, roles)
    if taken:
        file.notes.append(f"Left out, as the target, weight, group or time: {listed(taken)}.")
    asked_for = set(table.find(picked)) & set(table.find(named(roles.time)))
    others = set(range(len(table.names))) - set(table.find([*roles.names, *taken, *names_in(settings.id)])) | asked_for
    used = (others & set(table.find(picked)) if picked else others) - set(table.find(names_in(settings.drop)))
    if others - used:
        file.notes.append(f"Left out, as asked: {listed([table.names[index] for index in sorted(others - used)])}.")
    return [table.names[index] for index in sorted(used)]


def _columns_given_as_values(table: Table, roles: Roles) -> list[str]:
    """A target that was taken out of the table, as table["kind"] or its values, is still in it."""
    own_names = getattr(roles.target, "columns", [getattr(roles.target, "name", None)])
    taken = [str(name) for name in own_names if name is not None and str(name) in table.names]
    values = [role for role in roles.given if not named(role)]
    for given in (column for role in values for column in given_columns(role, "") if is_plain(column.cells)):
        for name, cells in zip(table.names, table.cells, strict=True):
            own = replace(given, cells=cells)
            # The first few cells tell most columns apart.
            if is_plain(cells) and all(_text(own, rows).equals(_text(given, rows)) for rows in (100, None)):
                taken.append(name)
    return list(dict.fromkeys(taken))


def _text(column: Column, rows: int | None) -> Any:
    text = text_of(replace(column, cells=column.cells[:rows]))
    return text.combine_chunks() if isinstance(text, pa.ChunkedArray) else text


def schema_learner(
    file: Labelled, names: list[str], roles: Roles, settings: FileSettings, encoder_for: EncoderFor
) -> Learner:
    """The schema waits until the test rows have been held out."""
    whole = file.features
    targets = [column.name for column in whole.columns(named(roles.target))]
    asked: dict[str, str | None] = dict.fromkeys(names, "picked" if settings.columns is not None else None)
    if unused := [column.name for column in whole.columns(names_in(settings.text)) if column.name in targets]:
        raise InputError(f"data.text names the target, {listed(unused)}. Name the columns of text to learn from.")
    for kind in ("categorical", "text"):
        asked |= {
            whole.names[index]: kind
            for index in whole.find(names_in(getattr(settings, kind)))
            if whole.names[index] in asked
        }

    def learn(training_rows: Table) -> tuple[Inputs, dict[str, str]]:
        schema, outcomes = Schema.infer(training_rows, asked, targets, encoder_for)
        warn_of_a_sorted_file(whole, file.labels, schema)
        ids = [column.name for column in whole.columns(names_in(settings.id))] or _identifier(whole, schema, outcomes)
        weight = next(iter(named(roles.weight)), None)
        layout = replace(schema.layout, tag_separator=file.labels.separator, weight=weight, ids=ids)
        return replace(schema, layout=layout), outcomes

    return learn


def _identifier(table: Table, schema: Schema, outcomes: dict[str, str]) -> list[str]:
    """The first column that was left out as one, unless its cells are phrases; or else that of the images."""
    images = [column.name for column in schema.columns if column.kind == "image"]
    names = [name for name, outcome in outcomes.items() if outcome.startswith("left out: an identifier")]
    columns = map(table.column, table.find(names))
    return next(([column.name] for column in columns if not matches(text_of(column), r"\s").any()), images[:1])


def copies_in_table(table: Table, names: list[str], settings: FileSettings) -> np.ndarray | None:
    """A number for each row that copies share, or None if there are none."""
    places, texts = table.find(names), table.find(names_in(settings.text))
    categories = table.find(names_in(settings.categorical))
    content = {
        place: codes
        for place in places
        if place not in categories and (codes := _content_codes(table.column(place), place in texts)) is not None
    }
    comparable = (place for place in places if place in content or is_plain(table.cells[place]))
    codes_of_all = (content[place] if place in content else _cell_codes(table.column(place)) for place in comparable)
    return with_same_content(copies_in_columns(codes_of_all, len(table)), content.values())


def _content_codes(column: Column, is_named_as_text: bool) -> np.ndarray | None:
    """Of vectors, images or free text: a number for each cell that equal cells share."""
    if is_vectors(column) and (first := column.cells.drop_null()[:1].flatten()):
        vectors = Matrix.of(Vector(column.name, len(first)).encode(column).features)
        return np.unique(row_hashes(vectors), return_inverse=True)[1]
    if not is_text(column.cells):
        return None
    if holds_images(column):  # the same picture may stand under two names
        return np.unique(np.array(image_hashes(column)), return_inverse=True)[1]
    if is_named_as_text or (is_prose(column) and len(column.cells.unique()) > len(column) / _MOST_REPEATS):
        return pc.utf8_lower(text_of(column)).dictionary_encode().indices.to_numpy()
    return None


def _cell_codes(column: Column) -> np.ndarray:
    numbers = plain_values(column.cells, whole=False)  # which may be spelled in several ways
    return (text_of(column) if numbers is None else pa.array(numbers)).dictionary_encode().indices.to_numpy()
