"""`manyheads evaluate`."""

from dataclasses import replace

from manyheads._utils.progress import progress
from manyheads.evaluation import execute
from manyheads.model import Model
from manyheads.pipeline.devices import chosen_device
from manyheads.pipeline.settings import EvaluateSettings
from manyheads.report.console import console
from manyheads.report.terminal import print_summary


def run(settings: EvaluateSettings, model: Model) -> None:
    with progress(settings.progress) as report:
        result = execute(replace(settings, model=model.to(chosen_device(settings.device))), report)
    print_summary(result, console())
    if settings.out:
        print(f"\nSaved in {settings.out}: report.html, metrics.json and predictions.csv.")
