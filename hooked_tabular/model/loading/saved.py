"""The folder format of `save_pretrained`: `config.json` and `model.safetensors`."""

import json
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path

from safetensors.torch import save_file
from torch import Tensor

from hooked_tabular.core.config import ModelConfig
from hooked_tabular.errors import CheckpointError
from hooked_tabular.families import FAMILIES
from hooked_tabular.model.loading import read
from hooked_tabular.system.storage import replacing

FORMAT = "hooked_tabular"
FORMAT_VERSION = 1
WEIGHTS_FILE = "model.safetensors"


def is_ours(config: Mapping[str, object]) -> bool:
    return config.get("format") == FORMAT


def write(folder: Path, cfg: ModelConfig, tensors: Mapping[str, Tensor]) -> None:
    """Replaces a model that was saved here before, and nobody else's files."""
    config_path, weights_path = folder / read.CONFIG_FILE, folder / WEIGHTS_FILE
    foreign = (
        not is_ours(read.read_config(folder)) if config_path.exists() else weights_path.exists()
    )
    if foreign:
        raise CheckpointError(f"{folder} holds another tool's model files. Choose another folder.")
    config = {
        "format": FORMAT,
        "format_version": FORMAT_VERSION,
        "family": cfg.family,
        "config": asdict(cfg),
    }
    with replacing(weights_path) as weights, replacing(config_path) as text:
        save_file({name: x.cpu().contiguous() for name, x in tensors.items()}, weights)
        text.write_text(json.dumps(config, indent=2) + "\n")


def config_of(config: Mapping[str, object]) -> ModelConfig:
    version, family = config.get("format_version"), config.get("family")
    if version != FORMAT_VERSION or family not in FAMILIES:
        raise CheckpointError(
            f"it is a {family!r} model in format version {version!r}, and this release reads "
            f"{list(FAMILIES)} in version {FORMAT_VERSION}. Upgrade hooked_tabular"
        )
    return FAMILIES[str(family)].config_class(**config["config"])  # type: ignore[arg-type]
