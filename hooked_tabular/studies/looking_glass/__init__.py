"""What does a regressor hold, and at which depth? Probes and lenses on known formulas."""

from hooked_tabular.studies.looking_glass.experiments import Settings
from hooked_tabular.studies.looking_glass.report import Study
from hooked_tabular.studies.looking_glass.study import run

__all__ = ["Settings", "Study", "run"]
