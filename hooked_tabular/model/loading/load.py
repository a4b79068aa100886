"""From a name or a path to a model with its weights."""

from pathlib import Path
from typing import Any, TypeVar

import torch

from hooked_tabular import families
from hooked_tabular.core.config import TASKS, Task
from hooked_tabular.errors import CheckpointError, check_choice, nearest, some
from hooked_tabular.families.shared.base import Checkpoint, Reader
from hooked_tabular.families.shared.keymap import Key, check_names, convert
from hooked_tabular.model.loading import hub, playground, prior_labs, read, saved
from hooked_tabular.model.loading.registry import MODELS, task_of
from hooked_tabular.model.network import Network
from hooked_tabular.system import memory

Model = TypeVar("Model", bound=Network)


def load(
    model_class: type[Model],
    name_or_path: str | Path,
    task: Task | None,
    device: torch.device,
    dtype: torch.dtype,
) -> tuple[Model, Path]:
    """The model, and the file that its weights came from.

    A registered name wins over a folder of that name, which `./name` selects.
    """
    check_choice("task", task, (*TASKS, None))
    check_choice("dtype", dtype, (torch.float32, torch.float64, torch.bfloat16, torch.float16))
    if isinstance(name_or_path, str) and name_or_path in MODELS:
        named = task_of(name_or_path)
        if task not in (None, named):
            raise CheckpointError(f"{name_or_path} is a model for {named}, not for {task}.")
        path, task = hub.fetch(MODELS[name_or_path]), named
    else:
        path = _existing(name_or_path)
    try:
        path = read.weights_file(path, task)
        checkpoint = playground.completed(read.read(path), path, task)
        return build(model_class, checkpoint, task, device, dtype), path
    except (CheckpointError, OSError) as error:
        raise CheckpointError(f"Cannot load {path}: {error}.") from None


def build(
    model_class: type[Model],
    checkpoint: Checkpoint,
    task: Task | None,
    device: torch.device,
    dtype: torch.dtype,
) -> Model:
    """Allocate the model, and copy the stored tensors in one at a time."""
    model, keys = plan(model_class, checkpoint, task)
    if whole := _has_unsaved_tensors(model):
        model = model_class(model.cfg)
    # Buffers are constants such as bucket borders, which half precision would spoil.
    for weight in model.parameters():
        weight.data = weight.data.to(dtype)
    size = sum(tensor.nbytes for tensor in model.state_dict().values())
    memory.require(size, device, "This model", "dtype=torch.bfloat16 halves the size of float32.")
    if not whole:  # as `to_empty` does, but without the second that its imports take
        empty = {
            name: torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=device)
            for name, x in model.state_dict().items()
        }
        model.load_state_dict(empty, assign=True)
    state = model.to(device).state_dict()
    for name, tensor in convert(keys, checkpoint.tensors, state):
        state.pop(name).copy_(tensor.detach())
    for name in state.keys() & prior_labs.PACKAGED:
        state.pop(name).copy_(prior_labs.PACKAGED[name]())
    if state:
        raise CheckpointError(f"nothing in it gives {some(state)}")
    return model.eval()


def _has_unsaved_tensors(model: Network) -> bool:
    """Whether building the model makes something that no file holds: a constant, or a tie."""
    every = [tensor for _, tensor in model.named_parameters(remove_duplicate=False)]
    attributes = (value for module in model.modules() for value in vars(module).values())
    return (
        len(every) > len(list(model.parameters()))
        or not dict(model.named_buffers()).keys() <= model.state_dict().keys()
        or any(isinstance(value, torch.Tensor) for value in attributes)
    )


def _existing(name_or_path: str | Path) -> Path:
    path = Path(name_or_path).expanduser()
    if not path.exists():
        raise CheckpointError(
            f"{str(name_or_path)!r} is neither a model name nor an existing path. "
            f"Nearest names: {nearest(name_or_path, MODELS)}."
        )
    return path


def plan(
    model_class: type[Model], checkpoint: Checkpoint, task: Task | None
) -> tuple[Model, list[Key]]:
    """A model without storage that fits the checkpoint, and where each stored tensor goes."""
    reader = None if saved.is_ours(checkpoint.config) else _reader_of(checkpoint)
    try:
        cfg = reader.read_config(checkpoint, task) if reader else saved.config_of(checkpoint.config)
        with torch.device("meta"):
            model = model_class(cfg)
    except CheckpointError:
        raise
    except (ArithmeticError, LookupError, RuntimeError, TypeError, ValueError) as error:
        raise CheckpointError(f"its config does not describe a model ({error!r})") from None
    if task not in (None, cfg.task):
        raise CheckpointError(f"it is a model for {cfg.task}, not for {task}")
    names, stored = list(model.state_dict()), list(checkpoint.tensors)
    keys = reader.keys(cfg, stored, names) if reader else [Key(name, [name]) for name in names]
    check_names(keys, stored)
    return model, keys


def _reader_of(checkpoint: Checkpoint) -> Reader[Any]:
    tried = []
    for name in families.names():
        if isinstance(family := families.find(name), Reader):
            if family.recognises(checkpoint):
                return family
            tried.append(name)
    raise CheckpointError(
        f"its layout is not that of a published {', '.join(tried)} file. Its architecture "
        f"name is {checkpoint.architecture!r}, and its tensors are {some(checkpoint.tensors, 3)}"
    )
