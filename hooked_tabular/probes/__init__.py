"""What can be read from activations, measured on held-out test rows and beside its controls."""

from hooked_tabular.probes.models import MLP, Logistic, Ridge
from hooked_tabular.probes.sweep import directions, probe, untrained

__all__ = ["MLP", "Logistic", "Ridge", "directions", "probe", "untrained"]
