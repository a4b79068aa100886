"""The folder format of `save_pretrained`: `config.json` and `model.safetensors`."""

import json
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from torch import Tensor

from hooked_tabular import families
from hooked_tabular.core.config import ModelConfig
from hooked_tabular.errors import CheckpointError, InputError, some
from hooked_tabular.system.formats import Format
from hooked_tabular.system.storage import replacing

FORMAT = Format("hooked_tabular", 2, "a saved model", CheckpointError, checked_since=2)
CONFIG_FILE, WEIGHTS_FILE = "config.json", "model.safetensors"


def is_ours(config: Mapping[str, object]) -> bool:
    return config.get("format") == FORMAT.name


def read_config(folder: Path) -> dict[str, Any]:
    """Ours, or a publisher's of the same name."""
    try:
        config = json.loads((folder / CONFIG_FILE).read_bytes())
    except (OSError, ValueError) as error:
        raise CheckpointError(f"the {CONFIG_FILE} beside it cannot be read ({error})") from None
    if not isinstance(config, dict):
        raise CheckpointError(f"the {CONFIG_FILE} beside it is not a JSON object")
    return config


def write(folder: Path, cfg: ModelConfig, tensors: Mapping[str, Tensor]) -> None:
    """Replaces a model that was saved here before, and nobody else's files."""
    config_path, weights_path = folder / CONFIG_FILE, folder / WEIGHTS_FILE
    foreign = not is_ours(read_config(folder)) if config_path.exists() else weights_path.exists()
    if foreign:
        raise CheckpointError(f"{folder} holds another tool's model files. Choose another folder.")
    fields = {"family": cfg.family, "config": asdict(cfg)}
    config = {"format": FORMAT.name, "format_version": FORMAT.version} | fields
    with replacing(weights_path) as weights, replacing(config_path) as text:
        text.write_text(json.dumps(config, indent=2) + "\n")
        FORMAT.fill(weights, tensors, fields)


def check(file: Path, header: Mapping[str, str], config: Mapping[str, Any]) -> None:
    """The weights carry a checksum, and a copy of their config. In version 1 they have neither."""
    if _version(config) == 1 and "checksum" not in header:
        return
    try:
        _, fields = FORMAT.read_tensors(file)
    except CheckpointError:
        raise CheckpointError("it is damaged: its content does not match its checksum") from None
    stored, beside = (
        {"family": one.get("family"), **dict(one.get("config") or {})} for one in (fields, config)
    )
    if changed := [key for key in stored | beside if stored.get(key) != beside.get(key)]:
        raise CheckpointError(
            f"the {CONFIG_FILE} beside it is damaged or was edited. These weights were saved with "
            f"{some(f'{key}={stored.get(key)}' for key in changed)}. To change a setting, set it "
            "on model.cfg and save again"
        )


def config_of(config: Mapping[str, object]) -> ModelConfig:
    version = _version(config)
    try:
        family = families.find(str(config.get("family")))
    except InputError as error:
        reason = str(error).rstrip(".")
        raise CheckpointError(reason[0].lower() + reason[1:]) from None
    fields: dict[str, Any] = dict(config["config"])  # type: ignore[call-overload]
    if version == 1:  # whose models shared out their width, whatever `d_head` said
        fields["d_head"] = fields["d_model"] // fields["n_heads"]
    return family.config_class(**fields)


def _version(config: Mapping[str, Any]) -> int:
    if (version := config.get("format_version")) not in range(1, FORMAT.version + 1):
        raise CheckpointError(
            f"it is in format version {version!r}, and this release reads up to version "
            f"{FORMAT.version}. Upgrade hooked_tabular"
        )
    return config["format_version"]
