"""What the user says of a file, where the file itself leaves it open."""

from dataclasses import dataclass
from typing import Literal

from manyheads._utils.keys import TEXT, Keys, key
from manyheads.errors import InputError

_SEPARATOR_NAMES = {"tab": "\t", r"\t": "\t", "space": " "}


@dataclass(frozen=True, kw_only=True)
class ParseOptions(Keys):
    header: bool | None = key(None, "whether a row names the columns; false numbers them from 1")
    separator: str | None = key(None, "between cells: one character, tab or space", TEXT)
    encoding: str | None = key(None, "of a text file, such as cp1252", TEXT)
    decimal: str | None = key(None, "the decimal mark: a point or a comma", TEXT)
    dates: Literal["day-first", "month-first"] | None = key(None, "day-first or month-first")

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "separator", _SEPARATOR_NAMES.get(self.separator or "", self.separator))
        if self.separator is not None and (len(self.separator) != 1 or self.separator in '"\r\n'):
            raise InputError(f"{self.key('separator')} is {self.separator!r}; give one character, tab or space.")
        if self.decimal not in (None, ".", ","):
            raise InputError(f"{self.key('decimal')} is {self.decimal!r}; give a point or a comma.")
        try:
            "".encode(self.encoding or "utf-8")
        except LookupError:
            message = f"{self.key('encoding')} is {self.encoding!r}; give one such as utf-8, cp1252 or gbk."
            raise InputError(message) from None
