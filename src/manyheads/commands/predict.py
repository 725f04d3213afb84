"""`manyheads predict`."""

from manyheads._utils.progress import progress
from manyheads.model import Model
from manyheads.pipeline.predict import predict_file
from manyheads.pipeline.settings import PredictSettings


def run(settings: PredictSettings, model: Model) -> None:
    with progress(settings.progress) as report:
        messages = predict_file(model, settings, report)
    print(*messages, sep="\n")
