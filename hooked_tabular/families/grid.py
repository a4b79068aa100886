"""The embedding of models that keep a grid of cells from the first block to the last."""

from abc import abstractmethod

import torch
from jaxtyping import Float
from torch import Tensor, nn

from hooked_tabular.config import ModelConfig
from hooked_tabular.data.inputs import Inputs
from hooked_tabular.families.base import Embed
from hooked_tabular.hooks import HookPoint
from hooked_tabular.layout import Layout, Resid


class GridEmbed(Embed):
    """Feature tokens, each with a random column code if the model has them, then a label token."""

    position: nn.Linear

    def __init__(self, cfg: ModelConfig, column_codes: bool) -> None:
        super().__init__()
        self.cfg, self.column_codes = cfg, column_codes
        self.hook_features = HookPoint("batch row feature_token d_model", d_model=cfg.d_model)
        if column_codes:
            self.hook_position = HookPoint("feature_token d_model", d_model=cfg.d_model)
        self.hook_label = HookPoint("batch row d_model", d_model=cfg.d_model)

    @abstractmethod
    def embed_features(
        self, inputs: Inputs
    ) -> Float[Tensor, "batch row feature_token d_model"]: ...

    @abstractmethod
    def embed_labels(self, inputs: Inputs) -> Float[Tensor, "batch row d_model"]: ...

    def draw_codes(
        self, n_tokens: int, generator: torch.Generator
    ) -> Float[Tensor, "token d_code"]:
        """Drawn on the CPU in float32: another device or dtype would give other numbers."""
        shape = (n_tokens, self.position.in_features)
        return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")

    def forward(self, inputs: Inputs, layout: Layout) -> Resid:
        features = self.hook_features(self.embed_features(inputs), layout)
        if self.column_codes:
            generator = torch.Generator().manual_seed(self.cfg.seed)
            codes = self.draw_codes(features.shape[2], generator).to(features)
            features = features + self.hook_position(self.position(codes), layout)
        label = self.hook_label(self.embed_labels(inputs), layout)
        return torch.cat([features, label[:, :, None]], dim=2)
