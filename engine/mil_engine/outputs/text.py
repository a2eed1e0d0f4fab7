"""Users' text on its way into pages and sheets, where it must stay text."""

import csv
import io
import re
from collections.abc import Iterable
from functools import cache
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import jinja2

FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")
NUMBER = re.compile(r"[+-]?\d+(\.\d+)?")


def _cell(value: object) -> object:
    """A spreadsheet would run text that starts like a formula; an apostrophe stops that."""
    return f"'{value}" if isinstance(value, str) and FORMULA.match(value) and not NUMBER.fullmatch(value) else value


def csv_text(rows: Iterable[Iterable[object]]) -> str:
    text = io.StringIO()
    csv.writer(text).writerows(map(_cell, row) for row in rows)
    return text.getvalue()


def sheet_text(rows: Iterable[Iterable[object]]) -> str:
    """For people. Excel takes a CSV file for UTF-8 only if it starts with a byte order mark."""
    return "\ufeff" + csv_text(rows)


@cache
def _templates(package: str) -> "jinja2.Environment":
    import jinja2

    loader = jinja2.ChoiceLoader([jinja2.PackageLoader(package), jinja2.PackageLoader("mil_engine")])
    return jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)


def render(package: str, template: str, **values: object) -> str:
    return _templates(package).get_template(template).render(**values)
