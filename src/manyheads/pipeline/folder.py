"""A run's folder: who may write to it, what it records of the run, and when that run may be taken up again."""

import json
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from manyheads._utils.atomic import atomically, create_folder
from manyheads.errors import InputError, listed

RECORD, METRICS, MODEL, LAST_CHECKPOINT = "run.json", "metrics.json", "model", "checkpoints/last.ckpt"
PREDICTIONS, SWEEP_RECORD = "predictions.csv", "sweep.json"
IN_MEMORY = "given in memory"
_LONGEST_LIST = 100_000
_LOCK = ".lock"
_PICTURES = ("report.html", "confusion_matrix.png", "decision_regions.png")
_OF_A_SWEEP = ("summary.csv", SWEEP_RECORD, "[0-9]*/metrics.json")
# The checksums stand for the paths, so files may move. A target that could not be met may be lowered.
_FREE_TO_DIFFER = (
    "out",
    "progress",
    "resume",
    "data.path",
    "data.val_path",
    "data.test_path",
    "data.root",
    "min_precision",
    "min_accuracy",
)

Record = dict[str, Any]  # the content of run.json


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keep other runs out. The system lifts the lock if this process dies. A new folder that stays empty is removed."""
    if folder.is_file():
        raise InputError(f"out is {folder}, which is a file; give a folder.")
    with create_folder(folder):
        lock = FileLock(folder.resolve() / _LOCK, is_singleton=True)
        try:
            lock.acquire(timeout=0)
        except Timeout:
            raise InputError(f"another run is writing to {folder}. Give this one a new folder with out=.") from None
        try:
            yield
        finally:
            if lock.lock_counter == 1:
                with suppress(OSError):  # Windows cannot remove a file that is open
                    (folder / _LOCK).unlink()
            lock.release()


def check_free(folder: Path, resume: bool, others: Sequence[str] = ()) -> None:
    """Refuse a folder in which something would be lost. `others` are patterns of what else will be written."""
    is_ours = _has_record(folder)
    outputs = (METRICS, *_OF_A_SWEEP, *(() if is_ours else (RECORD, MODEL, PREDICTIONS, *_PICTURES, *others)))
    if found := next((path for pattern in outputs for path in folder.glob(pattern)), None):
        raise InputError(f"{found} exists, and what a run finds is never overwritten. Give a new folder with out=.")
    if resume and not is_ours:
        raise InputError(f"there is no {folder / RECORD} to resume from; give the interrupted run's folder with out=.")
    if not resume and _holds_work(folder):
        raise InputError(
            f"{folder} holds an interrupted run. Add resume=true to go on with it, or give a new folder with out=."
        )


@contextmanager
def claimed(folder: Path, record: Record, resume: bool, others: Sequence[str] = ()) -> Iterator[Record | None]:
    """The folder of one run, which it enters with its `record`. If it resumes, this gives the earlier record."""
    with locked(folder):
        check_free(folder, resume, others)
        earlier = read_record(folder) if resume else None
        if earlier is None:
            write_json(folder / RECORD, record)
        else:
            check_same_settings(folder, earlier, record)
        try:
            yield earlier
        except Exception:
            if earlier is None and not _holds_work(folder):
                (folder / RECORD).unlink()
            raise


def record_of(settings: dict[str, Any]) -> Record:
    """All that is known of a run before its data is read. Relative paths count from its `directory`."""
    return {"version": version("manyheads"), "directory": str(Path.cwd()), "settings": _plain(settings)}


def read_record(folder: Path) -> Record:
    try:
        record = json.loads((folder / RECORD).read_text(encoding="utf-8"))
        return record | {name: record[name] for name in ("version", "directory", "settings")}
    except (FileNotFoundError, NotADirectoryError, ValueError, LookupError, TypeError) as error:
        raise InputError(f"{folder / RECORD} is missing or damaged; give the folder of a run.") from error


def check_same_settings(folder: Path, earlier: Record, now: Record) -> None:
    was, is_now = (_flat({"version": one["version"], **one["settings"]}) for one in (earlier, now))
    names = [name for name in was | is_now if was.get(name) != is_now.get(name) and name not in _FREE_TO_DIFFER]
    if names:
        changes = "; ".join(f"{name} was {was.get(name)!r:.200} and is {is_now.get(name)!r:.200}" for name in names[:5])
        raise InputError(f"{folder} holds another run: {changes}. Give its settings, or a new folder with out=.")


def check_same_data(earlier: Record, checksums: dict[str, str]) -> None:
    """A run that was stopped while it read its data has no checksums, and nothing that rests on them."""
    was = earlier.get("checksums", checksums)
    if changed := [name for name in was | checksums if was.get(name) != checksums.get(name)]:
        raise InputError(
            f"the data has changed since that run: its checksum differs for {listed(changed)}. "
            "Restore the data, or train anew in another folder."
        )


def write_json(path: Path, content: Any) -> None:
    with atomically(path) as draft:
        draft.write_text(json.dumps(content, indent=1), encoding="utf-8")


def _has_record(folder: Path) -> bool:
    """A file of that name may be somebody else's."""
    with suppress(InputError):
        return "method" in read_record(folder)["settings"]
    return False


def _holds_work(folder: Path) -> bool:
    return (folder / LAST_CHECKPOINT).is_file() or (folder / MODEL).is_dir()


def _plain(value: Any) -> Any:
    if isinstance(value, dict) and all(isinstance(name, str) for name in value):
        return {
            name: IN_MEMORY if name.endswith("path") and not _are_paths(one) else _plain(one)
            for name, one in value.items()
        }
    if isinstance(value, list | tuple) and len(value) <= _LONGEST_LIST:
        return [_plain(one) for one in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, type):
        return f"{value.__module__}.{value.__qualname__}"
    if isinstance(value, str | int | float | None):
        return value
    return f"{IN_MEMORY}: {repr(value) if hasattr(value, 'named_modules') else type(value).__name__}"


def _are_paths(value: Any) -> bool:
    several = value if isinstance(value, list | tuple) else [value]
    return all(isinstance(one, str | os.PathLike | None) for one in several)


def _flat(nested: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in nested.items():
        flat |= _flat(value, f"{prefix}{name}.") if isinstance(value, dict) else {prefix + name: value}
    return flat
