"""The start of a sweep, and its end, which gathers what its jobs left on disk, wherever they ran."""

import json
from pathlib import Path
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import OmegaConf

from manyheads._utils.progress import Lines
from manyheads.commands.jobs import FAILURE
from manyheads.errors import InputError, collected_warnings
from manyheads.pipeline.folder import RECORD, SWEEP_RECORD, check_free, check_same_data, read_record, write_json
from manyheads.pipeline.settings import TrainSettings
from manyheads.report.sweep import SweepJob, report_sweep


def begin(folder: Path, overrides: list[str], resume: bool) -> None:
    """A sweep is resumed only with the words that it was started with, in their order, since that numbers its jobs."""
    words = [word for word in overrides if not word.startswith(("out=", "resume=", "hydra/launcher", "hydra.launcher"))]
    was_started = (folder / SWEEP_RECORD).is_file()
    if was_started and not (resume or (folder / "summary.csv").is_file()):
        raise InputError(f"{folder} holds an interrupted sweep. Add resume=true to finish it, or give a new folder.")
    if not resume:
        check_free(folder, resume=False, others=["[0-9]", "[0-9][0-9]", "[0-9][0-9][0-9]", "multirun.yaml"])
        write_json(folder / SWEEP_RECORD, words)
        return
    if not was_started:
        raise InputError(
            f"there is no {folder / SWEEP_RECORD} to resume from; give the interrupted sweep's folder with out=."
        )
    if (earlier := json.loads((folder / SWEEP_RECORD).read_text(encoding="utf-8"))) != words:
        raise InputError(f"{folder} holds the sweep of {' '.join(earlier)}. Give those settings, or a new folder.")
    _check_data(folder)


def _check_data(folder: Path) -> None:
    """Before any job runs, so that no comparison mixes runs on different data."""
    from manyheads.pipeline.prepare import prepare

    records = [read_record(path.parent) for path in sorted(folder.glob(f"*/{RECORD}"))]
    for record in {json.dumps(one["checksums"]): one for one in records if "checksums" in one}.values():
        with collected_warnings():
            check_same_data(record, prepare(TrainSettings.of(record["settings"]), Lines()).checksums)


def conclude(folder: Path, failure: str | None) -> None:
    """`failure` is that of the sweep as a whole, after which jobs may be missing."""
    folders = sorted((path.parent for path in folder.glob("*/.hydra")), key=lambda path: (len(path.name), path.name))
    settings = [_overrides(job) for job in folders]
    swept = [key for key in settings[0] if len({own.get(key) for own in settings}) > 1]
    jobs = [_job(job, {key: own.get(key, "") for key in swept}) for job, own in zip(folders, settings, strict=True)]
    report_sweep(jobs, folder)
    print(f"\nSaved in {folder}: summary.csv, report.html, and a folder for each run.")
    if failed := sum(bool(job.failure) for job in jobs):
        raise InputError(f"{failed} of {len(jobs)} runs failed." + (f" And {failure}" if failure else ""))
    if failure:
        raise InputError(failure)


def has_validation(folder: Path) -> bool:
    return any("val" in json.loads(path.read_text(encoding="utf-8")) for path in folder.glob("*/metrics.json"))


def _overrides(folder: Path) -> dict[str, str]:
    lines = OmegaConf.to_container(OmegaConf.load(folder / ".hydra" / "overrides.yaml"))
    parsed = OverridesParser.create().parse_overrides([str(line) for line in lines or []])
    return {override.key_or_group: _shown(override.value()) for override in parsed}


def _shown(value: Any) -> str:
    if isinstance(value, bool | None):
        return json.dumps(value)
    return f"{value:.6g}" if isinstance(value, float) else str(value)


def _job(folder: Path, settings: dict[str, str]) -> SweepJob:
    if (folder / FAILURE).is_file():
        return SweepJob(folder, settings, None, (folder / FAILURE).read_text(encoding="utf-8"))
    if (folder / "metrics.json").is_file():
        return SweepJob(folder, settings, json.loads((folder / "metrics.json").read_text(encoding="utf-8")), None)
    return SweepJob(folder, settings, None, "it was stopped before it finished.")
