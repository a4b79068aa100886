"""The embedding of models in which a row is one vector from the first block on."""

from abc import abstractmethod
from dataclasses import replace

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor, nn

from hooked_tabular.components.weights import random_weight
from hooked_tabular.core.hooks import RESID_AXES, HookPoint
from hooked_tabular.core.layout import Layout, Resid
from hooked_tabular.core.run import Run
from hooked_tabular.data.inputs import Inputs
from hooked_tabular.families.shared import cells
from hooked_tabular.families.shared.base import Embed, Groups

Rows = Float[Tensor, "batch row column"]


class RowEmbed(Embed):
    """One linear map of a row's cells, which are padded with zeros to `max_columns`.

    With `adds_labels`, a context row also gets a linear map of its label as a number.
    """

    max_columns: int

    def __init__(
        self, d_model: int, max_columns: int, adds_labels: bool = True, n_thinking: int = 0
    ) -> None:
        super().__init__()
        self.max_columns, self.n_thinking = max_columns, n_thinking
        self.features = nn.Linear(max_columns, d_model)
        self.label = nn.Linear(1, d_model) if adds_labels else None
        if n_thinking:
            self.thinking = random_weight(n_thinking, d_model)
        self.hook_features = HookPoint(RESID_AXES, d_model=d_model)
        if adds_labels:
            self.hook_label = HookPoint("batch context_row d_model", d_model=d_model)

    @abstractmethod
    def embed_rows(self, x: Rows, n_context: int) -> Float[Tensor, "batch row d_model"]:
        """From cells that are padded, and may be missing."""

    def label_values(self, layout: Layout) -> Float[Tensor, "batch context_row"]:
        return layout.context_labels

    def group(self, inputs: Inputs) -> Groups:
        return (inputs.columns,)

    def layout(self, stage: str, cells: Layout) -> Layout:
        return replace(cells, stage=stage, token_columns=(), n_thinking=self.n_thinking)

    def forward(self, inputs: Inputs, run: Run) -> Resid:
        cells.refuse(inputs.x.isinf(), "infinite cells")
        padded = F.pad(inputs.x, (0, self.max_columns - inputs.x.shape[-1]))
        x = self.embed_rows(cells.precise(padded, self.features.weight), inputs.n_context)
        if self.n_thinking:
            x = torch.cat([self.thinking.expand(len(x), -1, -1), x], dim=1)
        x = self.hook_features(x[:, :, None], run)
        if self.label is None:
            return x
        values = self.label_values(run.layout)[..., None].to(x)
        labels = self.hook_label(self.label(values), run)
        return x + F.pad(labels, (0, 0, self.n_thinking, inputs.n_test))[:, :, None]
