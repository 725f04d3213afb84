"""One job of `manyheads train`: from its config to the library's run, and what is printed of it."""

import json
import logging
import math
from dataclasses import replace
from pathlib import Path

from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig

from manyheads._utils.keys import as_command
from manyheads.commands.config import resolved
from manyheads.errors import InputError
from manyheads.pipeline.folder import METRICS, RECORD, Record, check_same_settings, read_record, record_of
from manyheads.pipeline.settings import TrainSettings

FAILURE = "failure.txt"
log = logging.getLogger(__name__)


@as_command()  # again, in a launcher's own process
def run_job(config: DictConfig) -> float:
    """Returns the validation log loss, for a sweeper to minimise. It is infinite if the job has none."""
    job = HydraConfig.get()
    folder, given = Path(job.runtime.output_dir), resolved(config) | {"out": job.runtime.output_dir}
    try:
        if job.mode == RunMode.MULTIRUN:
            _run_in_a_sweep(TrainSettings.of(given), folder)
            metrics = json.loads((folder / METRICS).read_text(encoding="utf-8"))
            return metrics.get("val", {}).get("log_loss", math.inf)
        run_and_print(TrainSettings.of(given))
    except Exception as error:
        is_expected = isinstance(error, InputError | OSError)
        if job.mode == RunMode.MULTIRUN:
            log.exception("The job failed.")  # and must not stop the others
            (folder / FAILURE).write_text(str(error) if is_expected else f"{error!r}; see train.log", encoding="utf-8")
        elif is_expected:
            raise SystemExit(f"Error: {error}") from error  # past Hydra, which would add lines of its own
        else:
            raise
    return math.inf


def run_and_print(settings: TrainSettings, repeated: Record | None = None, in_a_sweep: bool = False) -> None:
    from manyheads._utils.progress import progress
    from manyheads._utils.ranks import chosen_device, process_group
    from manyheads.api import execute_run
    from manyheads.report.view import console

    with (
        progress(settings.progress, live=not in_a_sweep) as report,
        process_group(chosen_device(settings.device)) as ranks,
    ):
        result = execute_run(settings, report, ranks, repeated)
    if result is None:
        return
    from manyheads.report.terminal import one_line, print_summary, summary

    log.info("%s", summary(result))
    if in_a_sweep:
        print(f"Run {Path(settings.out or '').name}: {one_line(result)}", flush=True)
    else:
        print_summary(result, console())
        print(f"\nSaved in {settings.out}: report.html, metrics.json, predictions.csv and model/.")
    if (fit := result.metrics["fit"]).get("converged") is False:
        raise InputError(f"the fit did not converge ({fit['status']}). Raise l2 or fit.max_iterations.")


def _run_in_a_sweep(settings: TrainSettings, folder: Path) -> None:
    if settings.resume and (folder / METRICS).is_file():
        check_same_settings(folder, read_record(folder), record_of(settings.nested()))
        return
    (folder / FAILURE).unlink(missing_ok=True)
    run_and_print(replace(settings, resume=settings.resume and (folder / RECORD).is_file()), in_a_sweep=True)
