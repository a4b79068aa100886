"""A publisher's estimator around a model that loads by name."""

from importlib import import_module
from typing import Any

import torch

from hooked_tabular.errors import InputError, MissingPackageError, nearest
from hooked_tabular.model import HookedTabularTransformer
from hooked_tabular.model.loading import hub
from hooked_tabular.model.loading.registry import MODELS, task_of
from hooked_tabular.upstream.estimators.attaching import ADAPTERS
from hooked_tabular.upstream.export import exported


def estimator_for(name: str, **options: Any) -> Any:
    """An unfitted TabPFN or TabICL estimator with the weights of this name, ready for `attach`.

    The options are the estimator's own. A bundled model runs in that of its architecture.
    """
    if name not in MODELS:
        raise InputError(f"No model is named {name!r}. Nearest: {nearest(name, MODELS)}.")
    bundled = (
        None if MODELS[name].repo else HookedTabularTransformer.from_pretrained(name, device="cpu")
    )
    package = (name if bundled is None else bundled.cfg.family).split("-")[0]
    for kind, (adapter, task) in ADAPTERS.items():
        if (adapter.package, task) == (package, task_of(name)):
            try:
                estimator = getattr(import_module(package), kind)
            except ImportError:
                install = f"pip install '{package}=={adapter.release}.*'"
                raise MissingPackageError(f"{kind} needs its package: {install}") from None
            path = hub.fetch(MODELS[name]) if bundled is None else exported(bundled)
            if torch.cuda.device_count() > 1:  # TabPFN would take them all, and attach takes one
                options.setdefault("device", "cuda:0")
            return estimator(model_path=str(path), **options)
    raise InputError(f"{name} does not run in any of {', '.join(ADAPTERS)}.")
