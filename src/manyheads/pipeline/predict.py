"""One output row for each input row of a file, streamed."""

import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from manyheads._utils.keys import names_in
from manyheads._utils.matrix import Matrix
from manyheads._utils.progress import Reporter
from manyheads._utils.ranks import chosen_device
from manyheads.data.rows import Roles, read_rows
from manyheads.errors import InputError
from manyheads.heads.predictor import Predictor
from manyheads.io.formats import ParseOptions, existing_file
from manyheads.io.layout import read_batches
from manyheads.io.output import named, table_writer
from manyheads.io.table import loosely
from manyheads.model import Model
from manyheads.model.explanation import Explainer
from manyheads.pipeline.pretrained import reporting
from manyheads.pipeline.settings import PredictSettings

_OWN_NAME = re.compile(r"prediction(_set)?|unsure|top\d+_(class|probability)|reason\d+_(column|share)")
MOST_PROBABILITY_COLUMNS, DEFAULT_TOP_K = 1_000, 5


def predict_file(model: Model, settings: PredictSettings, report: Reporter) -> list[str]:
    """Returns what there is to tell the user."""
    source, output, inputs = existing_file(settings.input), Path(settings.output).expanduser(), model.inputs
    ids = names_in(settings.id)
    if ids and inputs.kind != "table":
        raise InputError(f"id names a column of a table, and {source} has none. The output is in the input's order.")
    carried = ids or getattr(inputs, "image_names", [])[:1]  # so that each image is named
    if output.is_file() and output.samefile(source):
        raise InputError(f"output is the input file, {source}. Give another name.")
    if (
        output.is_file()
        and output.stat().st_size
        and not (settings.overwrite or _holds_predictions(output, model, carried))
    ):
        raise InputError(f"{output} exists, and holds more than predictions. Give another name, or overwrite=true.")
    model.to(chosen_device(settings.device))
    top_k = settings.top_k or (DEFAULT_TOP_K if len(model.classes) > MOST_PROBABILITY_COLUMNS else 0)
    predictor = model.predictor(settings.threshold)

    explainer = Explainer(model) if settings.reasons else None

    count, names = 0, pa.array(model.classes)
    with table_writer(output) as write, reporting(model, report), inputs.encoding() as encode:
        for rows in read_rows({str(source): source}, Roles(ids=ids), settings, inputs):
            features, id_columns = encode(rows.table if rows.array is None else rows.array), rows.table.columns(carried)
            for block, scores in model.encoded_scoring(features).blocks(first_row=count) if len(features) else ():
                columns = _predictions(predictor, names, scores, min(top_k, len(model.classes)))
                if explainer and settings.reasons:
                    shares = explainer.shares(Matrix(features.take(block)))[:, :-1]
                    columns |= _reasons(shares, pa.array(explainer.names), settings.reasons)
                own = {
                    f"{one.name} (input)" if one.name in columns else one.name: one.cells[block] for one in id_columns
                }
                write(pa.table(own | columns))
                count += block.stop - block.start
                report(f"Predicted {count:,} rows")
        if not count:
            raise InputError(f"{source} has no rows to predict.")
    return [*rows.table.source.notes, f"Wrote {count:,} predictions to {output}."]


def _holds_predictions(output: Path, model: Model, ids: list[str]) -> bool:
    """Whether each of its columns is one that this call could write."""
    own = {
        loosely(name) for name in (*ids, *(f"{name} (input)" for name in ids), *(f"p_{one}" for one in model.classes))
    }
    with suppress(InputError):
        names = next(read_batches(output, [], ParseOptions(header=True, separator=","))).names
        return "prediction" in names[:-1] and all(_OWN_NAME.fullmatch(name) or loosely(name) in own for name in names)
    return False


def _predictions(predictor: Predictor, names: Any, scores: Any, top_k: int) -> dict[str, Any]:
    columns = {"prediction": named(names, predictor.decide(scores).cpu().numpy())}
    if predictor.has_sets:
        columns["prediction_set"] = named(names, predictor.sets(scores).cpu().numpy())
    if predictor.has_unsure:
        columns["unsure"] = predictor.unsure(scores).cpu().numpy()
    if not top_k:
        probs = predictor.probabilities(scores).T.contiguous().cpu().numpy()
        return columns | {f"p_{name}": column for name, column in zip(names.to_pylist(), probs, strict=True)}
    probs, indices = (part.T.cpu().numpy() for part in predictor.top_k(scores, top_k))
    for place in range(top_k):
        columns[f"top{place + 1}_class"] = names.take(indices[place])
        columns[f"top{place + 1}_probability"] = probs[place]
    return columns


def _reasons(shares: np.ndarray, names: Any, count: int) -> dict[str, Any]:
    columns = {}
    for rank, places in enumerate(np.argsort(-np.abs(shares), kind="stable").T[:count], 1):
        columns[f"reason{rank}_column"] = names.take(places)
        columns[f"reason{rank}_share"] = shares[np.arange(len(shares)), places].astype(np.float32)
    return columns
