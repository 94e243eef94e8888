"""Renders a report as one self-contained HTML page."""

from segexport.evaluate.page.render import write_page

__all__ = ["write_page"]
