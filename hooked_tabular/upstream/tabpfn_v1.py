"""TabPFN v1 in the last release of `tabpfn` that has it."""

import typing
from pathlib import Path
from types import ModuleType
from typing import Any, cast
from unittest.mock import patch

import torch
from torch import nn

from hooked_tabular.components.unembed import Output
from hooked_tabular.core.config import ModelConfig
from hooked_tabular.core.layout import Resid
from hooked_tabular.data.inputs import Inputs
from hooked_tabular.families.tabpfn_v1 import TabPFNv1Config
from hooked_tabular.model.loading import read
from hooked_tabular.upstream.reference import Reference
from hooked_tabular.upstream.releases import import_release, install_command

PIN = "tabpfn==0.1.11"


def import_v1(name: str) -> ModuleType:
    """It takes `Optional` from a module of torch that no longer has it."""
    with patch.object(nn.modules.transformer, "Optional", typing.Optional, create=True):
        return import_release(PIN, name)


class TabPFNv1Reference(Reference):
    package = "tabpfn"
    install = install_command(PIN)
    stages = {"blocks": "transformer_encoder.layers"}

    @classmethod
    def release_for(cls, cfg: ModelConfig) -> str:
        return PIN.partition("==")[2]

    def load(self, path: Path) -> nn.Module:
        builder = import_v1("tabpfn.scripts.model_builder")
        content = read.torch_content(path)  # under an older torch, its loader would run any pickle
        with patch.object(builder, "torch", wraps=torch) as its_torch:
            its_torch.load.return_value = content
            (*_, module), _ = builder.load_model_only_inference(path.parent, path.name, "cpu")
        return module

    def forward(self, inputs: Inputs) -> Output:
        n_empty = cast(TabPFNv1Config, self.cfg).max_columns - inputs.x.shape[2]
        rows = nn.functional.pad(inputs.x, (0, n_empty))
        table = rows.transpose(0, 1), inputs.y_context.float().T
        return self.module(table, single_eval_pos=inputs.n_context).transpose(0, 1)

    def as_resid(self, stage: str, output: Any, inputs: Inputs) -> Resid:
        return output.transpose(0, 1)[:, :, None]
