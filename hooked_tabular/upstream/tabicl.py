"""TabICL in the `tabicl` package."""

from pathlib import Path
from typing import Any

import torch
from torch import nn

from hooked_tabular.components.unembed import Output
from hooked_tabular.core.layout import Resid
from hooked_tabular.data.inputs import Inputs
from hooked_tabular.upstream.reference import Reference

# The oldest files predate these switches, and the package's defaults are those of v2.
V1_SWITCHES = {
    "col_affine": True,
    "col_feature_group": False,
    "col_target_aware": False,
    "col_ssmax": False,
    "icl_ssmax": False,
}


class TabICLReference(Reference):
    package = "tabicl"
    install = "pip install tabicl==2.2.0"
    stages = {
        "column_blocks": "col_embedder.tf_col.blocks",
        "row_blocks": "row_interactor.tf_row.blocks",
        "blocks": "icl_predictor.tf_icl.blocks",
    }

    def load(self, path: Path) -> nn.Module:
        from tabicl._model.tabicl import TabICL

        content = torch.load(path, "cpu", weights_only=True)
        module = TabICL(**V1_SWITCHES | content["config"] | {"dropout": 0.0})
        module.load_state_dict(content["state_dict"])
        return module

    def forward(self, inputs: Inputs) -> Output:
        # Eval mode would autocast to bfloat16, run the blocks in chunks, and cut the logits.
        return self.module.train()(inputs.x, inputs.y_context.float())

    def as_resid(self, stage: str, output: Any, inputs: Inputs) -> Resid:
        if stage == "column_blocks":  # without the placeholders for the CLS tokens
            return output.transpose(1, 2)[:, :, -inputs.x.shape[2] :]
        return output[:, :, None] if stage == "blocks" else output
