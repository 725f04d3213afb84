"""A saved model as an ONNX graph, checked against onnxruntime before it is written."""

import json
import logging
import warnings
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from manyheads.atomic import atomically
from manyheads.errors import InputError
from manyheads.heads import MultiClassHead
from manyheads.model import Model

_LARGEST_FILE = 2**31 - 2**24  # what one protocol buffer can hold, less room for the graph


class _Predictions(nn.Module):
    def __init__(self, model: Model) -> None:
        super().__init__()
        self.model = model
        has_sets = isinstance(model.head, MultiClassHead) and model.head.has_sets
        self.outputs = ["prediction", "probabilities", *["prediction_set"] * has_sets]

    def forward(self, features: Tensor) -> list[Tensor]:
        head, scores = self.model.head, self.model(features)
        results = [head.decide(scores), head.probabilities(scores)]
        if isinstance(head, MultiClassHead) and "prediction_set" in self.outputs:
            results.append(head.sets(scores))
        return results


def export_onnx(model: Model, path: Path) -> list[str]:
    """Write a graph from "features" (N, D), already encoded, to the outputs whose names are returned."""
    if missing := [name for name in ("onnx", "onnxscript", "onnxruntime") if not find_spec(name)]:
        raise InputError(f"export needs {', '.join(missing)}; install manyheads with its [onnx] extra.")
    if (size := sum(tensor.nbytes for tensor in model.state_dict().values())) > _LARGEST_FILE:
        raise InputError(f"the model has {size / 2**30:.1f} GiB of weights, and one ONNX file holds 2 GiB at most.")
    import onnxruntime

    graph, example = _Predictions(model).eval(), model.inputs.example(model.head.weight.dtype)
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        names = {"input_names": ["features"], "output_names": graph.outputs}
        program = torch.onnx.export(graph, (example,), dynamic_shapes=[{0: "rows"}], verbose=False, **names)  # type: ignore[arg-type]
        expected = graph(example)[1].numpy()
    assert program is not None
    program.model.metadata_props["classes"] = json.dumps(model.classes)
    program.model.metadata_props["inputs"] = json.dumps(model.inputs.to_json())
    with atomically(path) as draft:
        program.save(draft, external_data=False)
        session = onnxruntime.InferenceSession(draft.read_bytes())
        error = np.abs(session.run(["probabilities"], {"features": example.numpy()})[0] - expected).max()
        if not error < 1e-3:
            raise InputError(
                f"onnxruntime's probabilities differ from the model's by {error:.2g}; nothing was written."
            )
    return graph.outputs
