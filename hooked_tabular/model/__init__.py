"""The model class, its network, its cache and its files."""

from hooked_tabular.model.transformer import HookedTabularTransformer

__all__ = ["HookedTabularTransformer"]
