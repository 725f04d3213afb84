"""The summary that a run prints."""

from collections.abc import Iterable, Sequence

from rich.table import Table
from rich.text import Text

from manyheads.report.console import console, plain, table
from manyheads.report.record import Record

_LARGEST_MATRIX, _MOST_LINES = 12, 30


def print_run(record: Record) -> None:
    screen, metrics = console(), record.metrics
    screen.print(plain(record.title[0].upper() + record.title[1:]), style="bold")
    screen.print(_pairs(record.facts.items()))
    for note in metrics["notes"]:
        screen.print(plain(note))
    if columns := list(metrics.get("columns", {}).items()):
        if len(columns) > _MOST_LINES:  # those that were left out matter most
            columns = sorted(columns, key=lambda column: not column[1].startswith("left out"))
        screen.print("", table([("Column", "Became"), *_first(columns)], left=2))
    if record.evaluation:
        screen.print("", table(record.figure_table))
        screen.print("", _confusion(record.model.classes, record.evaluation.figures, record.model.head.multilabel))
    for warning in metrics["warnings"]:
        screen.print(plain(f"Warning: {warning}"), style="yellow")


def _confusion(classes: list[str], figures: dict, multilabel: bool) -> Table:
    if multilabel:
        parts = zip(classes, figures["confusion_matrix"], figures["per_class"]["f1"], strict=True)
        rows = [(name, m[1][1], m[1][0], m[0][1], m[0][0], f"{f1:.3f}") for name, m, f1 in parts]
        return table([("Label", "Found", "Missed", "False alarms", "Rightly absent", "F1"), *_first(rows)])
    if len(classes) > _LARGEST_MATRIX:
        pairs = [
            (classes[pair["true"]], classes[pair["predicted"]], pair["count"]) for pair in figures["most_confused"]
        ]
        return table([("True class", "Taken for", "Rows"), *pairs[:10]], left=2)
    parts = zip(classes, figures["confusion_matrix"], figures["per_class"]["recall"], strict=True)
    return table(
        [("True \\ predicted", *classes, "Recall"), *((name, *row, f"{recall:.1%}") for name, row, recall in parts)]
    )


def _first(rows: Sequence[Sequence[object]]) -> list[Sequence[object]]:
    more = [(f"and {len(rows) - _MOST_LINES:,} more in metrics.json",)] if len(rows) > _MOST_LINES else []
    return [*rows[:_MOST_LINES], *more]


def _pairs(items: Iterable[tuple[str, str]]) -> Table:
    grid = Table.grid(padding=(0, 2))
    for name, value in items:
        grid.add_row(Text(name, style="dim"), plain(value))
    return grid
