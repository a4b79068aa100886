"""Hooks, caches and causal analyses for tabular foundation models."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from hooked_tabular.core.hooks import HookPoint
    from hooked_tabular.core.indices import Ids, Positions
    from hooked_tabular.core.layout import Layout
    from hooked_tabular.data.inputs import Inputs
    from hooked_tabular.data.table import Table
    from hooked_tabular.families.custom import CustomConfig
    from hooked_tabular.inspection import inspect
    from hooked_tabular.model import HookedTabularTransformer
    from hooked_tabular.model.cache import ActivationCache
    from hooked_tabular.upstream.estimators import attach, estimator_for

__version__ = "0.2.0"
__all__ = [
    "ActivationCache",
    "CustomConfig",
    "HookPoint",
    "HookedTabularTransformer",
    "Ids",
    "Inputs",
    "Layout",
    "Positions",
    "Table",
    "attach",
    "estimator_for",
    "inspect",
]

# Imported on first use, so that the command line starts without torch.
_HOMES = {
    "ActivationCache": "model.cache",
    "CustomConfig": "families.custom",
    "HookPoint": "core.hooks",
    "HookedTabularTransformer": "model",
    "Ids": "core.indices",
    "Positions": "core.indices",
    "Inputs": "data.inputs",
    "Layout": "core.layout",
    "Table": "data.table",
    "attach": "upstream.estimators",
    "estimator_for": "upstream.estimators",
    "inspect": "inspection",
}
_MODULES = (
    "ablations",
    "activations",
    "lens",
    "probes",
    "representations",
    "attention",
    "attribution",
    "circuits",
    "corruptions",
    "custom",
    "effects",
    "errors",
    "influence",
    "intervals",
    "interventions",
    "metrics",
    "patching",
    "plots",
    "sae",
    "sweeps",
    "training",
)


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    if name in _MODULES:
        return import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *_HOMES, *_MODULES})
