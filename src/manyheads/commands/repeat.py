"""`manyheads repeat`: a run again, from the record in its folder."""

import json
from contextlib import chdir
from importlib.metadata import version
from pathlib import Path

from manyheads.commands.jobs import run_and_print
from manyheads.commands.keys import RepeatSettings
from manyheads.commands.own import check_targets
from manyheads.errors import DataWarning, InputError, warn
from manyheads.pipeline.folder import IN_MEMORY, read_record
from manyheads.pipeline.settings import TrainSettings


def run(settings: RepeatSettings, own_modules: Path | None) -> None:
    record = read_record(Path(settings.run).expanduser())
    if IN_MEMORY in json.dumps(record["settings"]):
        raise InputError(f"{settings.run} was given rows or modules in memory, so repeat it by its call of mh.train.")
    check_targets(record["settings"], own_modules)
    if record["version"] != version("manyheads"):
        message = f"that run was made by manyheads {record['version']}, so this one's numbers may differ."
        warn(DataWarning(message))
    out, directory = Path(settings.out).expanduser().absolute(), Path(record["directory"])
    with chdir(directory if directory.is_dir() else Path()):
        run_and_print(TrainSettings.of(record["settings"] | {"out": str(out), "resume": False}), repeated=record)
