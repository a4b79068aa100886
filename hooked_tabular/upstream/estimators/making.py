"""A publisher's estimator around a model that loads by name."""

from functools import cache
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from hooked_tabular.errors import InputError, MissingPackageError, nearest
from hooked_tabular.families.shared.keymap import revert
from hooked_tabular.model import HookedTabularTransformer
from hooked_tabular.model.loading import hub
from hooked_tabular.model.loading.registry import MODELS, task_of
from hooked_tabular.upstream.estimators.attaching import ADAPTERS


def estimator_for(name: str, **options: Any) -> Any:
    """An unfitted TabPFN or TabICL estimator with the weights of this name, ready for `attach`.

    The options are the estimator's own. The bundled models run in TabPFN's estimators.
    """
    if name not in MODELS:
        raise InputError(f"No model is named {name!r}. Nearest: {nearest(name, MODELS)}.")
    bundled = MODELS[name].repo is None
    package = "tabpfn" if bundled else name.split("-")[0]
    for kind, (adapter, task) in ADAPTERS.items():
        if (adapter.package, task) == (package, task_of(name)):
            try:
                estimator = getattr(import_module(package), kind)
            except ImportError:
                install = f"pip install '{package}=={adapter.release}.*'"
                raise MissingPackageError(f"{kind} needs its package: {install}") from None
            path = _exported(name) if bundled else hub.fetch(MODELS[name])
            return estimator(model_path=str(path), **options)
    raise InputError(f"{name} does not run in any of {', '.join(ADAPTERS)}.")


@cache
def _folder() -> TemporaryDirectory[str]:
    """It lasts as long as the process."""
    return TemporaryDirectory(prefix="hooked-tabular-")


@cache
def _exported(name: str) -> Path:
    """A bundled model as a TabPFN v2 checkpoint."""
    model = HookedTabularTransformer.from_pretrained(name, device="cpu")
    cfg, ours = model.cfg, model.state_dict()
    tensors = revert(model.family.keys(cfg, [], list(ours)), ours)
    if cfg.task == "regression":
        tensors["criterion.losses_per_bucket"] = torch.zeros(cfg.d_out)
    config = {
        "emsize": cfg.d_model,
        "nhead": cfg.n_heads,
        "nlayers": cfg.n_layers,
        "max_num_classes": cfg.d_out * (cfg.task == "classification"),
        "num_buckets": cfg.d_out,
        "seed": cfg.seed,
    }
    path = Path(_folder().name) / f"{name}.ckpt"
    torch.save({"state_dict": tensors, "config": config, "architecture_name": "tabpfn_v2"}, path)
    return path
