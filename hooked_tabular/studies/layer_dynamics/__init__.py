"""What does each layer do? Skipping, repeating and swapping layers, seen through a tuned lens."""

from hooked_tabular.studies.layer_dynamics.measure import Settings
from hooked_tabular.studies.layer_dynamics.report import Study
from hooked_tabular.studies.layer_dynamics.study import run

__all__ = ["Settings", "Study", "run"]
