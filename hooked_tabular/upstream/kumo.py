"""Kumo Tabular in NVIDIA's `structured-data-models` package."""

from collections.abc import Callable, Iterator
from importlib import import_module
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from hooked_tabular.components.unembed import Output
from hooked_tabular.core.layout import Resid
from hooked_tabular.data.inputs import Inputs
from hooked_tabular.families.kumo import KumoConfig, plain_name, sizes_of, stage_names
from hooked_tabular.model.loading import read
from hooked_tabular.upstream.reference import Reference


class KumoReference(Reference):
    package = "structured-data-models"
    install = "pip install --no-deps structured-data-models==0.4.0"

    def load(self, path: Path) -> nn.Module:
        network, checkpoint = import_module("sdm.models.kumo.tabular.model"), read.read(path)
        outputs = (self.cfg.d_out, 0) if self.cfg.task == "classification" else (0, self.cfg.d_out)
        module = network._KumoTabular(*outputs, **sizes_of(checkpoint))
        module.load_state_dict({plain_name(name): x for name, x in checkpoint.tensors.items()})
        return module.requires_grad_(False)

    def forward(self, inputs: Inputs) -> Output:
        n_batch, _, n_columns = inputs.x.shape
        categorical = torch.tensor([[i in inputs.categorical for i in range(n_columns)]] * n_batch)
        y = (
            inputs.y_context.long()
            if self.cfg.task == "classification"
            else inputs.y_context.float()
        )
        with torch.enable_grad():  # without it, each block writes over its input
            return self.module(inputs.x, y, categorical)

    def blocks(self) -> Iterator[tuple[str, nn.Module]]:
        module: Any = self.module
        for i, (column, row) in enumerate(stage_names(cast(KumoConfig, self.cfg).n_rounds)):
            yield f"{column}.0", module.row_embedding.col_blocks[i]
            yield f"{row}.0", module.row_embedding.row_blocks[i]
        yield from ((f"blocks.{i}", layer) for i, layer in enumerate(module.icl_block.layers))

    def watch(self, block: nn.Module, keep: Callable[[Any], None]) -> RemovableHandle:
        """A layer of `blocks` may take its test rows in a second call. The last one leaves out the
        context rows, so it is run on those here."""
        layers = list(self.module.get_submodule("icl_block.layers").children())
        if block not in layers:
            return super().watch(block, keep)
        parts: list[Tensor] = []

        def collect(module: nn.Module, args: Any, options: dict[str, Any], output: Any) -> None:
            if isinstance(context := options["key_value"], Tensor):  # the first call
                is_last = block is layers[-1]
                parts[:] = [block.forward(query=context, key_value=context)] if is_last else []
            parts.append(output[0] if isinstance(output, tuple) else output)
            keep(torch.cat(parts, dim=1))

        return block.register_forward_hook(collect, with_kwargs=True)

    def as_resid(self, stage: str, output: Any, inputs: Inputs) -> Resid:
        if stage == "blocks":
            return output[:, :, None]
        return output.transpose(1, 2) if stage.startswith("column") else output
