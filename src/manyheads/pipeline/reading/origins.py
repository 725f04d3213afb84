"""Which row of the user's input a position stands for, and what that row holds."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from manyheads.io.cells import is_plain, text_of
from manyheads.io.table import LINES_PER_FILE, Table, loosely
from manyheads.preprocessing.inputs import Inputs

_MOST_SHOWN_COLUMNS = 24


@dataclass(frozen=True)
class Origins:
    """Of one input, which may be several files end to end. In every format, a file's rows count from 0."""

    files: list[str] = field(default_factory=list)  # if there are several
    starts: list[int] = field(default_factory=lambda: [0])  # the position of each file's row 0
    table: Table | None = None
    index: Any = None  # of a DataFrame
    ids: list[str] = field(default_factory=list)

    @property
    def has_telling_index(self) -> bool:
        """Whether that says more than the row's number."""
        return self.index is not None and not self.index.equals(pd.RangeIndex(len(self.index)))

    def for_model(self, inputs: Inputs) -> "Origins":
        """With the ids that the model knows of, and no more of the table than is shown."""
        table, layout = self.table, getattr(inputs, "layout", None)
        if table is None or layout is None:
            return self
        ids = table.find([name for name in layout.ids if table.has(name)])
        targets = set(map(loosely, layout.targets))
        others = [
            place
            for place, name in enumerate(table.names)
            if place not in ids and loosely(name) not in targets and is_plain(table.cells[place])
        ]
        kept = [*ids, *others[:_MOST_SHOWN_COLUMNS]]
        narrow = replace(
            table, names=[table.names[place] for place in kept], cells=[table.cells[place] for place in kept]
        )
        return replace(self, table=narrow, ids=narrow.names[: len(ids)])

    def places(self, positions: np.ndarray) -> dict[str, Any]:
        """The columns `file`, `row` and `line`, as far as they have a meaning."""
        file = np.searchsorted(self.starts, positions, "right") - 1
        columns = {"file": pa.array(self.files).take(file)} if self.files else {}
        columns["row"] = pa.array(positions - np.array(self.starts)[file])
        if self.table is not None:
            has_lines = np.array([part.has_lines for part in self.table.source.parts or [self.table.source]])
            if has_lines.any():
                columns["line"] = pa.array(self.table.lines[positions] % LINES_PER_FILE, mask=~has_lines[file])
        return columns

    def id_columns(self, positions: np.ndarray) -> dict[str, Any]:
        if self.table is None:
            return {}
        return {name: self.table.subset(positions).column(place).cells for place, name in enumerate(self.ids)}

    def where(self, position: int) -> str:
        """Such as "row 7 (line 9)". A DataFrame's row is called by its index."""
        place = {name: cells[0].as_py() for name, cells in self.places(np.array([position])).items()}
        row = f"row {place['row'] if self.index is None else self.index[position]}"
        line = f" (line {place['line']})" if place.get("line") else ""
        return f"{place['file']}, {row}{line}" if self.files else row + line

    def content(self, position: int) -> list[tuple[str, str]]:
        """The row's cells as text, under their names."""
        if self.table is None:
            return []
        row = self.table.subset(np.array([position]))
        return [(name, text_of(row.column(place))[0].as_py()) for place, name in enumerate(row.names)]
