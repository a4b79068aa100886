"""Hooks and caches inside the publishers' own fitted estimators."""

from hooked_tabular.upstream.estimators.attached import AttachedModel
from hooked_tabular.upstream.estimators.attaching import attach
from hooked_tabular.upstream.estimators.making import estimator_for

__all__ = ["AttachedModel", "attach", "estimator_for"]
