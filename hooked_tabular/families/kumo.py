"""Kumo Tabular: column and row blocks take turns, and each block is a stage of its own.

Upstream's attentions have one norm for their queries and another for their keys and values. The two
differ only in their weights, which are folded into W_Q, W_K and W_V as the file is read.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import nn

from hooked_tabular.components.attention import TestReads
from hooked_tabular.components.block import Block
from hooked_tabular.components.head_maps import HeadMap, HeadNorm, LogScale, Rotary
from hooked_tabular.components.kernels import ROW_AXIS, TOKEN_AXIS
from hooked_tabular.components.mlp import MLP, two_layers
from hooked_tabular.components.norm import NormStyle
from hooked_tabular.components.readouts import MeanOutput
from hooked_tabular.components.sublayer import Style
from hooked_tabular.components.unembed import Unembed
from hooked_tabular.core.config import Task
from hooked_tabular.core.layout import Layout, Resid
from hooked_tabular.data import scaling
from hooked_tabular.data.inputs import Inputs
from hooked_tabular.errors import CheckpointError
from hooked_tabular.families.shared import cells, staged
from hooked_tabular.families.shared.base import Checkpoint, Embed
from hooked_tabular.families.shared.fields import Fields
from hooked_tabular.families.shared.fourier import Fourier, embed_slots
from hooked_tabular.families.shared.keymap import (
    INTO_HEADS,
    TRANSPOSE,
    Key,
    as_stored,
    dense,
    out_of_heads,
    same_modules,
    under,
)

NORM = NormStyle("rms", eps=torch.finfo(torch.float32).eps, weight=True)
HEAD_NORM_EPS = 1e-6
MARK = "row_embedding.cell_embedding.nan_lin.weight"
"""A tensor that only this family's files have."""

_SMALL = {
    "cell_channels": 128,
    "num_embedding_layers": 4,
    "num_embedding_heads": 4,
    "num_inducing_points": 128,
    "group_size": 3,
    "num_frequencies": 32,
    "num_readout_tokens": 4,
    "icl_channels": 512,
    "num_icl_layers": 12,
    "num_icl_heads": 8,
    "num_icl_key_value_heads_for_query": None,
}
_MEDIUM = _SMALL | {
    "cell_channels": 256,
    "num_embedding_layers": 6,
    "num_inducing_points": 256,
    "num_icl_layers": 24,
    "num_icl_key_value_heads_for_query": 2,
}
SIZES: dict[str, Mapping[str, Any]] = {
    "small": _SMALL,
    "medium": _MEDIUM,
    "large": _MEDIUM | {"icl_channels": 1024, "num_icl_heads": 16},
}
"""The published files have no config. These are the arguments of the publisher's module."""
TEST_READS: dict[int | None, TestReads] = {None: "same", 1: "first head", 2: "first two heads"}


@dataclass(kw_only=True)
class KumoConfig(staged.StagedConfig):
    """`n_column_layers` and `n_row_layers` are the blocks in one stage."""

    family = "kumo"

    n_rounds: int
    """Of a column stage and then a row stage."""
    columns_per_token: int
    """Token j is the columns j, j+1, j+3, j+7 and so on."""
    n_frequencies: int
    test_reads: TestReads = "same"


def stage_names(n_rounds: int) -> list[tuple[str, str]]:
    endings = ["", *map(str, range(2, n_rounds + 1))]
    return [(f"column_blocks{ending}", f"row_blocks{ending}") for ending in endings]


def sizes_of(checkpoint: Checkpoint) -> Mapping[str, Any]:
    """The file's config, or else the published size that has its widths."""
    if checkpoint.config:
        return checkpoint.config
    widths = len(checkpoint.tensors[MARK]), len(checkpoint.tensors["icl_block.norm.weight"])
    for sizes in SIZES.values():
        if widths == (sizes["cell_channels"], sizes["icl_channels"]):
            return sizes
    raise CheckpointError(
        "it is Kumo Tabular in none of the published sizes, and its weights do not say which heads "
        'test rows read. Save it as {"config": the sizes that built it, "state_dict": its weights}'
    )


