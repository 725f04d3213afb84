"""A saved model as an ONNX graph, checked against onnxruntime before it is written."""

import copy
import json
import logging
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from manyheads._utils.atomic import atomically
from manyheads._utils.keys import spelled
from manyheads._utils.modules import evaluating
from manyheads.errors import InputError, collected_warnings, ignoring, listed
from manyheads.heads.linear import first_parameter
from manyheads.model import Model

_LARGEST_FILE = 2**31 - 2**24  # what one protocol buffer can hold, less room for the graph
_PREFIX = "manyheads/"  # of the names inside a graph, so that no column's name can be one of them
_CHECKED_ROWS = 64


class _Predictions(nn.Module):
    def __init__(self, model: Model, encode: Any) -> None:
        super().__init__()
        self.model, self._encode, self._predictor = model, encode, model.head.predictor()

    def forward(self, *inputs: Tensor) -> dict[str, Tensor]:
        scores, predictor = self.model(self._encode(*inputs)), self._predictor
        outputs = {"prediction": predictor.decide(scores), "probabilities": predictor.probabilities(scores)}
        outputs |= {"prediction_set": predictor.sets(scores)} if predictor.has_sets else {}
        return outputs | ({"unsure": predictor.unsure(scores)} if predictor.has_unsure else {})


def export_onnx(model: Model, path: str | Path, *, encoded: bool = False, overwrite: bool = False) -> list[str]:
    """Write a graph to the outputs whose names are returned.

    A table's graph has an input (rows,) for each column: float64 for a number, with NaN where it is missing, and a
    string for a category. That may be in lower, upper or title case, with a space at either end.
    Any other graph has the one input "features".

    Args:
        model: One in half precision is exported in float32.
        path: Of the file.
        encoded: Whether a table's graph reads "features" too, as `model.inputs.encode(rows).take()` gives them.
        overwrite: Whether a file that is there may be replaced.

    Examples:
        >>> from manyheads.export import export_onnx
        >>> export_onnx(mh.Model(mh.SoftmaxHead(4, 2), ["cat", "dog"]), "pets.onnx")
        ['prediction', 'probabilities']
    """
    if (path := Path(path).expanduser()).exists() and not overwrite:
        raise InputError(f"{path} exists. Give another name, or {spelled('overwrite', True)}.")
    if missing := [name for name in ("onnx", "onnxscript", "onnxruntime") if not find_spec(name)]:
        raise InputError(f"export needs {', '.join(missing)}; install manyheads with its [onnx] extra.")
    import onnxruntime

    model = _exportable(model)
    if model.inputs.kind == "table" and not encoded:
        proto, feeds, expected = _graph_of_a_table(model)
    else:
        example = model.inputs.example(first_parameter(model.head).dtype)
        proto = _traced(graph := _Predictions(model, model.inputs.standardised), {"features": example})
        with torch.no_grad(), evaluating(graph):
            feeds, expected = {"features": example.numpy()}, graph(example)["probabilities"].numpy()
    for name, value in {"classes": model.classes, "inputs": model.inputs.to_json()}.items():
        proto.metadata_props.add(key=name, value=json.dumps(value))
    content = proto.SerializeToString()
    (probabilities,) = onnxruntime.InferenceSession(content).run(["probabilities"], feeds)
    if not (error := np.abs(probabilities - expected).max()) < 1e-3:
        raise InputError(f"onnxruntime's probabilities differ from the model's by {error:.2g}; nothing was written.")
    with atomically(path) as draft:
        draft.write_bytes(content)
    return [output.name for output in proto.graph.output]


def _exportable(given: Model) -> Model:
    """On the CPU, and without its encoders, which are part of the encoding."""
    model = Model(given.head, given.classes, backbone=given.backbone, inputs=given.inputs)
    model.encoders.clear()
    if (size := sum(tensor.nbytes for tensor in model.state_dict().values())) > _LARGEST_FILE:
        raise InputError(f"the model has {size / 2**30:.1f} GiB of weights, and one ONNX file holds 2 GiB at most.")
    if (like := first_parameter(model.head)).dtype.itemsize < 4:  # which onnxruntime cannot multiply on a CPU
        return copy.deepcopy(model).float().cpu()
    return model if like.is_cpu else copy.deepcopy(model).cpu()


def _traced(graph: _Predictions, examples: dict[str, Tensor]) -> Any:
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with ignoring(), torch.no_grad(), evaluating(graph):
        outputs = graph(*examples.values())  # first, since this refuses a stale cut-off, and ONNX has no assertions
        options: Any = {"input_names": list(examples), "output_names": list(outputs), "verbose": False}
        shapes = (({0: torch.export.Dim("rows")},) * len(examples),)
        program: Any = torch.onnx.export(graph, tuple(examples.values()), dynamic_shapes=shapes, **options)
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with the paths of this machine
    return program.model_proto


def _graph_of_a_table(model: Model) -> tuple[Any, dict[str, np.ndarray], np.ndarray]:
    """With some rows to check it on, and their probabilities. torch traces the encoding from the values of the
    schema's sources, and before that a look-up turns each category into its index."""
    from onnx import TensorProto, compose, helper

    schema: Any = model.inputs
    if refused := [term.name for term in schema.columns if not _can_export(term)]:
        raise InputError(
            f"column {listed(list(dict.fromkeys(refused)))} holds more than plain numbers or categories, so ONNX "
            f"cannot read it. Train without it, or give {spelled('encoded', True)} for a graph of encoded features."
        )
    sources, encoder, dtype = schema.sources, schema.encoder, first_parameter(model.head).dtype
    graph = _Predictions(model, lambda *columns: encoder.dense_features(torch.stack(columns, 1)).to(dtype))
    proto = _traced(graph, {f"column{place}": torch.zeros(5, dtype=torch.float64) for place in range(len(sources))})
    proto = compose.add_prefix(proto, _PREFIX, rename_edges=True, rename_outputs=False)
    proto.opset_import.append(helper.make_opsetid("ai.onnx.ml", 2))

    rng, rows, feeds, nodes = np.random.default_rng(0), {}, {}, []
    taken = {output.name for output in proto.graph.output}
    for source, traced in zip(sources, proto.graph.input, strict=True):
        name = f"{source.name} (input)" if source.name in taken else source.name
        if source.kind == "number":
            cells = np.append(source.mean + source.scale * rng.standard_t(2, _CHECKED_ROWS - 1), np.nan)
            nodes.append(helper.make_node("Identity", [name], [traced.name]))
        else:
            places = source.places_of_spellings()
            cells = rng.choice(np.array([*places, "no category"], dtype=object), _CHECKED_ROWS)
            table: Any = {"keys_strings": list(places), "values_int64s": list(places.values()), "default_int64": -1}
            nodes.append(helper.make_node("LabelEncoder", [name], [f"{traced.name}/"], domain="ai.onnx.ml", **table))
            nodes.append(helper.make_node("Cast", [f"{traced.name}/"], [traced.name], to=TensorProto.DOUBLE))
        kind = TensorProto.DOUBLE if source.kind == "number" else TensorProto.STRING
        traced.CopyFrom(helper.make_tensor_value_info(name, kind, ["rows"]))
        rows[source.name] = feeds[name] = cells
    for node in reversed(nodes):
        proto.graph.node.insert(0, node)
    with collected_warnings():
        return proto, feeds, model.predict_proba(rows)


def _can_export(term: Any) -> bool:
    if term.kind == "number":
        return term.unit != "%"
    return term.kind in ("categories", "logarithm", "curve", "pair") or (term.kind == "codes" and not term.words)
