"""One output row for each input row of a file, streamed."""

import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import pyarrow as pa

from manyheads.errors import InputError
from manyheads.heads.predictor import Predictor
from manyheads.io.arrays import feature_batches
from manyheads.io.formats import existing_file
from manyheads.io.options import ParseOptions
from manyheads.io.output import table_writer
from manyheads.io.table import Column
from manyheads.io.tables import read_batches
from manyheads.matrix import Matrix
from manyheads.model import Model
from manyheads.pipeline.devices import chosen_device
from manyheads.pipeline.encoders import reporting
from manyheads.pipeline.measure import named
from manyheads.pipeline.reading.kinds import check_the_kind
from manyheads.pipeline.settings import PredictSettings, names_in
from manyheads.preprocessing.schema import Schema
from manyheads.progress import Reporter

MOST_PROBABILITY_COLUMNS, DEFAULT_TOP_K = 1_000, 5


def predict_file(model: Model, settings: PredictSettings, report: Reporter) -> list[str]:
    """Returns what there is to tell the user."""
    source, output, ids = existing_file(settings.input), Path(settings.output).expanduser(), names_in(settings.id)
    if output.is_file() and output.samefile(source):
        raise InputError(f"output is the input file, {source}. Give another name.")
    if output.is_file() and output.stat().st_size and not (settings.overwrite or _holds_predictions(output, len(ids))):
        raise InputError(f"{output} exists, and holds more than predictions. Give another name, or overwrite=true.")
    model.to(chosen_device(settings.device))
    top_k = settings.top_k or (DEFAULT_TOP_K if len(model.classes) > MOST_PROBABILITY_COLUMNS else 0)
    predictor = model.predictor(settings.threshold)

    rows, names = 0, pa.array(model.classes)
    notes: tuple[str, ...] = ()
    with table_writer(output) as write, reporting(model, report):
        for features, carried, notes in _batches(source, model, settings):  # noqa: B007
            for block, scores in model.encoded_scoring(features).blocks(first_row=rows) if len(features) else ():
                columns = _predictions(predictor, names, scores, min(top_k, len(model.classes)))
                own = {f"{one.name} (input)" if one.name in columns else one.name: one.cells[block] for one in carried}
                write(pa.table(own | columns))
                rows += block.stop - block.start
                report(f"{rows:,} rows")
        if not rows:
            raise InputError(f"{source} has no rows to predict.")
    return [*notes, f"Wrote {rows:,} predictions to {output}."]


def _holds_predictions(output: Path, ids: int) -> bool:
    """Whether its columns are just those that are written here."""
    with suppress(InputError, ValueError, IndexError):
        table = next(read_batches(output, [], ParseOptions(header=True, separator=",")))
        first = table.names.index("prediction")
        others = [name for name in table.names[first + 1 :] if name not in ("prediction_set", "unsure")]
        answer = table.cells[first][0].as_py()
        of_those = [
            f"p_{name}".casefold() for name in (answer if isinstance(answer, list) else str(answer).split("|")) if name
        ]
        is_of_all = all(name.startswith("p_") for name in others) and {*of_those} <= {*map(str.casefold, others)}
        is_of_the_top = all(re.fullmatch(r"top\d+_(class|probability)", name) for name in others)
        return first <= max(1, ids) and bool(others) and (is_of_all or is_of_the_top)
    return False


def _batches(
    source: Path, model: Model, settings: PredictSettings
) -> Iterator[tuple[Matrix, list[Column], tuple[str, ...]]]:
    """Encoded rows, each batch with its id columns and the notes on its file."""
    inputs, ids = model.inputs, names_in(settings.id)
    check_the_kind(source, model)
    if isinstance(inputs, Schema):
        images = [column.name for column in inputs.columns if column.kind == "image"][:1]  # so that each is named
        for features, table in inputs.encode_batches(inputs.read(source, settings, ids)):
            yield features, table.columns(ids or images), table.source.notes
        return
    if ids:
        raise InputError(f"id names a column of a table, and {source} has none. The output is in the input's order.")
    for batch in feature_batches(source, inputs.width or 1, getattr(inputs, "libsvm_first_index", 1)):
        yield inputs.encode(batch), [], ()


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
