"""npz, npy, safetensors and LIBSVM files: whole for training, and in batches for prediction. Nothing is unpickled."""

import io
import json
import math
import re
import zipfile
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import IO, Any

import numpy as np
from safetensors import SafetensorError, safe_open

from manyheads._utils.matrix import rows_within, slices
from manyheads.errors import InputError, listed
from manyheads.io.formats import format_of, open_bytes, reading

_BATCH_NUMBERS = 2**20
_BATCH_LINES = 2**13
_ALWAYS_READ_WIDTH, _WIDTH_PER_ENTRY = 2**22 + 1, 10


def read_features(path: Path) -> Any:
    """A .npy file is memory-mapped."""
    if format_of(path) != "npy":
        return read_arrays(path, ["features"])["features"]
    with reading(path, "a .npy file"):
        return np.lib.format.open_memmap(path, mode="r")


def read_arrays(path: Path, required: list[str]) -> dict[str, Any]:
    """Of an archive: the `required` arrays, and "classes" if it is there."""
    kind = format_of(path)
    with reading(path, f"a .{kind} file", SafetensorError):
        if kind == "npz":
            with zipfile.ZipFile(path) as archive:
                names = _present(path, [name.removesuffix(".npy") for name in archive.namelist()], required)
                return {name: _whole_npy(archive.open(f"{name}.npy"), path, name) for name in names}
        with safe_open(path, "pt") as file:
            arrays = {name: file.get_tensor(name) for name in _present(path, file.keys(), required)}
            metadata = file.metadata() or {}
            return arrays | ({"classes": json.loads(metadata["classes"])} if "classes" in metadata else {})


def read_libsvm(path: Path) -> tuple[Any, Any]:
    """Sparse features with each index as it is written, and each row's list of labels."""
    with reading(path, "LIBSVM text", OverflowError), _open_libsvm(path) as stream:
        features, labels = _libsvm(stream)
    if features.shape[1] > max(_ALWAYS_READ_WIDTH, _WIDTH_PER_ENTRY * features.nnz):
        raise InputError(
            f"{path} has the feature index {features.shape[1] - 1:,} among only {features.nnz:,} entries, and each "
            f"index up to it would need its weights. Number the features without gaps, or below {_ALWAYS_READ_WIDTH:,}."
        )
    return features, labels


def from_first_index(features: Any, first_index: int, width: int, path: Path) -> Any:
    """LIBSVM columns as the model counts them. Those past its width were all 0 in training, and carry no weight."""
    if first_index and (features.indices == 0).any():
        raise InputError(f"{path} has a feature with index 0, but the training file counted from 1. Count alike.")
    features.resize(features.shape[0], width + first_index)
    return features[:, first_index:]


def feature_batches(path: Path, width: int) -> Iterator[Any]:
    kind = format_of(path)
    with reading(path, f"a {kind} file", SafetensorError):
        if kind == "npy":
            with path.open("rb") as stream:
                yield from _npy_batches(stream, path)
        elif kind == "npz":
            with zipfile.ZipFile(path) as archive:
                _present(path, [name.removesuffix(".npy") for name in archive.namelist()], ["features"])
                yield from _npy_batches(archive.open("features.npy"), path)
        else:
            with safe_open(path, "pt") as file:
                _present(path, file.keys(), ["features"])
                rows = (file.get_slice("features").get_shape() or [0])[0]
            for run in slices(rows, rows_within(_BATCH_NUMBERS, width)):
                with safe_open(path, "pt") as file:  # anew, so that the pages already read are let go
                    yield file.get_slice("features")[run].clone()


def libsvm_batches(path: Path, width: int, first_index: int) -> Iterator[tuple[Any, Any]]:
    """Features, and each row's list of labels."""
    with reading(path, "a libsvm file", OverflowError), _open_libsvm(path) as stream:
        while lines := b"".join(islice(stream, _BATCH_LINES)):
            features, labels = _libsvm(io.BytesIO(lines))
            yield from_first_index(features, first_index, width, path), labels


def _open_libsvm(path: Path) -> IO[bytes]:
    """Past a first line of three counts, of rows, features and labels, as extreme classification sets have."""
    stream = open_bytes(path)
    if not re.fullmatch(rb"\s*\d+\s+\d+\s+\d+\s*", stream.readline(100)):
        stream.seek(0)
    return stream


def _libsvm(stream: IO[bytes]) -> tuple[Any, Any]:
    from sklearn.datasets import load_svmlight_file

    return load_svmlight_file(stream, dtype=np.float32, multilabel=True, zero_based=True)


def _present(path: Path, names: list[str], required: list[str]) -> list[str]:
    if missing := [name for name in required if name not in names]:
        raise InputError(
            f"{path} has no array named {listed(missing)}; it has {listed(names)}. Save it with those names."
        )
    return [name for name in names if name in (*required, "classes")]


def _whole_npy(stream: IO[bytes], path: Path, name: str) -> np.ndarray:
    if _npy_header(stream)[2].hasobject:
        raise InputError(f"{path}: {name!r} is an array of Python objects, which is never unpickled. Save it as str.")
    stream.seek(0)
    return np.lib.format.read_array(stream, allow_pickle=False)


def _npy_header(stream: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype]:
    first_version = np.lib.format.read_magic(stream) == (1, 0)
    return (np.lib.format.read_array_header_1_0 if first_version else np.lib.format.read_array_header_2_0)(stream)


def _npy_batches(stream: IO[bytes], path: Path) -> Iterator[np.ndarray]:
    shape, by_column, dtype = _npy_header(stream)
    if by_column or dtype.hasobject or len(shape) < 2:  # its rows do not lie one after another
        stream.seek(0)
        yield _whole_npy(stream, path, "features")
        return
    width = math.prod(shape[1:])
    for run in slices(shape[0], rows_within(_BATCH_NUMBERS, width)):
        rows = run.stop - run.start
        yield np.frombuffer(stream.read(rows * width * dtype.itemsize), dtype).reshape(rows, *shape[1:])
