"""Do later layers make up for an ablated one? Total against direct effects, over many tables."""

from hooked_tabular.studies.self_repair.measure import Settings
from hooked_tabular.studies.self_repair.published import TABARENA_TASKS
from hooked_tabular.studies.self_repair.report import Study
from hooked_tabular.studies.self_repair.study import Comparison, compare, run

__all__ = ["TABARENA_TASKS", "Comparison", "Settings", "Study", "compare", "run"]
