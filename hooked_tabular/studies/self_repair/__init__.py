"""Do later layers make up for an ablated one? Total against direct effects, over many tables."""

from hooked_tabular.studies.self_repair.measure import Settings
from hooked_tabular.studies.self_repair.study import Study, run

__all__ = ["Settings", "Study", "run"]
