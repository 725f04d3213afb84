"""The entry point: help at once, and every expected failure as one line and a non-zero exit."""

import io
import signal
import sys
import warnings
from typing import Any

from manyheads.errors import InputError

USAGE = """\
manyheads: the last layer of a classifier.

  manyheads train                        softmax on four classes in the plane
  manyheads train data=mnist method=ovo
  manyheads train data=file data.path=birds.csv data.target=species out=runs/birds
  manyheads train data=file data.path=photos        a folder for each class
  manyheads train -m method=softmax,ovr,ovo seed=0,1,2        a sweep, ending in one comparison
  manyheads evaluate model=runs/birds/model input=labelled.csv out=runs/check
  manyheads predict model=runs/birds/model input=new.csv output=predictions.csv
  manyheads repeat run=runs/birds out=runs/again        the same run, from the same data
  manyheads sample temperature=0.5       add model=RUN/model prompt=TEXT to generate text
  manyheads export model=runs/birds/model output=birds.onnx

Main keys of train:
  data=toy2d|toy2d_tags|mnist|tokens|file    method=softmax|ovr|ovo|multilabel|cosine|focal|asymmetric
  fit=exact|sgd|finetune    backbone=none|mlp|cnn|embedding    encoder=NAME    l2=auto|NUMBER    coverage=0.9
  positive=CLASS    threshold=0.3    min_precision=0.9    min_recall=0.9    min_accuracy=0.98    folds=5
  seed=0    device=auto|cpu|cuda    out=DIR    trainer.max_epochs=N

manyheads COMMAND --help lists all keys of a command; add data=file, fit=sgd and so on for theirs.
--config-dir DIR adds your own methods and data sets. --version prints the version."""


def main() -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")  # a class name must not crash an ASCII terminal
    command, *arguments = sys.argv[1:] or ["--help"]
    if command in ("-h", "--help", "help"):
        print(USAGE)
        return
    if command in ("--version", "-V"):
        from importlib.metadata import version

        print(f"manyheads {version('manyheads')}")
        return
    signal.signal(signal.SIGTERM, _terminate)
    warnings.formatwarning = lambda message, *_, **__: f"Warning: {message}\n"
    try:
        from manyheads.commands.launch import launch

        launch(command, arguments)
    except (InputError, OSError) as error:
        sys.exit(f"Error: {error}")
    except KeyboardInterrupt as interruption:
        print(f"\nInterrupted. {interruption}".rstrip(), file=sys.stderr)
        sys.exit(130)


def _terminate(*_: Any) -> None:
    raise KeyboardInterrupt  # so that drafts are cleared away, as on Ctrl-C
