"""The embedding of models that keep a grid of cells from the first block to the last."""

from abc import abstractmethod
from dataclasses import replace

import torch
from jaxtyping import Float
from torch import Tensor, nn

from hooked_tabular.components.weights import random_weight
from hooked_tabular.core.config import ModelConfig
from hooked_tabular.core.hooks import HookPoint
from hooked_tabular.core.layout import Layout, Resid
from hooked_tabular.core.run import Run
from hooked_tabular.data.inputs import Inputs
from hooked_tabular.families.shared.base import Embed


class GridEmbed(Embed):
    """Feature tokens, each with a random column code if the model has them, then a label token.

    A thinking row is one learned vector in every token, without a column code.
    """

    position: nn.Linear
    """With column codes, the map from a code to the stream, which the subclass makes."""
    code_device: torch.device | str = "cpu"
    """Where codes are drawn. Each kind of device has a generator of its own."""

    def __init__(self, cfg: ModelConfig, column_codes: bool, n_thinking: int = 0) -> None:
        super().__init__()
        self.cfg, self.column_codes, self.n_thinking = cfg, column_codes, n_thinking
        if n_thinking:
            self.thinking = random_weight(n_thinking, cfg.d_model)
        self.hook_features = HookPoint("batch row feature_token d_model", d_model=cfg.d_model)
        if column_codes:
            self.hook_position = HookPoint("feature_token d_model", d_model=cfg.d_model)
        self.hook_label = HookPoint("batch row d_model", d_model=cfg.d_model)

    @abstractmethod
    def embed_features(self, inputs: Inputs) -> Float[Tensor, "batch row feature_token d_model"]:
        """A vector for each group of columns, in the context rows and the test rows."""

    @abstractmethod
    def embed_labels(self, inputs: Inputs) -> Float[Tensor, "batch row d_model"]:
        """A vector for each context row's label, and for each test row's unknown one."""

    def draw_codes(
        self, n_tokens: int, generator: torch.Generator
    ) -> Float[Tensor, "token d_code"]:
        """The column codes. They are drawn in float32: another dtype would give other numbers."""
        shape = (n_tokens, self.position.in_features)
        return torch.randn(shape, generator=generator, dtype=torch.float32, device=generator.device)

    def layout(self, stage: str, cells: Layout) -> Layout:
        return replace(cells, stage=stage, n_thinking=self.n_thinking)

    def forward(self, inputs: Inputs, run: Run) -> Resid:
        features = self.hook_features(self._thinking_first(self.embed_features(inputs)), run)
        if self.column_codes:
            generator = torch.Generator(self.code_device).manual_seed(self.cfg.seed)
            codes = self.position(self.draw_codes(features.shape[2], generator).to(features))
            in_table = torch.arange(run.layout.n_rows, device=codes.device) >= self.n_thinking
            features = features.addcmul(in_table[:, None, None], self.hook_position(codes, run))
        label = self._thinking_first(self.embed_labels(inputs)[:, :, None])[:, :, 0]
        return torch.cat([features, self.hook_label(label, run)[:, :, None]], dim=2)

    def _thinking_first(self, x: Resid) -> Resid:
        if not self.n_thinking:
            return x
        return torch.cat([self.thinking[:, None].expand(len(x), -1, x.shape[2], -1), x], dim=1)
