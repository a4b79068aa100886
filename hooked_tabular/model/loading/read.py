"""Reading a checkpoint's container, recognised by its content. Nothing in a file is executed."""

import json
import pickle
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from torch import Tensor

from hooked_tabular.core.config import TASKS, Task
from hooked_tabular.errors import CheckpointError, some
from hooked_tabular.families import kumo
from hooked_tabular.families.shared.base import Checkpoint
from hooked_tabular.model.loading import saved
from hooked_tabular.system.formats import LazyTensors

HEADER_KEYS = ("config", "architecture_name", "inference_config")
"""What a safetensors file without a config beside it holds as JSON in its header."""
PLAYGROUND = "nanotabpfn"
"""The architecture of a file that has the two entries which TFM-Playground writes."""


def weights_file(path: Path, task: Task | None) -> Path:
    """The path itself, or the one checkpoint in a folder or in its subfolder for the task."""
    if not path.is_dir():
        return path
    if subfolders := [name for name in TASKS if (path / name).is_dir()]:
        if task is None and len(subfolders) > 1:
            raise CheckpointError(
                'it holds both heads, so pass task="classification" or "regression"'
            )
        path /= task if task in subfolders else subfolders[0]
    files = sorted(f for suffix in ("safetensors", "ckpt") for f in path.glob(f"*.{suffix}"))
    if len(files) != 1:
        raise CheckpointError(
            f"a folder must hold one .safetensors or .ckpt file, and this has "
            f"{some(file.name for file in files)}. Pass the path of the file"
        )
    return files[0]


def read(file: Path) -> Checkpoint:
    with file.open("rb") as stream:
        start = stream.read(9)
    if start[8:] == b"{":
        try:
            tensors = LazyTensors(file)
            if "cfg" in tensors.header:  # TabDPT
                return _checkpoint(
                    {"config": json.loads(tensors.header["cfg"]), "state_dict": tensors}
                )
            if "architecture_name" not in tensors.header:
                config = saved.read_config(file.parent)
                if saved.is_ours(config):
                    saved.check(file, tensors.header, config)
                return Checkpoint(config, tensors)
            header = {key: json.loads(tensors.header.get(key, "null")) for key in HEADER_KEYS}
        except (SafetensorError, json.JSONDecodeError) as error:
            raise CheckpointError(f"it is damaged or cut short ({error})") from None
        return _checkpoint(header | {"state_dict": tensors})
    if start.startswith((b"PK", b"\x80")):
        return _read_torch(file)
    raise CheckpointError("it is neither a safetensors file nor a torch checkpoint")


def torch_content(file: Path) -> Any:
    try:
        return torch.load(file, "cpu", weights_only=True, mmap=zipfile.is_zipfile(file))
    except pickle.UnpicklingError:
        raise CheckpointError(
            "it holds objects other than tensors and plain data, and loading those could run code"
        ) from None
    except Exception as error:  # a damaged pickle fails in many ways
        if _is_fitted_estimator(file):
            raise CheckpointError(
                "it is a fitted TabPFN estimator, which holds no weights. Open it with "
                "tabpfn.model_loading.load_fitted_tabpfn_model, and pass that to attach()"
            ) from None
        raise CheckpointError(f"it is damaged, cut short or not a checkpoint ({error})") from None


def _is_fitted_estimator(file: Path) -> bool:
    try:
        with zipfile.ZipFile(file) as archive:
            return "init_params.json" in archive.namelist()
    except zipfile.BadZipFile:
        return False


def _read_torch(file: Path) -> Checkpoint:
    content = torch_content(file)
    match content:
        case {"architecture": Mapping() as config, "model": Mapping() as tensors}:
            checkpoint = Checkpoint(config, tensors, PLAYGROUND)
        case (Mapping() as tensors, _, Mapping() as config):  # TabPFN v1, with its optimiser
            checkpoint = Checkpoint(config, tensors)
        case {kumo.MARK: _}:  # the weights alone
            checkpoint = Checkpoint({}, content)
        case {"feature_encoder.linear_layer.weight": _}:
            raise CheckpointError(
                "it holds nanoTabPFN's weights alone, which do not say how many heads there are. "
                "Load the run's latest_checkpoint.pth"
            )
        case _:
            checkpoint = _checkpoint(content if isinstance(content, Mapping) else {})
    if others := [name for name, x in checkpoint.tensors.items() if not isinstance(x, Tensor)]:
        raise CheckpointError(f"the entries {some(others)} of its state_dict are not tensors")
    return checkpoint


def _checkpoint(parts: Mapping[str, Any]) -> Checkpoint:
    config, tensors = parts.get("config"), parts.get("state_dict")
    if not (isinstance(config, Mapping) and isinstance(tensors, Mapping)):
        raise CheckpointError(f"expected 'config' and 'state_dict' in it, and found {some(parts)}")
    settings = parts.get("inference_config")
    settings = settings if isinstance(settings, Mapping) else {}
    return Checkpoint(config, tensors, parts.get("architecture_name"), settings)
