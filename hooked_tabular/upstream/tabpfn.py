"""TabPFN in Prior Labs' `tabpfn` package."""

from pathlib import Path
from typing import Any

from torch import nn

from hooked_tabular.components.unembed import Output
from hooked_tabular.data.inputs import Inputs
from hooked_tabular.layout import Resid
from hooked_tabular.upstream.reference import Reference


class TabPFNReference(Reference):
    package = "tabpfn"
    install = "pip install tabpfn==10.5.0"
    stages = {"blocks": "blocks"}

    def load(self, path: Path) -> nn.Module:
        from tabpfn.model_loading import load_model

        classify = self.cfg.task == "classification"
        module, self.criterion, *_ = load_model(
            path=path, estimator_type="classifier" if classify else "regressor"
        )
        return module

    def forward(self, inputs: Inputs) -> Output:
        y = inputs.y_context.T.float().contiguous()
        return self.module(inputs.x.transpose(0, 1), y).transpose(0, 1)

    def as_resid(self, stage: str, output: Any, inputs: Inputs) -> Resid:
        return output[0]
