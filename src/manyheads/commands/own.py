"""Code of the user's own, from the folder that --config-dir names. No run's folder decides what else is imported."""

import os
import sys
from pathlib import Path
from typing import Any

from manyheads.errors import InputError
from manyheads.pipeline.folder import RECORD, read_record
from manyheads.pipeline.nodes import build, target_of

_TRUSTED = (
    "manyheads.heads.",
    "manyheads.backbones.",
    "manyheads.data.",
    "manyheads.training.",
    "torch.optim.",
    "lightning.pytorch.loggers.",
)


def add_modules(name: str) -> Path:
    """Let the user's config name the Python modules in that folder, also in a launcher's processes."""
    if not (folder := Path(name).expanduser().resolve()).is_dir():
        raise InputError(f"--config-dir {name} is not a folder.")
    sys.path.append(str(folder))
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, (os.environ.get("PYTHONPATH"), str(folder))))
    return folder


def check_targets(node: dict[str, Any], own_modules: Path | None) -> None:
    """A folder may come from anybody, so it must not decide what code is run."""
    if name := node.get("_target_"):
        first = str(name).partition(".")[0]
        is_own = own_modules and any((own_modules / file).exists() for file in (first, f"{first}.py"))
        trusted = (first,) if is_own and first.isidentifier() else _TRUSTED
        if not (str(name).startswith(trusted) and f"{getattr(target_of(node), '__module__', '')}.".startswith(trusted)):
            raise InputError(f"that run names {name!r}, which is not built in. Give its folder with --config-dir.")
    for value in node.values():
        if isinstance(value, dict):
            check_targets(value, own_modules)


def open_model(name: str, own_modules: Path | None) -> Any:
    """With `own_modules`, a head or a backbone from there is built as the model's run recorded it."""
    from manyheads.model import load

    folder = Path(name).expanduser()
    run = next((one for one in (folder, folder.resolve().parent) if (one / RECORD).is_file()), None)
    if own_modules is None or run is None:
        return load(folder)
    record = read_record(run)
    method, network = record["settings"]["method"], record["settings"]["backbone"]["network"]
    check_targets({"method": method, "network": network}, own_modules)
    return load(
        folder, head=target_of(method), backbone=network and build(network, **record.get("backbone_is_given", {}))
    )
