"""One interactive page that follows single test rows through a model."""

from hooked_tabular.inspection.page import Inspection, inspect

__all__ = ["Inspection", "inspect"]
