"""Fills a template. Every value is escaped, so a text can be neither markup nor a control code."""

from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup

from nbllm.formats.output import atomic_write
from nbllm.printing import inert


def _shown(value: Any) -> Any:
    return value if isinstance(value, Markup) else inert(str(value))


def write_page(path: Path, template: str, **values: Any) -> None:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        finalize=_shown,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    page = environment.get_template(template).render(values)
    with atomic_write(path) as temporary:
        temporary.write_text(page, encoding="utf-8")
