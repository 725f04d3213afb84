"""Image files, and a folder of them as a table."""

import hashlib
import os
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from manyheads._utils.matrix import slices
from manyheads.errors import InputError, listed
from manyheads.io.formats import IMAGE_SUFFIXES, reading
from manyheads.io.table import Source, Table

IMAGE, LABEL = "image", "label"  # the columns of a folder
MOST_PIXELS = 2**27
# Pillow's others include one that runs a program.
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "AVIF", "PPM")
_DRAFT_SIDE = 1024  # a large JPEG is decoded at a fraction of its size, but no smaller than this
_LONGEST_SHAPE = 20  # times the shorter side, which an encoder may scale up
_BATCH_ROWS = 1024
_SPLITS = {"test", "testing", "val", "validation"}
_SPLITS_OR_CLASSES = {"train", "training", "valid", "dev"}
_FEWEST_GREYS = 16


def read_image(path: Path) -> Any:
    """In RGB and upright, with white behind what is transparent."""
    from PIL import Image, ImageOps

    too_large = f"{path} has over {MOST_PIXELS:,} pixels. Scale it down."
    try:
        with reading(path, "an image", SyntaxError), Image.open(path, formats=_FORMATS) as file:
            if file.width * file.height > MOST_PIXELS:
                raise InputError(too_large)
            file.draft(None, (_DRAFT_SIDE, _DRAFT_SIDE))
            image = _in_eight_bits(ImageOps.exif_transpose(file), path)
    except Image.DecompressionBombError:
        raise InputError(too_large) from None
    if max(image.size) > _LONGEST_SHAPE * min(image.size):
        image = ImageOps.fit(image, tuple(min(side, _LONGEST_SHAPE * min(image.size)) for side in image.size))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def content_hash(path: Path) -> bytes:
    with reading(path, "an image"), path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").digest()


def read_image_folder(path: Path, source: Source) -> Iterator[Table]:
    """Each image's path and, as its label, the folder directly under `path` that holds it. Or just one file."""
    files = list(_visible_files(path)) if path.is_dir() else [(path, "")]
    others = Counter(file.suffix.lower() or file.name for file, _ in files if file.suffix.lower() not in IMAGE_SUFFIXES)
    images = [(file, label) for file, label in files if file.suffix.lower() in IMAGE_SUFFIXES]
    if not images:
        raise InputError(f"{path} is a folder with no images; give a file, or a folder of {', '.join(IMAGE_SUFFIXES)}.")
    source = replace(source, unit="image", folder=Path())
    if others:
        source = source.noting(
            f"Passed over {others.total():,} files that are not read as images: {listed(list(others))}."
        )
    for run in slices(len(images), _BATCH_ROWS):
        cells = [pa.array(map(_as_text, column), pa.string()) for column in zip(*images[run], strict=True)]
        rows = np.arange(run.start, run.stop)
        yield Table(source, [IMAGE, LABEL], cells, rows, rows)


def refuse_folders_of_splits(path: Path, source: Source) -> None:
    def is_a_split(folder: Path) -> bool:
        name = folder.name.casefold()
        return (name in _SPLITS and folder.is_dir()) or (name in _SPLITS_OR_CLASSES and _has_folders(folder))

    if names := [one.name for one in sorted(path.iterdir()) if is_a_split(one)]:
        raise InputError(
            f"{path} holds {listed(names)}, which seem to be splits and not classes. Give each split's own folder as "
            f"{source.key('path')}, {source.key('val_path')} and {source.key('test_path')}, or rename the class."
        )


def _visible_files(folder: Path) -> Iterator[tuple[Path, str]]:
    for entry in filter(_is_visible, sorted(folder.iterdir())):
        yield from ((file, entry.name if entry.is_dir() else "") for file in _files_under(entry, {folder.resolve()}))


def _files_under(path: Path, above: set[Path]) -> Iterator[Path]:
    """Links are followed, unless they lead back to a folder `above`."""
    if not path.is_dir():
        yield path
    elif (real := path.resolve()) not in above:
        for entry in filter(_is_visible, sorted(path.iterdir())):
            yield from _files_under(entry, above | {real})


def _is_visible(path: Path) -> bool:
    return not path.name.startswith(".") and path.name not in ("__MACOSX", "Thumbs.db", "desktop.ini", "@eaDir")


def _has_folders(path: Path) -> bool:
    return path.is_dir() and any(one.is_dir() and _is_visible(one) for one in path.iterdir())


def _as_text(name: Path | str) -> str:
    try:
        return os.fsencode(name).decode()
    except UnicodeDecodeError:
        raise InputError(f"the name {str(name)!r} is not in UTF-8. Rename it.") from None


def _in_eight_bits(image: Any, path: Path) -> Any:
    """Pillow would clip sixteen bits of grey to white."""
    from PIL import Image

    if not image.mode.startswith(("I", "F")):
        return image
    grey = np.asarray(image, dtype=np.float32)
    # Floats and 32 bits state no white, so it is the first usual one that is high enough.
    whites = (2**16 - 1,) if image.mode.startswith("I;16") else (1, 255, 2**16 - 1)
    if (white := next((white for white in whites if grey.min() >= 0 and grey.max() <= white), None)) is None:
        raise InputError(f"{path} has greys from {grey.min():g} to {grey.max():g}. Save it with 8 or 16 bits.")
    if white > 255 and 0 < np.ptp(grey) / white * 255 < _FEWEST_GREYS:
        raise InputError(
            f"{path} has 16-bit greys from only {grey.min():g} to {grey.max():g}, which an encoder's 8 bits would show "
            "as nearly one shade. Stretch all images over the same range, and save them with 8 bits."
        )
    return Image.fromarray((grey / white * 255).round().clip(0, 255).astype(np.uint8))
