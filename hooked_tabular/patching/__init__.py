"""Run one table with parts of another's activations, and see what each part does to the score."""

from hooked_tabular.patching.activation import activation_patch
from hooked_tabular.patching.attribution import attribution_patch
from hooked_tabular.patching.path import path_patch

__all__ = ["activation_patch", "attribution_patch", "path_patch"]
