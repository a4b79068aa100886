"""The activations of one run."""

from hooked_tabular.model.cache.replaying import ReplayingCache
from hooked_tabular.model.cache.stored import ActivationCache
from hooked_tabular.model.cache.view import View

__all__ = ["ActivationCache", "ReplayingCache", "View"]
