"""TabPFN v1: a classifier in which each row is one vector, in a post-norm stack."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
from jaxtyping import Float
from torch import Tensor

from hooked_tabular.components.attention import SampleAttention
from hooked_tabular.components.block import Block
from hooked_tabular.components.mlp import MLP, two_layers
from hooked_tabular.components.norm import NormStyle
from hooked_tabular.components.readouts import MeanOutput
from hooked_tabular.components.sublayer import Style
from hooked_tabular.components.unembed import Unembed
from hooked_tabular.core.config import ModelConfig, Task
from hooked_tabular.data import scaling
from hooked_tabular.errors import CheckpointError
from hooked_tabular.families.shared import cells
from hooked_tabular.families.shared.base import Checkpoint, Embed, Family, Reader
from hooked_tabular.families.shared.fields import Fields
from hooked_tabular.families.shared.keymap import (
    TORCH_ATTENTION_KEYS,
    Key,
    as_stored,
    dense,
    same_modules,
    under,
)
from hooked_tabular.families.shared.rows import RowEmbed, Rows

NORM = NormStyle(weight=True, bias=True)
TEMPERATURE = 0.8
BLOCK_KEYS = (
    *under("self_attn.", "sample_attn.", TORCH_ATTENTION_KEYS),
    *dense("linear1", "mlp.W_in", "mlp.b_in"),
    *dense("linear2", "mlp.W_out", "mlp.b_out"),
)


@dataclass(kw_only=True)
class TabPFNv1Config(ModelConfig):
    family = "tabpfn-v1"

    max_columns: int


class TabPFNv1Embed(RowEmbed):
    def embed_rows(self, x: Rows, n_context: int) -> Float[Tensor, "batch row d_model"]:
        return self.features(x.nan_to_num().to(self.features.weight))


def make_up_for_padding(context: scaling.Cells, max_columns: int) -> scaling.Affine:
    """The fewer the columns, the larger their cells."""
    zeros = torch.zeros_like(context[..., :1, :])
    return scaling.Affine(zeros, zeros + context.shape[-1] / max_columns)


class TabPFNv1(Family[TabPFNv1Config], Reader[TabPFNv1Config]):
    config_class = TabPFNv1Config

    def embed(self, cfg: TabPFNv1Config) -> Embed:
        return TabPFNv1Embed(cfg.d_model, cfg.max_columns)

    def block(self, cfg: TabPFNv1Config, layer: int) -> Block:
        style = Style(cfg.d_model, bias=True, post_norm=NORM, d_head=cfg.d_head)
        attention = SampleAttention(style, cfg.n_heads)
        return Block(cfg.d_model, sample_attn=attention, mlp=MLP(style, cfg.d_mlp))

    def unembed(self, cfg: TabPFNv1Config) -> Unembed:
        return Unembed(cfg, two_layers(cfg.d_model, cfg.d_mlp, cfg.d_out), MeanOutput())

    def recipe(self, cfg: TabPFNv1Config) -> scaling.Recipe:
        steps = (
            scaling.infinite_as_missing,
            partial(scaling.rescale_extremes, least=5e-5),  # below that, eps would swamp it
            partial(scaling.standardise_sample, eps=1e-6),
            partial(scaling.clip, limit=cells.CELL_LIMIT),
            partial(scaling.soft_clip, sigmas=4.0),
            partial(make_up_for_padding, max_columns=cfg.max_columns),
        )
        # A column of one value and gaps tells it nothing, but counts in the scale of the others.
        return scaling.Recipe(steps, scaling.standardise, reads_gaps=True)

    def recognises(self, checkpoint: Checkpoint) -> bool:
        names = set(map(_plain, checkpoint.tensors))
        return {
            "transformer_encoder.layers.0.self_attn.in_proj_weight",
            "y_encoder.weight",
        } <= names

    def read_config(self, checkpoint: Checkpoint, task: Task | None) -> TabPFNv1Config:
        # The rest of the config describes the prior and the training. Its loader reads none of it.
        fields = Fields(checkpoint.config)
        if not fields.take("efficient_eval_masking"):
            raise CheckpointError(
                "its config has efficient_eval_masking=False, and test rows that attend to "
                "themselves are not implemented"
            )
        fields.fix(nan_prob_no_reason=0, nan_prob_a_reason=0, nan_prob_unknown_reason=0)
        fields.fix(canonical_y_encoder=False, normalize_to_ranking=False, normalize_with_sqrt=False)
        d_model, n_heads = fields.take("emsize"), fields.take("nhead")
        return TabPFNv1Config(
            task="classification",
            n_layers=fields.take("nlayers"),
            d_model=d_model,
            n_heads=n_heads,
            d_head=d_model // n_heads,
            d_mlp=d_model * fields.take("nhid_factor"),
            d_out=fields.take("max_num_classes"),
            max_columns=fields.take("num_features"),
            temperature=TEMPERATURE,
        )

    def keys(self, cfg: TabPFNv1Config, stored: Sequence[str], ours: Sequence[str]) -> list[Key]:
        keys = [Key("criterion.weight", [])]
        modules = {
            "encoder": "embed.features",
            "y_encoder": "embed.label",
            "decoder": "unembed.decoder",
        }
        for i in range(cfg.n_layers):
            layer = f"transformer_encoder.layers.{i}"
            keys += under(f"{layer}.", f"blocks.{i}.", BLOCK_KEYS)
            modules[f"{layer}.norm1"] = f"blocks.{i}.sample_attn.post_norm"
            modules[f"{layer}.norm2"] = f"blocks.{i}.mlp.post_norm"
        return as_stored(keys + same_modules(modules, ours), stored, _plain)


def _plain(name: str) -> str:
    return name.removeprefix("module.")
