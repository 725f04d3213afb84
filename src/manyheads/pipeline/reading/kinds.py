"""Whether a file is of the kind that a model reads."""

from pathlib import Path

from manyheads.errors import InputError
from manyheads.io.formats import TABLE_FORMATS, format_of
from manyheads.model import Model
from manyheads.preprocessing.schema import Schema


def check_the_kind(source: Path, model: Model) -> None:
    if (is_table := format_of(source) in TABLE_FORMATS) != isinstance(model.inputs, Schema):
        kind = "an array (npz, npy, safetensors or LIBSVM)" if is_table else "a table (CSV, Parquet or xlsx)"
        raise InputError(f"this model was trained on {kind}, and {source} is not one. Give the input in that form.")
