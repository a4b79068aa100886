"""From a name or a path to a model with its weights."""

from collections.abc import Mapping
from pathlib import Path
from typing import TypeVar

import torch
from torch import Tensor

from hooked_tabular import memory
from hooked_tabular.config import TASKS, ModelConfig, Task
from hooked_tabular.errors import CheckpointError, check_choice, nearest, some
from hooked_tabular.families import FAMILIES
from hooked_tabular.families.base import Checkpoint
from hooked_tabular.families.keymap import Key, convert
from hooked_tabular.loading import hub, read, saved
from hooked_tabular.loading.registry import MODELS
from hooked_tabular.network import Network

Model = TypeVar("Model", bound=Network)


def load(
    model_class: type[Model],
    name_or_path: str | Path,
    task: Task | None,
    device: torch.device,
    dtype: torch.dtype,
) -> tuple[Model, Path]:
    """The model, and the file that its weights came from."""
    check_choice("task", task, (*TASKS, None))
    check_choice("dtype", dtype, (torch.float32, torch.float64, torch.bfloat16, torch.float16))
    path = locate(name_or_path)
    try:
        path = read.weights_file(path)
        model, tensors = plan(model_class, read.read(path), task)
    except (CheckpointError, OSError) as error:
        raise CheckpointError(f"Cannot load {path}: {error}.") from None

    # Buffers are constants such as bucket borders, which half precision would spoil.
    for weight in model.parameters():
        weight.data = weight.data.to(dtype)
    size = sum(tensor.nbytes for tensor in model.state_dict().values())
    memory.require(size, device, f"The model in {path}", "dtype=torch.bfloat16 would halve that.")
    model.to_empty(device=device)
    model.load_state_dict(tensors)
    return model.eval(), path


def locate(name_or_path: str | Path) -> Path:
    """A registered name wins over a folder of that name, which `./name` selects."""
    if isinstance(name_or_path, str) and name_or_path in MODELS:
        return hub.fetch(MODELS[name_or_path])
    path = Path(name_or_path).expanduser()
    if not path.exists():
        raise CheckpointError(
            f"{str(name_or_path)!r} is neither a model name nor an existing path. "
            f"Nearest names: {nearest(name_or_path, MODELS)}."
        )
    return path


def plan(
    model_class: type[Model], checkpoint: Checkpoint, task: Task | None
) -> tuple[Model, Mapping[str, Tensor]]:
    """An empty model that fits the checkpoint, and the checkpoint's tensors under its names."""
    ours = saved.is_ours(checkpoint.config)
    try:
        cfg = saved.config_of(checkpoint.config) if ours else _published_config(checkpoint)
        with torch.device("meta"):
            model = model_class(cfg)
    except CheckpointError:
        raise
    except (ArithmeticError, LookupError, RuntimeError, TypeError, ValueError) as error:
        raise CheckpointError(f"its config does not describe a model ({error!r})") from None
    if task not in (None, cfg.task):
        raise CheckpointError(f"it is a model for {cfg.task}, not for {task}")
    state = model.state_dict()
    keys = [Key(name, [name]) for name in state] if ours else model.family.keys(cfg, checkpoint)
    return model, convert(keys, checkpoint.tensors, state)


def _published_config(checkpoint: Checkpoint) -> ModelConfig:
    for family in FAMILIES.values():
        if family.recognises(checkpoint):
            return family.read_config(checkpoint)
    raise CheckpointError(
        f"its layout is not that of a published {' or '.join(FAMILIES)} file. Its architecture "
        f"name is {checkpoint.architecture!r}, and its tensors are {some(checkpoint.tensors, 3)}"
    )
