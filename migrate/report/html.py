"""report.html: one page that needs nothing but itself."""

from __future__ import annotations

from typing import TYPE_CHECKING

import jinja2

if TYPE_CHECKING:
    from migrate.bundle import Bundle


def render(bundle: Bundle) -> str:
    pages = jinja2.Environment(loader=jinja2.PackageLoader("migrate.report"), autoescape=True)
    return pages.get_template("report.html").render(report=bundle.report)
