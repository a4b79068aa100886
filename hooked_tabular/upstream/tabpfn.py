"""TabPFN in Prior Labs' `tabpfn` package."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import nn
from torch.utils.hooks import RemovableHandle

from hooked_tabular.components.unembed import Output
from hooked_tabular.core.layout import Resid
from hooked_tabular.data.inputs import Inputs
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
        task = "multiclass" if self.cfg.task == "classification" else "regression"
        return self.module(inputs.x.transpose(0, 1), y, task_type=task).transpose(0, 1)

    def as_resid(self, stage: str, output: Any, inputs: Inputs) -> Resid:
        return output[0]


class TabPFNv3Reference(TabPFNReference):
    stages = {
        "column_blocks": "feature_distribution_embedder.layers",
        "row_blocks": "column_aggregator.blocks",
        "blocks": "icl_blocks",
    }

    def watch(self, block: nn.Module, keep: Callable[[Any], None]) -> RemovableHandle:
        aggregator = self.module.get_submodule("column_aggregator")
        if block is [*aggregator.get_submodule("blocks").children()][-1]:
            # It is not called as a module, and only the norm that follows sees its output.
            norm = aggregator.get_submodule("out_ln")
            return norm.register_forward_pre_hook(lambda module, args: keep(args[0]))
        return super().watch(block, keep)

    def as_resid(self, stage: str, output: Any, inputs: Inputs) -> Resid:
        if stage == "row_blocks":
            return output
        return output[0][:, :, None] if stage == "blocks" else output[0]
