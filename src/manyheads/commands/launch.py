"""From a command's words to its work. Only `train` can sweep, and only it goes through Hydra. Each command
imports what it needs, so that none waits for another's libraries."""

import json
import os
import sys
from contextlib import chdir
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

from manyheads._utils.keys import as_command
from manyheads._utils.progress import progress
from manyheads.commands.arguments import COMMANDS, Arguments, ExportSettings, RepeatSettings, SampleSettings, described
from manyheads.errors import DataWarning, InputError, listed, warn
from manyheads.pipeline.folder import IN_MEMORY, RECORD, read_record
from manyheads.pipeline.settings import EvaluateSettings, PredictSettings, TrainSettings, build, target_of

_TRUSTED = (
    "manyheads.heads.",
    "manyheads.backbones.",
    "manyheads.data.",
    "manyheads.training.",
    "torch.optim.",
    "lightning.pytorch.loggers.",
)


@as_command()
def launch(command: str, words: list[str]) -> None:
    if command not in COMMANDS:
        raise InputError(f"there is no command {command!r}; choose one of {', '.join(COMMANDS)}.")
    arguments, keys = Arguments.parse(words), COMMANDS[command]
    own_modules = None if arguments.config_dir is None else add_modules(arguments.config_dir)
    if command == "train":
        from manyheads.commands.train import train

        train(arguments, own_modules)
    elif arguments.sweep:
        raise InputError(f"-m sweeps only train, not {command}.")
    elif arguments.help or arguments.show is not None:
        print(described(keys, arguments.values()), end="")
    else:
        works: dict[str, Any] = {"evaluate": _evaluate, "export": _export, "predict": _predict, "repeat": _repeat}
        works.get(command, _sample)(keys.of(arguments.values()), own_modules)


def _evaluate(settings: EvaluateSettings, own_modules: Path | None) -> None:
    from manyheads._utils.ranks import chosen_device
    from manyheads.api import execute_evaluation
    from manyheads.report.terminal import print_summary
    from manyheads.report.view import console

    model = open_model(settings.model, own_modules).to(chosen_device(settings.device))
    with progress(settings.progress) as report:
        result = execute_evaluation(replace(settings, model=model), report)
    print_summary(result, console())
    if settings.out:
        print(f"\nSaved in {settings.out}: report.html, metrics.json and predictions.csv.")


def _predict(settings: PredictSettings, own_modules: Path | None) -> None:
    from manyheads.pipeline.predict import predict_file

    model = open_model(settings.model, own_modules)
    with progress(settings.progress) as report:
        messages = predict_file(model, settings, report)
    print(*messages, sep="\n")


def _export(settings: ExportSettings, own_modules: Path | None) -> None:
    from manyheads.export import export_onnx

    model, output = open_model(settings.model, own_modules), Path(settings.output).expanduser()
    if output.suffix.lower() != ".onnx":
        raise InputError(f"output is {output}; give a name that ends in .onnx.")
    outputs = ", ".join(export_onnx(model, output, encoded=settings.encoded, overwrite=settings.overwrite))
    if model.inputs.kind == "table" and not settings.encoded:
        print(f"Wrote {output}: the columns {listed(model.inputs.names)} in; {outputs} out.")
        return
    shape = ", ".join(map(str, getattr(model.inputs, "row_shape", None) or [model.inputs.width or "..."]))
    print(f"Wrote {output}: features (rows, {shape}) in; {outputs} out.")
    if model.inputs.kind != "array":
        print(
            f"Not exported: the encoding of the {model.inputs.kind}. The graph reads what "
            "mh.load(...).inputs.encode(rows).take() gives; its metadata describes the encoding under 'inputs'."
        )


def _repeat(settings: RepeatSettings, own_modules: Path | None) -> None:
    from manyheads.commands.jobs import run_and_print

    record = read_record(Path(settings.run).expanduser())
    if IN_MEMORY in json.dumps(record["settings"]):
        raise InputError(f"{settings.run} was given rows or modules in memory, so repeat it by its call of mh.train.")
    check_targets(record["settings"], own_modules)
    if record["version"] != version("manyheads"):
        warn(DataWarning(f"that run was made by manyheads {record['version']}, so this one's numbers may differ."))
    out, directory = Path(settings.out).expanduser().absolute(), Path(record["directory"])
    with chdir(directory if directory.is_dir() else Path()):
        run_and_print(TrainSettings.of(record["settings"] | {"out": str(out), "resume": False}), repeated=record)


def _sample(settings: SampleSettings, own_modules: Path | None) -> None:
    from manyheads.commands.sample import run

    run(settings)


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
