"""One HTML page for one or more log folders. It needs matplotlib, and not torch."""

from towerflow.report.page import write_report

__all__ = ["write_report"]
