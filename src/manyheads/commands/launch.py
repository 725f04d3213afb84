"""From a command's words to its work. Only `train` can sweep, and only it goes through Hydra."""

from importlib import import_module
from typing import Any

from manyheads._utils.keys import as_command
from manyheads.commands.arguments import Arguments
from manyheads.commands.keys import COMMANDS, described
from manyheads.commands.own import add_modules, open_model
from manyheads.errors import InputError


@as_command()
def launch(command: str, words: list[str]) -> None:
    if command not in COMMANDS:
        raise InputError(f"there is no command {command!r}; choose one of {', '.join(COMMANDS)}.")
    arguments, keys = Arguments.parse(words), COMMANDS[command]
    own_modules = None if arguments.config_dir is None else add_modules(arguments.config_dir)
    if command == "train":
        import_module("manyheads.commands.train").run(arguments, own_modules)
    elif arguments.sweep:
        raise InputError(f"-m sweeps only train, not {command}.")
    elif arguments.help or arguments.show is not None:
        print(described(keys, arguments.values()), end="")
    else:
        settings: Any = keys.of(arguments.values())
        run = import_module(f"manyheads.commands.{command}").run
        if command == "sample":
            run(settings)
        else:
            run(settings, own_modules if command == "repeat" else open_model(settings.model, own_modules))
