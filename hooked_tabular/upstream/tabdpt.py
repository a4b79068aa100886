"""TabDPT in Layer 6's `tabdpt` package, of which each release builds one version."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any, cast

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from hooked_tabular.components.unembed import Output
from hooked_tabular.core.config import ModelConfig
from hooked_tabular.core.layout import Resid
from hooked_tabular.data.inputs import Inputs
from hooked_tabular.families.tabdpt import TabDPTConfig
from hooked_tabular.model.loading import read
from hooked_tabular.upstream.reference import Reference
from hooked_tabular.upstream.releases import import_release, install_command

RELEASES = {"1.1": "1.1.14", "1.2": "1.2.0", "1.3": "1.3.1"}


def import_tabdpt(version: str, name: str = "tabdpt.model") -> ModuleType:
    with _without_faiss():
        return import_release(f"tabdpt=={RELEASES[version]}", name)


@contextmanager
def _without_faiss() -> Iterator[None]:
    """The package imports it, but needs it only to retrieve a context."""
    empty = ModuleType("faiss")
    in_use = sys.modules.setdefault("faiss", empty)
    try:
        yield
    finally:
        if in_use is empty:
            del sys.modules["faiss"]


class TabDPTReference(Reference):
    package = "tabdpt"
    stages = {"blocks": "transformer_encoder"}

    @classmethod
    def release_for(cls, cfg: ModelConfig) -> str:
        return RELEASES[cast(TabDPTConfig, cfg).version]

    @classmethod
    def install_for(cls, cfg: ModelConfig) -> str:
        return install_command(f"tabdpt=={cls.release_for(cfg)}")

    def load(self, path: Path) -> nn.Module:
        self.version, checkpoint = cast(TabDPTConfig, self.cfg).version, read.read(path)
        config = SimpleNamespace(
            model=SimpleNamespace(**checkpoint.config["model"]),
            training=SimpleNamespace(dropout=0.0),
            env=SimpleNamespace(device="cpu"),
        )
        network = import_tabdpt(self.version)
        return network.TabDPTModel.load(dict(checkpoint.tensors), config, use_flash=False)

    def forward(self, inputs: Inputs) -> Output:
        module: Any = self.module
        classify, n_columns = self.cfg.task == "classification", inputs.x.shape[2]
        x = nn.functional.pad(inputs.x, (0, module.num_features - n_columns))
        y = inputs.y_context.float()
        if self.version == "1.1":
            output = module(x, y[..., None], "cls" if classify else "reg").transpose(0, 1)
            return output if classify else output[..., None]
        last = classify if self.version == "1.3" else torch.tensor([n_columns])
        output = module(x, y, last).transpose(0, 1)
        return output[..., : module.n_out] if classify else output[..., module.n_out :]

    def watch(self, block: nn.Module, keep: Callable[[Any], None]) -> RemovableHandle:
        if self.version == "1.1":
            return super().watch(block, keep)
        return block.register_forward_hook(lambda module, args, write: keep(args[0] + write))

    def as_resid(self, stage: str, output: Any, inputs: Inputs) -> Resid:
        return output.transpose(0, 1)[:, :, None]
