"""The activations of one run."""

from hooked_tabular.cache.replaying import ReplayingCache
from hooked_tabular.cache.stored import ActivationCache
from hooked_tabular.cache.view import View

__all__ = ["ActivationCache", "ReplayingCache", "View"]