class KumoEmbed(staged.StagedEmbed):
    def __init__(self, cfg: KumoConfig) -> None:
        super().__init__(cfg, [2**i - 1 for i in range(cfg.columns_per_token)], labels_cells=True)
        d_cell, d_row = cfg.d_cell, cfg.n_cls * cfg.d_cell
        sizes = cfg.columns_per_token, cfg.n_frequencies, d_cell
        self.numbers, self.categories = Fourier(*sizes), Fourier(*sizes)
        self.gaps = nn.Linear(cfg.columns_per_token, d_cell, bias=False)
        self.label = nn.Linear(cells.label_width(cfg), d_cell, bias=False)
        self.row_label = nn.Linear(cells.label_width(cfg), cfg.d_model, bias=False)
        self.row_norm = nn.Sequential(nn.RMSNorm(d_cell, NORM.eps))
        if d_row != cfg.d_model:
            self.row_norm.extend([nn.Flatten(2), nn.Linear(d_row, cfg.d_model)])

    def embed_features(self, inputs: Inputs) -> Resid:
        cells.refuse(inputs.x.isinf(), "infinite cells")
        x = cells.precise(inputs.x, self.cls)
        filled, gaps = self.slots(cells.impute(x, inputs.n_context)), self.slots(x.isnan())
        flags = x.new_tensor([column in inputs.categorical for column in range(x.shape[-1])])
        waves = embed_slots(filled, self.slots(flags), self.numbers, self.categories)
        return waves + self.gaps(gaps.to(waves))

    def between(self, x: Resid, inputs: Inputs, stage: str) -> Resid:
        return x

    def layout(self, stage: str, cells: Layout) -> Layout:
        layout = super().layout(stage, cells)
        return replace(layout, n_cls=0) if stage.startswith("column") else layout

    def n_passing(self, stage: str) -> int:
        return self.cfg.n_cls if stage.startswith("column") and stage != "column_blocks" else 0


