"""A saved model as an ONNX graph, checked against onnxruntime before it is written."""

import copy
import json
import logging
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from manyheads.atomic import atomically
from manyheads.errors import InputError, ignoring
from manyheads.heads.linear import first_parameter
from manyheads.keys import spelled
from manyheads.model import Model
from manyheads.modes import evaluating

_LARGEST_FILE = 2**31 - 2**24  # what one protocol buffer can hold, less room for the graph


class _Predictions(nn.Module):
    def __init__(self, model: Model) -> None:
        super().__init__()
        self.model, self._predictor = model, model.head.predictor()

    def forward(self, features: Tensor) -> dict[str, Tensor]:
        scores, predictor = self.model(features), self._predictor
        outputs = {"prediction": predictor.decide(scores), "probabilities": predictor.probabilities(scores)}
        outputs |= {"prediction_set": predictor.sets(scores)} if predictor.has_sets else {}
        return outputs | ({"unsure": predictor.unsure(scores)} if predictor.has_unsure else {})


def export_onnx(model: Model, path: str | Path, *, overwrite: bool = False) -> list[str]:
    """Write a graph from "features", which are encoded rows, to the outputs whose names are returned.

    Args:
        model: One in half precision is exported in float32.
        path: Of the file.
        overwrite: Whether a file that is there may be replaced.

    Example:
        >>> from manyheads.export import export_onnx
        >>> export_onnx(mh.Model(mh.SoftmaxHead(4, 2), ["cat", "dog"]), "pets.onnx")
        ['prediction', 'probabilities']
    """
    if (path := Path(path).expanduser()).exists() and not overwrite:
        raise InputError(f"{path} exists. Give another name, or {spelled('overwrite', True)}.")
    model = Model(model.head, model.classes, backbone=model.backbone, inputs=model.inputs)
    model.encoders.clear()  # they are part of the encoding
    if first_parameter(model.head).dtype.itemsize < 4:  # which onnxruntime cannot multiply on a CPU
        model = copy.deepcopy(model).float()
    if missing := [name for name in ("onnx", "onnxscript", "onnxruntime") if not find_spec(name)]:
        raise InputError(f"export needs {', '.join(missing)}; install manyheads with its [onnx] extra.")
    if (size := sum(tensor.nbytes for tensor in model.state_dict().values())) > _LARGEST_FILE:
        raise InputError(f"the model has {size / 2**30:.1f} GiB of weights, and one ONNX file holds 2 GiB at most.")
    import onnxruntime

    like = first_parameter(model.head)
    graph, example = _Predictions(model), model.inputs.example(like.dtype).to(like.device)
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with ignoring(), torch.no_grad(), evaluating(graph):
        expected = graph(example)  # first, since this refuses a stale cut-off, and ONNX has no assertions
        names = {"input_names": ["features"], "output_names": list(expected)}
        program = torch.onnx.export(graph, (example,), dynamic_shapes=[{0: "rows"}], verbose=False, **names)  # type: ignore[arg-type]
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with the paths of this machine
    program.model.metadata_props["classes"] = json.dumps(model.classes)
    program.model.metadata_props["inputs"] = json.dumps(model.inputs.to_json())
    with atomically(path) as draft:
        program.save(draft, external_data=False)
        session = onnxruntime.InferenceSession(draft.read_bytes())
        (probabilities,) = session.run(["probabilities"], {"features": example.cpu().numpy()})
        error = np.abs(probabilities - expected["probabilities"].cpu().numpy()).max()
        if not error < 1e-3:
            raise InputError(
                f"onnxruntime's probabilities differ from the model's by {error:.2g}; nothing was written."
            )
    return list(expected)
