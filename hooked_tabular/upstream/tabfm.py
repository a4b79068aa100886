"""TabFM in Google's `tabfm` package."""

from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from hooked_tabular.components.unembed import Output
from hooked_tabular.core.layout import Resid
from hooked_tabular.data.inputs import Inputs
from hooked_tabular.upstream.reference import Reference, import_alone


class TabFMReference(Reference):
    package = "tabfm"
    install = "pip install --no-deps tabfm==1.0.1 absl-py"
    stages = {
        "column_blocks": "col_embedder.tf_col.blocks",
        "row_blocks": "row_interactor.tf_row.blocks",
        "column_blocks2": "col_embedder_2.tf_col.blocks",
        "row_blocks2": "row_interactor_2.tf_row.blocks",
        "blocks": "icl_predictor.tf_icl.blocks",
    }

    def load(self, path: Path) -> nn.Module:
        loader = import_alone("tabfm.src.pytorch.tabfm_v1_0_0")
        module = loader.load(self.cfg.task, str(path.parent), dtype=torch.float32, use_cache=False)
        for part in module.modules():  # in chunks, a block's output would come in pieces
            part.row_chunk_size = part.col_chunk_size = None
        return module

    def forward(self, inputs: Inputs) -> Output:
        n_batch, _, n_columns = inputs.x.shape
        y = F.pad(inputs.y_context.float(), (0, inputs.n_test))
        categorical = torch.tensor([[i in inputs.categorical for i in range(n_columns)]] * n_batch)
        output = self.module(inputs.x, y, torch.full((n_batch,), inputs.n_context), categorical)
        return output[:, inputs.n_context :]

    def as_resid(self, stage: str, output: Any, inputs: Inputs) -> Resid:
        if stage == "blocks":
            return output[:, :, None]
        grid = output.unflatten(0, (len(inputs.x), -1))
        return grid.transpose(1, 2) if stage.startswith("column") else grid
