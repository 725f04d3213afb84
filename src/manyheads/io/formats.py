"""Which reader a file needs, opening it through its compression, and what the user says of it."""

import bz2
import gzip
import lzma
import os
import re
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, Literal

from manyheads._utils.keys import TEXT, Keys, key
from manyheads.errors import InputError, cause_of

_SEPARATOR_NAMES = {"tab": "\t", r"\t": "\t", "space": " "}
_OPENERS: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
IMAGE_SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".avif", ".ppm", ".pgm")
_FORMATS = {
    "images": IMAGE_SUFFIXES,
    "delimited": (".csv", ".tsv", ".tab"),
    "JSON Lines": (".jsonl", ".ndjson"),
    "Parquet": (".parquet", ".pq"),
    "spreadsheet": (".xlsx", ".xlsm", ".xls", ".ods"),
    "npz": (".npz",),
    "npy": (".npy",),
    "safetensors": (".safetensors",),
    "libsvm": (".svm", ".libsvm", ".svmlight"),
    "unread": (".pkl", ".pickle", ".pt", ".pth", ".joblib", ".json", ".zip", ".h5", ".feather", ".arrow"),
}
TABLE_FORMATS = ("delimited", "JSON Lines", "Parquet", "spreadsheet", "images")
_LIBSVM_LINE = re.compile(rb"[-+\d.,e]*([ \t]+(qid|\d+):[-+\d.eE]+)+\s*(#.*)?$")
_UNREAD_TEXT = {"ARFF": rb"(?im)^@(relation|attribute)\s", "fastText": rb"\A(\xef\xbb\xbf)?__label__"}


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


def existing_file(name: str) -> Path:
    """Or a folder, of images or of Parquet files."""
    path = Path(name).expanduser()
    if not os.path.exists(path):
        raise InputError(f"there is no file {path!s:.200}.")
    if not path.is_dir() and not path.stat().st_size:
        raise InputError(f"{path} is empty.")
    return path


def is_table_name(name: str | os.PathLike[str]) -> bool:
    suffixes = (*_OPENERS, *(suffix for kind in TABLE_FORMATS if kind != "images" for suffix in _FORMATS[kind]))
    return os.fspath(name).lower().endswith(suffixes)


def format_of(path: Path) -> str:
    """By the extension. Text with none that we know is LIBSVM if it looks so, and otherwise a table."""
    if path.is_dir():
        suffixes = {Path(name).suffix.lower() for _, _, names in os.walk(path) for name in names}
        return "Parquet" if suffixes & {*_FORMATS["Parquet"]} and not suffixes & {*IMAGE_SUFFIXES} else "images"
    suffix = (path.with_suffix("") if path.suffix.lower() in _OPENERS else path).suffix.lower()
    known = next((name for name, own in _FORMATS.items() if suffix in own), None)
    remedy = "Save it as CSV, JSON Lines (.jsonl), Parquet, xlsx, npz, npy or safetensors."
    if known == "unread":
        raise InputError(f"{path}: {suffix} files are not read. {remedy}")
    if known not in (None, "delimited"):
        return known
    with reading(path, "text"), open_bytes(path) as stream:
        start = stream.read(2**20)
    for name, mark in _UNREAD_TEXT.items():
        if re.search(mark, start) and (known is None or name == "fastText" or re.search(rb"(?im)^@data\s", start)):
            raise InputError(f"{path} is in the {name} format, which is not read. {remedy}")
    return known or ("libsvm" if any(map(_LIBSVM_LINE.match, start.splitlines()[:20])) else "delimited")


def open_bytes(path: Path) -> IO[bytes]:
    return _OPENERS.get(path.suffix.lower(), open)(path, "rb")


@contextmanager
def reading(path: Path, what: str, *errors: type[Exception]) -> Iterator[None]:
    """Turn a reader's own complaints into ours."""
    complaints: tuple[type[Exception], ...]
    complaints = (OSError, EOFError, ValueError, zlib.error, lzma.LZMAError, zipfile.BadZipFile, *errors)
    try:
        yield
    except InputError:
        raise
    except complaints as error:
        raise InputError(
            f"{path} cannot be read as {what} ({cause_of(error)}). Check that it is whole, or save it again."
        ) from error
