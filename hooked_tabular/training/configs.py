"""Where the config of a model to train comes from."""

import json
from pathlib import Path

from hooked_tabular import families
from hooked_tabular.core.config import ModelConfig, Task
from hooked_tabular.data import prior
from hooked_tabular.errors import InputError, naming
from hooked_tabular.families.tabpfn_v2 import TabPFNv2Config
from hooked_tabular.model import HookedTabularTransformer

N_BUCKETS = 128


def mini_config(task: Task, n_layers: int = 6, d_model: int = 64, n_heads: int = 4) -> ModelConfig:
    """The architecture of `mini-classifier` and `mini-regressor`, at their size by default."""
    if d_model % n_heads:
        raise InputError(f"The width, {d_model}, must be a multiple of the {n_heads} heads.")
    return TabPFNv2Config(
        task=task,
        n_layers=n_layers,
        d_model=d_model,
        n_heads=n_heads,
        d_head=d_model // n_heads,
        d_mlp=4 * d_model,
        d_out=prior.MAX_CLASSES if task == "classification" else N_BUCKETS,
    )


def read_config(source: str, task: Task | None) -> ModelConfig:
    """From a JSON file with a `family` and a `config`, or from a model's name or path."""
    if not source.lower().endswith(".json"):
        return HookedTabularTransformer.from_pretrained(source, task, "cpu").cfg
    with naming(source):
        try:
            stored = json.loads(Path(source).expanduser().read_bytes())
        except (OSError, ValueError) as error:
            raise InputError(f"It cannot be read as JSON ({error}).") from None
        match stored:
            case {"family": str(family), "config": dict(fields)}:
                config_class = families.find(family).config_class
            case _:
                raise InputError('Expected {"family": "custom", "config": {"task": …}}.')
        try:
            cfg = config_class(**fields)
        except TypeError as error:
            raise InputError(f"Its config does not fit the family {family!r}: {error}.") from None
        if task not in (None, cfg.task):
            raise InputError(f"It describes a model for {cfg.task}, not for {task}.")
    return cfg
