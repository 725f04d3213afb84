"""Write a file or folder so that a reader finds all of it or none."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def atomically(path: Path) -> Iterator[Path]:
    """Yield a draft beside `path`, which takes its place only if the block ends well."""
    draft = path.with_name(f".{os.getpid()}.draft.{path.name}")
    with create_folder(path.parent), writing(path):
        try:
            yield draft
            draft.replace(path)
        finally:
            if draft.is_dir():
                shutil.rmtree(draft)
            draft.unlink(missing_ok=True)


@contextmanager
def create_folder(folder: Path) -> Iterator[None]:
    """Make a folder and its parents, and afterwards remove those that are new and still empty."""
    new = [path for path in (folder, *folder.parents) if not path.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    try:
        yield
    finally:
        for path in new:
            if path.is_dir() and not any(path.iterdir()):
                path.rmdir()


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """The error of a full disk names no file, or only a draft. This makes it name `path`."""
    try:
        yield
    except OSError as error:
        if error.errno and (error.filename is None or ".draft." in str(error.filename)):
            raise OSError(error.errno, error.strerror, str(path)) from error
        raise
