"""MNIST, from a folder of IDX files or from a copy that is downloaded once into the user's cache."""

import gzip
import hashlib
import http.client
import math
import struct
import urllib.request
import zlib
from pathlib import Path

import torch
from torch import Tensor

from manyheads._utils.atomic import atomically
from manyheads.data.dataset import Dataset, Split
from manyheads.errors import InputError
from manyheads.preprocessing.inputs import PixelInputs

MIRROR = "https://ossci-datasets.s3.amazonaws.com/mnist"
# Of the unpacked bytes, because copies that were zipped again differ in their packed ones.
CHECKSUMS = {
    "train-images-idx3-ubyte": "6bbc9ace898e44ae57da46a324031adb",
    "train-labels-idx1-ubyte": "a25bea736e30d166cdddb491f175f624",
    "t10k-images-idx3-ubyte": "2646ac647ad5339dbf082846283269ea",
    "t10k-labels-idx1-ubyte": "27ae3e4e09519cfbb04c329615203637",
}
TAGS = {"even": (0, 2, 4, 6, 8), "five or more": (5, 6, 7, 8, 9), "has a loop": (0, 6, 8, 9)}
_BROKEN_GZIP = (OSError, EOFError, zlib.error)


def mnist(root: str | None = None, multilabel: bool = False) -> Dataset:
    """60,000 training and 10,000 test digits, as rows of 784 pixels from 0 to 1.

    Args:
        root: A folder of the four IDX files. By default they are downloaded once into the user's cache.
        multilabel: Whether each digit has the tags even, five or more, and has a loop, in place of its class.

    Examples:
        >>> from manyheads.data import mnist
        >>> mnist().train.features.shape  # doctest: +SKIP
        torch.Size([60000, 784])
    """
    from platformdirs import user_cache_path  # which the core does without

    folder = Path(root).expanduser() if root else download(user_cache_path("manyheads") / "mnist")
    files = {name: _find(folder, name) for name in CHECKSUMS}
    if missing := [name for name, path in files.items() if path is None]:
        raise InputError(f"{folder} lacks {', '.join(missing)}. {_where_to_put(folder)}")
    train_images, train_digits, test_images, test_digits = (
        read_idx(path, 3 if "images" in name else 1) for name, path in files.items() if path
    )
    inputs = PixelInputs(list(train_images.shape[1:]))
    tags = torch.tensor([[digit in digits for digits in TAGS.values()] for digit in range(10)])

    def split(images: Tensor, digits: Tensor) -> Split:
        if len(digits) and digits.max() > 9:
            raise InputError(f"{folder} holds the label {int(digits.max())}; data=mnist reads the digits 0 to 9.")
        return Split(inputs.encode(images).table, tags[digits.long()] if multilabel else digits)

    classes = list(TAGS) if multilabel else [str(digit) for digit in range(10)]
    return Dataset(
        classes, split(train_images, train_digits), test=split(test_images, test_digits), name="MNIST", inputs=inputs
    )


def read_idx(path: Path, dimensions: int) -> Tensor:
    """An IDX file of bytes, zipped or not."""
    content, start = path.read_bytes(), 4 + 4 * dimensions
    try:
        content = gzip.decompress(content) if content.startswith(b"\x1f\x8b") else content
    except _BROKEN_GZIP as error:
        raise InputError(f"{path} is damaged or cut short ({error}). Delete it and fetch it again.") from error
    if len(content) <= start or content[:4] != bytes([0, 0, 8, dimensions]):
        raise InputError(f"{path} is not an IDX file of bytes with {dimensions} dimensions. Fetch it again.")
    shape = struct.unpack(f">{dimensions}I", content[4:start])
    if len(content) - start != math.prod(shape):
        raise InputError(
            f"{path} is cut short or damaged: it promises {math.prod(shape):,} values and holds "
            f"{len(content) - start:,}. Delete it and fetch it again."
        )
    return torch.frombuffer(bytearray(content), dtype=torch.uint8, offset=start).view(shape)


def download(folder: Path) -> Path:
    """Fetch the files that the folder lacks. One that is cut short or altered is never stored."""
    for name, checksum in CHECKSUMS.items():
        if _find(folder, name):
            continue
        address = f"{MIRROR}/{name}.gz"
        try:
            with urllib.request.urlopen(address, timeout=30) as response:
                packed = response.read()
            found = hashlib.md5(gzip.decompress(packed), usedforsecurity=False).hexdigest()
        except (*_BROKEN_GZIP, http.client.HTTPException) as error:
            raise InputError(f"could not download {address} ({error}). {_where_to_put(folder)}") from error
        if found != checksum:
            raise InputError(f"{address} has checksum {found}, not {checksum}. {_where_to_put(folder)}")
        with atomically(folder / f"{name}.gz") as draft:
            draft.write_bytes(packed)
    return folder


def _find(folder: Path, name: str) -> Path | None:
    places = (folder, folder / "raw", folder / "MNIST" / "raw")  # the last two are torchvision's
    spellings = (name, f"{name}.gz", name.replace("-idx", ".idx"))
    return next((place / file for place in places for file in spellings if (place / file).is_file()), None)


def _where_to_put(folder: Path) -> str:
    names = ", ".join(f"{name}.gz" for name in CHECKSUMS)
    return f"Put {names} (from {MIRROR}, zipped or not) in {folder}, or set data.root to a folder that has them."
