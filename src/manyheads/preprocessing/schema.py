"""What training understood of a table. It is saved with the model, and is all that later reading uses."""

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, field, fields, replace
from itertools import accumulate
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
from scipy import sparse

from manyheads.errors import InputError, listed
from manyheads.io.cells import Findings
from manyheads.io.dialect import DecimalMarks
from manyheads.io.formats import existing_file
from manyheads.io.options import ParseOptions
from manyheads.io.table import Table
from manyheads.matrix import Matrix
from manyheads.preprocessing.columns import Categories, ColumnEncoder, Date, Duration, Number, Vector
from manyheads.preprocessing.embedded import Embedded, EmbeddedImage, EmbeddedText
from manyheads.preprocessing.inference import EncoderFor, infer_feature
from manyheads.preprocessing.inputs import PLAIN_BLOCK, Inputs
from manyheads.preprocessing.layout import Layout, without_empty_rows
from manyheads.preprocessing.profile import Profile
from manyheads.preprocessing.words import Words

_KINDS: dict[str, Any] = {
    kind.kind: kind for kind in (Number, Date, Duration, Categories, Vector, Words, EmbeddedText, EmbeddedImage)
}
_MOST_DENSE_CATEGORIES = 256


@dataclass(frozen=True)
class Schema(Inputs):
    kind: ClassVar[str] = "table"
    columns: list[ColumnEncoder]  # in the order of their features
    layout: Layout
    profile: Profile | None = field(default=None, compare=False)  # of the training rows; format 1 has none

    @classmethod
    def infer(
        cls, table: Table, asked: dict[str, str | None], targets: Sequence[str], encoder_for: EncoderFor
    ) -> tuple["Schema", dict[str, str]]:
        """From the training rows: the schema of the `asked` columns, and what became of each."""
        source, marks = table.source, DecimalMarks(table)
        verdicts = {
            name: infer_feature(table.column(index), marks, asked[name], encoder_for)
            for name, index in zip(asked, table.find(list(asked)), strict=True)
        }
        outcomes = {name: outcome for name, (_, outcome) in verdicts.items()}
        if not (columns := [encoder for encoder, _ in verdicts.values() if encoder]):
            reasons = listed([f"{name}: {outcome}" for name, outcome in outcomes.items()]) or "there is only the target"
            raise InputError(
                f"{source.name} has no column that can be a feature ({reasons}). "
                f"Name a column of text with {source.key('text')}, or the columns to use with {source.key('columns')}."
            )
        layout = Layout(source.has_header, source.separator, source.options.encoding, table.names, list(targets))
        return cls(columns, layout), outcomes

    @classmethod
    def from_json(
        cls, pretrained: dict[str, Any], columns: list[dict[str, Any]], layout: Any = None, profile: Any = None
    ) -> "Schema":
        encoders = []
        for column in columns:
            pairs = {name: tuple(column[name]) for name in ("bounds", "seen") if column.get(name)}
            kind = _KINDS[column["kind"]]
            network = {"encoder": pretrained[column["kind"]]} if issubclass(kind, Embedded) else {}
            encoders.append(kind(**column | pairs | network))
        return cls(encoders, Layout(**layout or {}), profile and Profile.from_json(**profile))

    def to_json(self) -> dict[str, Any]:
        encoders: list[Any] = self.columns
        columns = [{one.name: getattr(own, one.name) for one in fields(own) if one.compare} for own in encoders]
        profile = self.profile and self.profile.to_json()
        return {"kind": self.kind, "columns": columns, "layout": asdict(self.layout), "profile": profile}

    @property
    def encoders(self) -> dict[str, Any]:
        return {column.kind: column.encoder for column in self.columns if isinstance(column, Embedded)}

    def spans(self) -> list[tuple[ColumnEncoder, slice]]:
        """Each column with its features."""
        ends = accumulate(column.width for column in self.columns)
        return [(column, slice(end - column.width, end)) for column, end in zip(self.columns, ends, strict=True)]

    def blocks(self) -> dict[str, list[int]]:
        """The features of each text, image and vector, and then those of all other columns together."""
        blocks = {}
        plain: list[int] = []
        for column, span in self.spans():
            if isinstance(column, Vector | Words):
                blocks[column.name] = list(range(span.start, span.stop))
            else:
                plain += range(span.start, span.stop)
        return blocks | ({PLAIN_BLOCK: plain} if plain else {})

    @property
    def names(self) -> list[str]:
        return [encoder.name for encoder in self.columns]

    @property
    def width(self) -> int:
        return sum(encoder.width for encoder in self.columns)

    @property
    def feature_names(self) -> list[str]:
        return [name for encoder in self.columns for name in encoder.feature_names]

    @property
    def has_profile(self) -> bool:
        return self.profile is not None

    def with_profile(self, training: Matrix) -> Self:
        return replace(self, profile=Profile.of(training))

    def moved_columns(self, profile: Profile) -> dict[str, str]:
        if self.profile is None:
            return {}
        moved = {column.name: column.to_device(self.profile[span], profile[span]) for column, span in self.spans()}
        return {name: words for name, words in moved.items() if words}

    def encode(self, rows: Any) -> Matrix:
        """A DataFrame or the like, or a file's path. An array's columns are in the order of training."""
        ((features, _),) = self.encode_batches([self.table(rows)])
        return features

    def columns_of(self, rows: Any, name: str) -> list[Any]:
        return self.table(rows).columns([name])

    def table(self, rows: Any) -> Table:
        if isinstance(rows, Table):
            return rows
        reads_one_column = len(self.columns) == 1 and isinstance(self.columns[0], Words | Embedded)
        if reads_one_column and isinstance(rows, str) and self.columns[0].kind != "image" and not os.path.exists(rows):
            raise InputError(f"there is no file {rows!r:.60}. If that is a text to classify, give it in a list.")
        if reads_one_column and getattr(rows, "ndim", None) == 1 and self.names[0] not in getattr(rows, "index", ()):
            rows = list(rows)  # a Series is otherwise one row
        if isinstance(rows, str | os.PathLike):
            return Table.joined(list(self.read(existing_file(os.fspath(rows)), ParseOptions())))
        return self.layout.table_of(rows, self.names)

    def read(self, path: Path, options: ParseOptions, others: Sequence[str] = ()) -> Iterator[Table]:
        """A file's rows in batches. It must have the `others` as well as the features."""
        tables = self.layout.read(path, options, self.columns, others)
        return (without_empty_rows(table, len(self.columns)) for table in tables)

    def encode_batches(self, tables: Iterable[Table]) -> Iterator[tuple[Matrix, Table]]:
        """The batches of one file, each with its features. Odd cells are counted, and warned of at the end."""
        findings, encoders = Findings(), self.columns
        indices: list[int] = []
        for table in tables:
            if not indices:
                indices = table.find(self.names, "The model was trained with them, so add them; cells may be empty.")
                marks = DecimalMarks(table)
                is_alike = table.source.separator in (None, self.layout.separator)
                pairs = zip(self.columns, indices, strict=True)
                encoders = [encoder.for_file(table.column(index), marks, is_alike) for encoder, index in pairs]
            yield self._features(table, encoders, indices, findings), table
        findings.warn()

    def _features(self, table: Table, encoders: list[ColumnEncoder], indices: list[int], findings: Findings) -> Matrix:
        def parts() -> Iterator[Any]:
            for encoder, index in zip(encoders, indices, strict=True):
                encoded = encoder.encode(table.column(index))
                for finding in encoded.findings:
                    findings.add(finding)
                yield encoded.features

        mostly_zeros = sum(encoder.width for encoder in encoders if isinstance(encoder, Categories | Words))
        if mostly_zeros > _MOST_DENSE_CATEGORIES:
            features = sparse.hstack([sparse.csr_array(part, dtype=np.float32) for part in parts()], "csr")
        else:
            features, start = np.empty((len(table), self.width), dtype=np.float32), 0
            for part in parts():
                features[:, start : start + part.shape[1]] = part if isinstance(part, np.ndarray) else part.toarray()
                start += part.shape[1]
        findings.end_batch()
        return Matrix.of(features)
