"""One interactive page that says why a model predicts what it does for single test rows."""

from hooked_tabular.inspection.page import Inspection, inspect

__all__ = ["Inspection", "inspect"]
