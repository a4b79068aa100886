"""Mitra: one token per cell, which holds the cell's rank in its column, in a pre-norm stack.

Upstream puts the label token first. No position is embedded, so it is last here like everywhere.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor, nn

from hooked_tabular.components.attention import FeatureAttention, SampleAttention
from hooked_tabular.components.block import Block
from hooked_tabular.components.mlp import MLP
from hooked_tabular.components.norm import NormStyle
from hooked_tabular.components.readouts import EqualBins, MeanOutput
from hooked_tabular.components.sublayer import Style
from hooked_tabular.components.unembed import Unembed
from hooked_tabular.components.weights import random_weight
from hooked_tabular.core.config import ModelConfig, Task
from hooked_tabular.core.layout import Resid
from hooked_tabular.data import scaling
from hooked_tabular.data.inputs import Inputs
from hooked_tabular.families.shared import cells
from hooked_tabular.families.shared.base import Checkpoint, Embed, Family, Groups, Reader
from hooked_tabular.families.shared.fields import Fields
from hooked_tabular.families.shared.grid import GridEmbed
from hooked_tabular.families.shared.keymap import (
    TRANSPOSE,
    Key,
    dense,
    into_heads,
    out_of_heads,
    same_modules,
    under,
)

NORM = NormStyle(weight=True, bias=True)
N_LEVELS = 1000
BINNED_RANGE = (-0.5, 1.5)
"""What the bins cover of a target that is scaled to [0, 1]."""


@dataclass(kw_only=True)
class MitraConfig(ModelConfig):
    family = "mitra"

    @property
    def bins_target(self) -> bool:
        """Whether this is a regressor that takes and predicts bins of the target, as v2's does."""
        return self.task == "regression" and self.d_out > 1


class MitraEmbed(GridEmbed):
    def __init__(self, cfg: MitraConfig) -> None:
        super().__init__(cfg, column_codes=False)
        self.features = nn.Linear(1, cfg.d_model)
        self.bins = EqualBins(cfg.d_out, *BINNED_RANGE) if cfg.bins_target else None
        self.label = nn.Linear(cfg.d_out, cfg.d_model, bias=_takes_quantity(cfg))
        self.unknown_label = random_weight(1, cfg.d_model)

    def group(self, inputs: Inputs) -> Groups:
        return cells.adjacent_names(inputs.columns, 1)

    def embed_features(self, inputs: Inputs) -> Resid:
        cells.refuse(~inputs.x.isfinite(), "missing or infinite cells")
        n_context, weight = inputs.n_context, self.features.weight
        # Ranks jump where a cell meets a quantile, so they are found in float32 as upstream's are.
        x = inputs.x.detach().float().mT.contiguous()
        levels = torch.arange(1, N_LEVELS, dtype=torch.float32, device=x.device) / N_LEVELS
        quantiles = torch.quantile(x[..., :n_context], levels, dim=-1).permute(1, 2, 0)
        below = torch.searchsorted(quantiles.contiguous(), x).mT[..., None]
        centred, variance = cells.centre(cells.precise(below, weight) / n_context, n_context, 0)
        return self.features((centred / cells.deviation(variance, torch.inf)).to(weight))

    def embed_labels(self, inputs: Inputs) -> Float[Tensor, "batch row d_model"]:
        if self.bins is None:
            labels = cells.context_labels(inputs, self.cfg)
        else:
            labels = F.one_hot(self.bins.bucket_of(inputs.y_context), self.cfg.d_out)
        context = self.label(labels.to(self.unknown_label))
        return cells.with_test_rows(context, self.unknown_label, inputs.n_test)


def _takes_quantity(cfg: MitraConfig) -> bool:
    return cfg.task == "regression" and not cfg.bins_target


ATTENTION_KEYS = (*(key for x in "qkv" for key in into_heads(x, x.upper())), *out_of_heads("o"))
BLOCK_KEYS = (
    *under("attention1.", "sample_attn.", ATTENTION_KEYS),
    *dense("linear1", "mlp.W_in", "mlp.b_in"),
    *dense("linear2", "mlp.W_out", "mlp.b_out"),
    *under("attention2.", "feature_attn.", ATTENTION_KEYS),
    *dense("linear3", "mlp2.W_in", "mlp2.b_in"),
    *dense("linear4", "mlp2.W_out", "mlp2.b_out"),
    *(
        Key(f"layer_norm{i}.{part}", [f"{sublayer}.pre_norm.{part}"])
        for i, sublayer in enumerate(("sample_attn", "mlp", "feature_attn", "mlp2"), start=1)
        for part in ("weight", "bias")
    ),
)


class Mitra(Family[MitraConfig], Reader[MitraConfig]):
    config_class = MitraConfig

    def embed(self, cfg: MitraConfig) -> Embed:
        return MitraEmbed(cfg)

    def block(self, cfg: MitraConfig, layer: int) -> Block:
        style = Style(cfg.d_model, bias=True, pre_norm=NORM, d_head=cfg.d_head)
        return Block(
            cfg.d_model,
            sample_attn=SampleAttention(style, cfg.n_heads),
            mlp=MLP(style, cfg.d_mlp),
            feature_attn=FeatureAttention(style, cfg.n_heads),
            mlp2=MLP(style, cfg.d_mlp),
        )

    def unembed(self, cfg: MitraConfig) -> Unembed:
        readout = EqualBins(cfg.d_out, *BINNED_RANGE) if cfg.bins_target else MeanOutput()
        return Unembed(cfg, nn.Linear(cfg.d_model, cfg.d_out), readout, NORM)

    def recipe(self, cfg: MitraConfig) -> scaling.Recipe:
        return scaling.Recipe((scaling.impute_mean, scaling.remove_large_offsets), scaling.min_max)

    def recognises(self, checkpoint: Checkpoint) -> bool:
        return "x_embedding.x_embedding.weight" in checkpoint.tensors

    def read_config(self, checkpoint: Checkpoint, task: Task | None) -> MitraConfig:
        fields = Fields(checkpoint.config)
        classify = fields.choose("task", "CLASSIFICATION", "REGRESSION") == "CLASSIFICATION"
        d_model, n_heads = fields.take("dim"), fields.take("n_heads")
        cfg = MitraConfig(
            task="classification" if classify else "regression",
            n_layers=fields.take("n_layers"),
            d_model=d_model,
            n_heads=n_heads,
            d_head=d_model // n_heads,
            d_mlp=4 * d_model,
            d_out=fields.take("dim_output"),
        )
        fields.finish()
        return cfg

    def keys(self, cfg: MitraConfig, stored: Sequence[str], ours: Sequence[str]) -> list[Key]:
        keys = [Key("y_embedding.y_mask.weight", ["embed.unknown_label"])]
        modules = {
            "x_embedding.x_embedding": "embed.features",
            "final_layer_norm": "unembed.norm",
            "final_layer": "unembed.decoder",
        }
        if _takes_quantity(cfg):
            modules["y_embedding.y_embedding"] = "embed.label"
        else:
            keys.append(Key("y_embedding.y_embedding.weight", ["embed.label.weight"], TRANSPOSE))
        for i in range(cfg.n_layers):
            keys += under(f"layers.{i}.", f"blocks.{i}.", BLOCK_KEYS)
        return keys + same_modules(modules, ours)
