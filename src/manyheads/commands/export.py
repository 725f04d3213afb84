"""`manyheads export`: a saved model as an ONNX file."""

from pathlib import Path

import torch

from manyheads.commands.keys import ExportSettings
from manyheads.errors import InputError, listed
from manyheads.export import export_onnx
from manyheads.model import Model
from manyheads.preprocessing.inputs import ArrayInputs
from manyheads.preprocessing.schema import Schema


def run(settings: ExportSettings, model: Model) -> None:
    output = Path(settings.output).expanduser()
    if output.suffix.lower() != ".onnx":
        raise InputError(f"output is {output}; give a name that ends in .onnx.")
    outputs = ", ".join(export_onnx(model, output, encoded=settings.encoded, overwrite=settings.overwrite))
    if isinstance(model.inputs, Schema) and not settings.encoded:
        print(f"Wrote {output}: the columns {listed(model.inputs.names)} in; {outputs} out.")
        return
    shape = ", ".join(map(str, model.inputs.example(torch.float32).shape[1:]))
    print(f"Wrote {output}: features (rows, {shape}) in; {outputs} out.")
    if not isinstance(model.inputs, ArrayInputs):
        print(
            f"Not exported: the encoding of the {model.inputs.kind}. The graph reads what "
            "mh.load(...).inputs.encode(rows).take() gives; its metadata describes the encoding under 'inputs'."
        )
