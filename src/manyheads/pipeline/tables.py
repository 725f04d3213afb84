"""The tables of a run: which of their columns are features, which rows are duplicates, and their schema."""

import hashlib
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from torch import Tensor

from manyheads._utils.keys import names_in
from manyheads._utils.matrix import Matrix
from manyheads.data.rows import Rows, times_of
from manyheads.data.splits import Repeats, equal_in_all_columns, has_fractions, row_hashes, sharing_content
from manyheads.errors import DataWarning, InputError, listed, warn
from manyheads.io.dialect import parse_tables
from manyheads.io.layout import Layout
from manyheads.io.table import Column, Table, is_filled, is_plain, matches, text_of
from manyheads.pipeline.settings import FileSettings
from manyheads.preprocessing.content import Vector, Words, image_hashes, vector_width
from manyheads.preprocessing.inference import (
    EncoderFor,
    Reading,
    durations_between,
    is_named_like_an_id,
    outcome_of,
    reading_of,
    terms_of,
)
from manyheads.preprocessing.schema import Schema


class Understood(NamedTuple):
    schema: Schema
    outcomes: dict[str, str]  # what became of each column, for the summary
    readings: dict[str, Reading]

    @property
    def identifiers(self) -> list[str]:
        return [name for name, reading in self.readings.items() if reading is Reading.IDENTIFIER]


class TrainingTable:
    """`tables` has the rows of each split that was given. Those of "train" are parsed, and the others wait for the
    schema, so that they steer nothing."""

    def __init__(self, files: dict[str, list[Rows]], settings: FileSettings, notes: list[str]) -> None:
        self._settings, first = settings, files["train"][0]
        tables, source = [rows.table for rows in files["train"]], first.table.source
        self._asked = _features(files["train"], settings, notes)
        self._ids = [first.table.names[place] for place in first.table.find(names_in(settings.id))]
        time = first.names.get("time", [])
        names = list(dict.fromkeys([*self._asked, *self._ids, *time]))
        verbatim = {name for name in names if self._asked.get(name, "text") in ("text", "categorical")}
        self.tables = {"train": parse_tables(tables, names, verbatim)}
        self.files = {split: [rows.table for rows in own] for split, own in files.items() if split != "train"}
        self.tables |= {
            split: parse_tables(own, own[0].present(names), set(names)) for split, own in self.files.items()
        }
        self.time = next(iter(time), None)
        self._readings = {
            one.name: reading_of(one, self._asked[one.name]) for one in self._columns(self.tables["train"])
        }

        separator = next(filter(None, (rows.tag_separator for rows in files["train"])), None)
        self._layout = Layout(
            source.has_header,
            self.tables["train"].source.separator,
            settings.encoding,
            first.table.names,
            first.names.get("target", []),
            separator,
            next(iter(first.names.get("weight", [])), None),
            group=next(iter(first.names.get("group", [])), None),
        )
        if self.time:
            self._warn_of_earlier_rows(max(rows.times.max() for rows in files["train"] if rows.times is not None))

    def duplicates(self, target: Tensor) -> list[Repeats | None]:
        """Keys that rows share if they are equal in all that is used, or in one text, image or vector."""
        table, content = self.tables["train"], (Reading.TEXT, Reading.IMAGE, Reading.VECTOR)
        used = {name: reading for name, reading in self._readings.items() if not reading.is_left_out}
        places = dict(zip(used, table.find(list(used)), strict=True))
        shared = {name: _keys(table.column(places[name]), used[name]) for name in used if used[name] in content}

        def keys_of(name: str) -> tuple[np.ndarray, bool]:
            column = table.column(places[name])
            is_measured = bool(
                column.quantities and column.quantities.kind == "number" and has_fractions(column.quantities.values)
            )
            return shared[name] if name in shared else _keys(column, used[name]), is_measured

        sharing = [sharing_content(own, is_filled(table.column(places[name]))) for name, own in shared.items()]
        return [equal_in_all_columns(map(keys_of, used), target), *sharing]

    def image_checksums(self) -> dict[str, str]:
        names = [name for name, reading in self._readings.items() if reading is Reading.IMAGE]
        return {
            f"{split}: {column.name}": hashlib.sha256(b"".join(image_hashes(column))).hexdigest()
            for split, table in self.tables.items()
            for column in table.columns(names)
        }

    def understand(self, training_rows: Table, encoder_for: EncoderFor) -> Understood:
        terms, outcomes, readings = [], {}, {}
        for column in self._columns(training_rows):
            readings[column.name] = reading = reading_of(column, self._asked[column.name])
            terms += (own := terms_of(column, reading, encoder_for))
            outcomes[column.name] = outcome_of(column, reading, own)
        terms += durations_between(
            training_rows.columns([term.name for term in terms if term.kind == "date"]), set(outcomes)
        )
        terms.sort(key=lambda term: isinstance(term, Vector | Words))
        key = self._settings.key
        if not terms:
            reasons = listed([f"{name}: {outcome}" for name, outcome in outcomes.items()]) or "there is only the target"
            raise InputError(
                f"{training_rows.source.name} has no column that can be a feature ({reasons}). "
                f"Name a column of text with {key('text')}, or the columns to use with {key('columns')}."
            )
        if numbers := [name for name, reading in readings.items() if reading is Reading.ROW_NUMBER]:
            what = f"{listed(numbers)} is left out as a row number, since it could give the label away"
            warn(DataWarning(f"{what}. If it is a feature, list it with the others in {key('columns')}."))
        repeated = [name for name in dict.fromkeys(term.name for term in terms) if is_named_like_an_id(name)]
        if repeated and self._settings.group is None and self._settings.time is None:
            what = f"{listed(repeated)} repeats, and is used. So the figures hold for new rows of the same ones"
            warn(DataWarning(f"{what}. If new rows will be of others, give {key('group', repeated[0])}."))
        ids = self._ids or _identifier(training_rows, readings)
        return Understood(Schema(terms, replace(self._layout, ids=ids)), outcomes, readings)

    def _columns(self, table: Table) -> Any:
        return map(table.column, table.find(list(self._asked)))

    def _warn_of_earlier_rows(self, latest: float) -> None:
        for table in (table for own in self.files.values() for table in own):
            with suppress(InputError):  # it need not have the column
                if earlier := int((times_of(table.columns(names_in(self.time))[0], table) < latest).sum()):
                    what = f"{earlier:,} rows of {table.source.name} are earlier than the last training row"
                    warn(DataWarning(f"{what}, in {self.time!r}. Their figures may be too good."))


