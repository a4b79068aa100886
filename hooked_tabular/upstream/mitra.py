"""Mitra in AutoGluon."""

from pathlib import Path
from typing import Any

import torch
from torch import nn

from hooked_tabular.components.unembed import Output
from hooked_tabular.core.layout import Resid
from hooked_tabular.data.inputs import Inputs
from hooked_tabular.upstream.reference import Reference, import_alone


class MitraReference(Reference):
    package = "autogluon.tabular"
    install = "pip install --no-deps autogluon.tabular==1.6.3 einx frozendict"
    stages = {"blocks": "layers"}

    def load(self, path: Path) -> nn.Module:
        network = import_alone("autogluon.tabular.models.mitra._internal.models.tab2d")
        return network.Tab2D.from_pretrained(str(path.parent), device="cpu")

    def forward(self, inputs: Inputs) -> Output:
        context, test = inputs.x.split([inputs.n_context, inputs.n_test], dim=1)
        sizes = (inputs.x.shape[2], inputs.n_context, inputs.n_test)
        no_padding = (torch.zeros(len(inputs.x), size, dtype=torch.bool) for size in sizes)
        y, n_bins = inputs.y_context, self.cfg.d_out
        if self.cfg.task == "regression" and n_bins > 1:  # its trainer does this, not its module
            borders = torch.linspace(-0.5, 1.5, n_bins + 1)
            y = (torch.bucketize(y.float(), borders) - 1).clamp(0, n_bins - 1)
        output = self.module(context, y, test, *no_padding)
        return output.reshape(len(inputs.x), inputs.n_test, -1)

    def as_resid(self, stage: str, output: Any, inputs: Inputs) -> Resid:
        return torch.cat(output, dim=1).roll(-1, dims=2)  # the label token, from first to last
