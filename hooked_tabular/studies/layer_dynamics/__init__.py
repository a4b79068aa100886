"""What does each layer do? Skipping, repeating and swapping layers, seen through a tuned lens."""

from hooked_tabular.studies.layer_dynamics.study import Settings, Study, run

__all__ = ["Settings", "Study", "run"]
