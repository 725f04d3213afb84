"""Rendering a template to a page. All that is put into it is escaped, but for our own SVG."""

from pathlib import Path
from typing import Any

import jinja2

from manyheads._utils.atomic import atomically
from manyheads.report.console import count


def rendered(template: str, **content: Any) -> str:
    loader = jinja2.PackageLoader("manyheads.report")
    environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters |= {"count": count, "percent": "{:.1%}".format, "share": "{:.3f}".format}
    return environment.get_template(template).render(content)


def write_page(path: Path, page: str) -> None:
    with atomically(path) as draft:
        draft.write_text(page, encoding="utf-8", errors="replace")
