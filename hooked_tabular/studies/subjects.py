"""The models that a study is about, loaded one at a time wherever they are needed."""

from __future__ import annotations

import hashlib
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from hooked_tabular.core.config import ModelConfig, Task
from hooked_tabular.errors import CheckpointError, InputError
from hooked_tabular.model import HookedTabularTransformer
from hooked_tabular.model.loading.registry import MODELS
from hooked_tabular.studies import provenance
from hooked_tabular.system.devices import choose_device

ModelOrName = HookedTabularTransformer | str | Path
Weights = dict[str, Tensor]

_held: dict[str, HookedTabularTransformer] = {}
"""The one model that this process has loaded for a study, under its subject's key."""


@dataclass(frozen=True)
class Subject:
    """A model's identity, and how to get it again. It holds no weights that it loaded itself."""

    name: str
    cfg: ModelConfig
    record: dict[str, Any]
    """Its config and weights."""
    modules: str
    """The hash of its module tree."""
    checkpoint: dict[str, str] | None
    source: HookedTabularTransformer | str | None
    """The caller's own model, or a name or path. None on a worker that is sent the weights."""
    device: str | None

    @classmethod
    def of(
        cls,
        model: ModelOrName | Subject,
        name: str | None = None,
        task: Task | None = None,
        device: str | None = None,
    ) -> Subject:
        if isinstance(model, Subject):
            return model
        if isinstance(model, HookedTabularTransformer):
            if model.hooked:
                raise InputError(
                    "The model has hooks attached, which a study's record could not describe."
                )
            name = name or model.cfg.family
            return cls(name, model.cfg, *_identity(model), _checkpoint(model), model, device)
        release()
        loaded = HookedTabularTransformer.from_pretrained(model, task, device)
        source = str(model) if model in MODELS else str(Path(model).expanduser().resolve())
        name = name or Path(model).name
        subject = cls(name, loaded.cfg, *_identity(loaded), _checkpoint(loaded), source, device)
        _held[subject.key] = loaded
        return subject

    @property
    def key(self) -> str:
        return repr((self.record, self.modules, self.device))

    def where(self) -> torch.device:
        """The device that it runs on in this process."""
        if isinstance(self.source, HookedTabularTransformer):
            return self.source.device
        return device_for(self.device)

    def structure(self) -> HookedTabularTransformer:
        """The model's modules, without weights."""
        with torch.device("meta"):
            return HookedTabularTransformer(self.cfg)

    def portable(self) -> tuple[Subject, Weights | None]:
        """For a worker: this subject, and its weights if only the caller has them."""
        if not isinstance(self.source, HookedTabularTransformer):
            return self, None
        return replace(self, source=None), {n: x.cpu() for n, x in self.source.state_dict().items()}

    def load(self, weights: Weights | None = None, gpu: int = 0) -> HookedTabularTransformer:
        if isinstance(self.source, HookedTabularTransformer):
            return self.source
        if self.key not in _held:
            release()
            device = device_for(self.device, gpu)
            if self.source is None:
                assert weights is not None
                model = self.structure().eval()
                model.load_state_dict({n: x.to(device) for n, x in weights.items()}, assign=True)
            else:
                model = HookedTabularTransformer.from_pretrained(self.source, self.cfg.task, device)
            if _identity(model) != (self.record, self.modules):
                raise CheckpointError(
                    f"{self.source} is not the model that the study began with."
                    if self.source
                    else "A worker cannot rebuild a model whose modules were changed after loading."
                )
            _held[self.key] = model
        return _held[self.key]


def release() -> None:
    _held.clear()


def device_for(name: str | None, gpu: int = 0) -> torch.device:
    """`gpu` chooses among several, if no device was named."""
    count = torch.cuda.device_count()
    return choose_device(name or (f"cuda:{gpu % count}" if count else None))


def _identity(model: HookedTabularTransformer) -> tuple[dict[str, Any], str]:
    record = {
        "family": model.cfg.family,
        "config": asdict(model.cfg),
        "dtype": str(model.dtype),
        "weights_sha256": model.weights_hash(),
    }
    return record, provenance.modules(model)


def _checkpoint(model: HookedTabularTransformer) -> dict[str, str] | None:
    if model.checkpoint is None or not model.checkpoint.exists():
        return None
    with model.checkpoint.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    return {"file": model.checkpoint.name, "sha256": digest}
