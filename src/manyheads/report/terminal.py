"""The summary that a run prints."""

import io
from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.table import Table
from rich.text import Text

from manyheads.pipeline.result import Result
from manyheads.report.view import METRIC_NAMES, RunView, console, plain, shown, table

_MOST_LINES = 30


def print_summary(result: Result, screen: Console) -> None:
    view, metrics = RunView(result), result.metrics
    screen.print(plain(view.title[0].upper() + view.title[1:]), style="bold")
    if metrics["verdict"]:
        screen.print(plain(metrics["verdict"]), style="bold yellow")
    screen.print(_pairs(view.facts.items()))
    for note in metrics["notes"]:
        screen.print(plain(note))
    if columns := list(metrics.get("columns", {}).items()):
        if len(columns) > _MOST_LINES:  # those that were left out matter most
            columns = sorted(columns, key=lambda column: not column[1].startswith("left out"))
        screen.print("", table([("Column", "Became"), *_first(columns)], left=2))
    if view.evaluation:
        screen.print("", table(view.metric_table))
        (header, *rows), text_columns = view.layout.confusion_table(view.classes, view.evaluation.figures)
        screen.print("", table([header, *_first(rows)], left=text_columns))
    if drift := view.measured.get("moved_columns"):
        screen.print("", table([("Drifted from training", ""), *_first(list(drift.items()))], left=2))
    for warning in metrics["warnings"]:
        screen.print(plain(f"Warning: {warning}"), style="yellow")


def summary(result: Result) -> str:
    print_summary(result, console(text := io.StringIO()))
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines())


def one_line(result: Result) -> str:
    view = RunView(result)
    metric = view.layout.tiles[0]
    value = shown(metric, view.evaluation.figures[metric]) if view.evaluation else "unmeasured"
    return f"{view.title}, seed {result.metrics['seed']}: {view.stage} {METRIC_NAMES[metric].lower()} {value}"


def _first(rows: Sequence[Sequence[object]]) -> list[Sequence[object]]:
    more = [(f"and {len(rows) - _MOST_LINES:,} more in metrics.json",)] if len(rows) > _MOST_LINES else []
    return [*rows[:_MOST_LINES], *more]


def _pairs(items: Iterable[tuple[str, str]]) -> Table:
    grid = Table.grid(padding=(0, 2))
    for name, value in items:
        grid.add_row(Text(name, style="dim"), plain(value))
    return grid
