"""Rendering a template to a page. All that is put into it is escaped, but for our own SVG."""

from pathlib import Path
from typing import Any

import jinja2

from manyheads.atomic import atomically


def write_page(path: Path, template: str, **content: Any) -> None:
    loader = jinja2.PackageLoader("manyheads.report")
    environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters |= {"count": "{:,}".format, "percent": "{:.1%}".format, "share": "{:.3f}".format}
    with atomically(path) as draft:
        draft.write_text(environment.get_template(template).render(content), encoding="utf-8", errors="replace")