def _features(files: list[Rows], settings: FileSettings, notes: list[str]) -> dict[str, str | None]:
    """The names of the features, each with what the user has said of it."""
    every = files[0].table
    for rows in files[1:]:
        known = set(every.present(rows.table.names))
        every = replace(every, names=[*every.names, *(name for name in rows.table.names if name not in known)])

    def named(key: str) -> set[str]:
        return {every.names[place] for place in every.find(names_in(getattr(settings, key)))}

    first, picked = files[0], named("columns")
    if unused := named("text") & {*first.names.get("target", [])}:
        raise InputError(f"{settings.key('text')} names the target, {listed([*unused])}. Name the texts to learn from.")
    if copies := _columns_given_as_values(first, settings):
        notes.append(f"Left out, as the target, weight, group or time: {listed(copies)}.")
    taken = {*copies, *named("id"), *(name for own in first.names.values() for name in own)}
    taken -= picked & {*first.names.get("time", [])}
    offered = [name for name in every.names if name not in taken and name not in set(every.source.index_names) - picked]
    dropped = named("drop")
    used = [name for name in offered if name not in dropped and (not picked or name in picked)]
    if len(used) < len(offered):
        notes.append(f"Left out, as asked: {listed(sorted(set(offered) - set(used), key=offered.index))}.")
    asked: dict[str, str | None] = dict.fromkeys(used, "picked" if picked else None)
    return asked | {name: key for key in ("categorical", "text") for name in named(key) if name in asked}


def _columns_given_as_values(rows: Rows, settings: FileSettings) -> list[str]:
    """A target that was taken out of the table, as table["kind"] or its values, is still in it."""
    table = rows.table
    own_names = getattr(settings.target, "columns", [getattr(settings.target, "name", None)])
    copies = [str(name) for name in own_names if name is not None and str(name) in table.names]
    for given in (column for role, own in rows.columns.items() if role not in rows.names for column in own):
        if is_plain(given.cells):
            # The first few cells tell most columns apart.
            first = np.arange(min(100, len(table)))
            start, expected = table.subset(first), text_of(given.subset(first))
            alike = [place for place in range(len(table.names)) if _has_text(start.column(place), expected)]
            copies += [table.names[place] for place in alike if _has_text(table.column(place), text_of(given))]
    return list(dict.fromkeys(copies))


def _has_text(column: Column, text: Any) -> bool:
    return is_plain(column.cells) and text_of(column).equals(text)


def _identifier(table: Table, readings: dict[str, Reading]) -> list[str]:
    """The first column that names the rows, unless its cells are phrases; or else that of the images."""
    images = [name for name, reading in readings.items() if reading is Reading.IMAGE]
    columns = table.columns([name for name, reading in readings.items() if reading.names_rows])
    return next(([column.name] for column in columns if not matches(text_of(column), r"\s").any()), images[:1])


def _keys(column: Column, reading: Reading) -> np.ndarray:
    """An integer for each cell, which equal cells share."""
    if reading is Reading.VECTOR:
        return row_hashes(Matrix.of(Vector(column.name, vector_width(column)).encode(column).features))
    if reading is Reading.QUANTITY and column.quantities:
        cells = pa.array(column.quantities.values)
    elif reading is Reading.IMAGE:  # the same picture may stand under two names
        cells = pa.array(image_hashes(column))
    else:
        cells = pc.utf8_lower(text_of(column))
    return cells.dictionary_encode().indices.to_numpy().astype(np.int64)