class Kumo(staged.StagedFamily[KumoConfig]):
    config_class = KumoConfig

    def embed(self, cfg: KumoConfig) -> Embed:
        return KumoEmbed(cfg)

    def front_stages(self, cfg: KumoConfig) -> dict[str, list[Block]]:
        stages: dict[str, list[Block]] = {}
        for names in stage_names(cfg.n_rounds):
            stages.update(zip(names, super().front_stages(cfg).values(), strict=True))
        return stages

    def style(self, cfg: KumoConfig, d_model: int) -> Style:
        return Style(d_model, bias=True, pre_norm=replace(NORM, weight=False))

    def _mlp(self, cfg: KumoConfig, style: Style) -> MLP:
        return super()._mlp(cfg, replace(style, pre_norm=NORM))

    def head_maps(
        self, cfg: KumoConfig, role: staged.Role, n_heads: int, d_head: int
    ) -> dict[str, HeadMap]:
        norm = HeadNorm(d_head, HEAD_NORM_EPS, weight=False)
        if role == "column":
            return {"norm": norm}
        if role != "row":
            return {"norm": norm, "scale": LogScale(n_heads, ROW_AXIS)}
        scale = LogScale(n_heads, TOKEN_AXIS, gate_width=d_head)
        return {"rope": Rotary(d_head, interleaved=False), "norm": norm, "scale": scale}

    def test_reads(self, cfg: KumoConfig) -> TestReads:
        return cfg.test_reads

    def unembed(self, cfg: KumoConfig) -> Unembed:
        return Unembed(cfg, two_layers(cfg.d_model, cfg.d_mlp, cfg.d_out), MeanOutput(), NORM)

    def recipe(self, cfg: KumoConfig) -> scaling.Recipe:
        steps = (
            scaling.infinite_as_missing,
            partial(scaling.rescale_extremes, least=5e-5),  # below that, eps would swamp it
            partial(scaling.standardise, eps=1e-6, if_constant=1e-6),
            partial(scaling.clip, limit=cells.CELL_LIMIT),
            partial(scaling.soft_clip, sigmas=4.0, least_std=1e-6),
        )
        return scaling.Recipe(steps, scaling.standardise, reads_gaps=True, unknown_category=-1)

    def recognises(self, checkpoint: Checkpoint) -> bool:
        return MARK in checkpoint.tensors

    def read_config(self, checkpoint: Checkpoint, task: Task | None) -> KumoConfig:
        fields, tensors = Fields(sizes_of(checkpoint)), checkpoint.tensors
        d_model, n_heads = fields.take("icl_channels"), fields.take("num_icl_heads")
        n_cell_heads = fields.take("num_embedding_heads")
        cfg = KumoConfig(
            task="classification" if "icl_block.y_emb.weight" in tensors else "regression",
            n_layers=fields.take("num_icl_layers"),
            d_model=d_model,
            n_heads=n_heads,
            d_head=d_model // n_heads,
            d_mlp=2 * d_model,
            d_out=len(tensors["icl_block.head.2.bias"]),
            d_cell=fields.take("cell_channels"),
            n_cls=fields.take("num_readout_tokens"),
            n_inducing=fields.take("num_inducing_points"),
            n_rounds=fields.take("num_embedding_layers"),
            n_column_layers=1,
            n_column_heads=n_cell_heads,
            n_row_layers=1,
            n_row_heads=n_cell_heads,
            columns_per_token=fields.take("group_size"),
            n_frequencies=fields.take("num_frequencies"),
            test_reads=TEST_READS[fields.choose("num_icl_key_value_heads_for_query", *TEST_READS)],
        )
        fields.finish()
        return cfg

    def keys(self, cfg: KumoConfig, stored: Sequence[str], ours: Sequence[str]) -> list[Key]:
        cell = "row_embedding.cell_embedding"
        keys = [
            Key("row_embedding.readout_token", ["embed.cls"]),
            Key(f"{cell}.num_freq", ["embed.numbers.frequencies"]),
            Key(f"{cell}.cat_freq", ["embed.categories.frequencies"]),
        ]
        modules = {
            f"{cell}.num_lin": "embed.numbers.linear",
            f"{cell}.cat_lin": "embed.categories.linear",
            f"{cell}.nan_lin": "embed.gaps",
            "row_embedding.norm": "embed.row_norm.0",
            "row_project": "embed.row_norm.2",
            "icl_block.norm": "unembed.norm",
            "icl_block.head": "unembed.decoder",
        }
        for source, target in (("row_embedding", "embed.label"), ("icl_block", "embed.row_label")):
            if cfg.task == "classification":
                keys.append(Key(f"{source}.y_emb.weight", [f"{target}.weight"], TRANSPOSE))
            else:
                modules[f"{source}.y_lin"] = target
        layer = partial(_layer_keys, ours)
        for i, (column, row) in enumerate(stage_names(cfg.n_rounds)):
            source, block = f"row_embedding.col_blocks.{i}", f"{column}.0"
            keys.append(Key(f"{source}.inducing_points", [f"{block}.inducing"]))
            inducing = f"{block}.inducing_attn", f"{block}.inducing_mlp"
            keys += layer(f"{source}.inducing_block", *inducing, cfg.d_cell)
            keys += layer(
                f"{source}.output_block", f"{block}.sample_attn", f"{block}.mlp", cfg.d_cell
            )
            source, attention = f"row_embedding.row_blocks.{i}", f"{row}.0.feature_attn"
            keys += layer(source, attention, f"{row}.0.mlp", cfg.d_cell)
            rope = f"{attention}.head_maps.rope.frequencies"
            keys.append(Key(f"{source}.attn.query_transform.0.inv_freq", []))  # the same tensor
            keys.append(Key(f"{source}.attn.key_transform.0.inv_freq", [rope]))
        for i in range(cfg.n_layers):
            block = f"blocks.{i}"
            keys += layer(
                f"icl_block.layers.{i}", f"{block}.sample_attn", f"{block}.mlp", cfg.d_model
            )
        return as_stored(keys + same_modules(modules, ours), stored, plain_name)


def _layer_keys(
    ours: Sequence[str], source: str, attention: str, mlp: str, d_model: int
) -> list[Key]:
    in_attention = [
        Key("attn.qkv_lin.bias", ("b_Q", "b_K", "b_V"), "(qkv head d_head) -> qkv head d_head"),
        *out_of_heads("attn.out_lin"),
    ]
    for i, name in enumerate(("W_Q", "W_K", "W_V")):
        third = (slice(i * d_model, (i + 1) * d_model),)
        norm = "query_norm.weight" if name == "W_Q" else "key_value_norm.weight"
        in_attention.append(Key("attn.qkv_lin.weight", [name], INTO_HEADS, third, norm))
    in_mlp = [
        Key("0.weight", ["pre_norm.weight"]),
        *dense("1", "W_in", "b_in"),
        *dense("3", "W_out", "b_out"),
    ]
    return [
        *under(f"{source}.", f"{attention}.", in_attention),
        *under(f"{source}.mlp.", f"{mlp}.", in_mlp),
        *same_modules({f"{source}.attn.query_scaling": f"{attention}.head_maps.scale"}, ours),
    ]


def plain_name(name: str) -> str:
    """The published files have an older name for the scaling of queries."""
    return name.replace(".sdpa.query_scaling.", ".query_scaling.")
