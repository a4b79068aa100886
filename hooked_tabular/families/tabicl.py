"""TabICL v1, v1.1 and v2: a column stage, a row stage, and in-context learning on row vectors."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import nn

from hooked_tabular.components.head_maps import HeadMap, LengthScale, Rotary
from hooked_tabular.components.mlp import two_layers
from hooked_tabular.components.norm import NormStyle
from hooked_tabular.components.readouts import MeanOutput
from hooked_tabular.components.sublayer import Style
from hooked_tabular.components.unembed import Unembed
from hooked_tabular.core.config import Task
from hooked_tabular.core.layout import Resid
from hooked_tabular.data.inputs import Inputs
from hooked_tabular.errors import CheckpointError
from hooked_tabular.families.shared import cells, staged
from hooked_tabular.families.shared.base import Checkpoint, Embed
from hooked_tabular.families.shared.fields import Fields
from hooked_tabular.families.shared.keymap import (
    TORCH_ATTENTION_KEYS,
    Key,
    dense,
    same_modules,
    under,
)

PLACEHOLDER = -100.0
"""Upstream's mark for a cell that it does not embed."""
LENGTH_SCALING = ("qassmax-mlp-elementwise", True)


@dataclass(kw_only=True)
class TabICLConfig(staged.StagedConfig):
    family = "tabicl"

    columns_per_token: int | None
    """None: token j is column j alone. Otherwise it is the columns j+1, j+2, j+4 and so on."""
    labels_cells: bool
    affine_columns: bool
    """Whether the column stage yields a scale and a shift for the raw cell, as in v1."""
    scales_column_queries: bool
    scales_block_queries: bool
    interleaved_rope: bool
    norm_bias: bool


class TabICLEmbed(staged.StagedEmbed):
    def __init__(self, cfg: TabICLConfig) -> None:
        offsets = [2**i for i in range(cfg.columns_per_token)] if cfg.columns_per_token else [0]
        super().__init__(cfg, offsets, cfg.labels_cells)
        d_cell, self.affine = cfg.d_cell, cfg.affine_columns
        self.features = nn.Linear(len(offsets), d_cell)
        if cfg.labels_cells:
            self.label = nn.Linear(cells.label_width(cfg), d_cell)
        if cfg.affine_columns:
            self.cell_scale, self.cell_shift = (
                nn.Sequential(nn.Linear(d_cell, d_cell), nn.LayerNorm(d_cell, bias=cfg.norm_bias))
                for _ in range(2)
            )
        self.row_norm = nn.LayerNorm(d_cell, bias=cfg.norm_bias)
        self.row_label = nn.Linear(cells.label_width(cfg), cfg.d_model)

    def embed_features(self, inputs: Inputs) -> Resid:
        cells.refuse(~inputs.x.isfinite(), "missing or infinite cells")
        slots = self.slots(inputs.x).to(self.cls)
        skipped = (slots == PLACEHOLDER).all(dim=-1, keepdim=True)
        cells.refuse(skipped.all(dim=1), f"a column that is {PLACEHOLDER} in every row")
        return self.features(slots).masked_fill(skipped, PLACEHOLDER)

    def between(self, x: Resid, inputs: Inputs, stage: str) -> Resid:
        if not self.affine:
            return x
        return self.slots(inputs.x).to(x) * self.cell_scale(x) + self.cell_shift(x)


class TabICL(staged.StagedFamily[TabICLConfig]):
    config_class = TabICLConfig

    def embed(self, cfg: TabICLConfig) -> Embed:
        return TabICLEmbed(cfg)

    def style(self, cfg: TabICLConfig, d_model: int) -> Style:
        return Style(d_model, bias=True, pre_norm=NormStyle(weight=True, bias=cfg.norm_bias))

    def head_maps(
        self, cfg: TabICLConfig, role: staged.Role, n_heads: int, d_head: int
    ) -> dict[str, HeadMap]:
        if role == "row":
            return {"rope": Rotary(d_head, cfg.interleaved_rope)}
        scaled = {"inducing": cfg.scales_column_queries, "blocks": cfg.scales_block_queries}
        return {"length": LengthScale(n_heads, d_head)} if scaled.get(role) else {}

    def unembed(self, cfg: TabICLConfig) -> Unembed:
        decoder = two_layers(cfg.d_model, 2 * cfg.d_model, cfg.d_out)
        return Unembed(cfg, decoder, MeanOutput(), self.style(cfg, cfg.d_model).pre_norm)

    def recognises(self, checkpoint: Checkpoint) -> bool:
        return "row_interactor.cls_tokens" in checkpoint.tensors

    def read_config(self, checkpoint: Checkpoint, task: Task | None) -> TabICLConfig:
        """A switch that is absent has its v1 value: the oldest files predate the switches."""
        fields = Fields(checkpoint.config)
        n_classes, n_quantiles = fields.take("max_classes"), fields.take("num_quantiles", 999)
        grouped = fields.choose("col_feature_group", False, "same", True)
        group_size = fields.take("col_feature_group_size", 3)
        affine = fields.take("col_affine", True)
        if grouped and affine:
            raise CheckpointError("col_affine together with col_feature_group is not implemented")
        column_scaling, block_scaling = (
            fields.choose(name, False, "none", *LENGTH_SCALING) in LENGTH_SCALING
            for name in ("col_ssmax", "icl_ssmax")
        )
        cfg = TabICLConfig(
            task="classification" if n_classes else "regression",
            d_out=n_classes or n_quantiles,
            temperature=staged.CLASSIFIER_TEMPERATURE if n_classes else 1.0,
            columns_per_token=group_size if grouped else None,
            labels_cells=fields.take("col_target_aware", False),
            affine_columns=affine,
            scales_column_queries=column_scaling,
            scales_block_queries=block_scaling,
            interleaved_rope=fields.take("row_rope_interleaved", True),
            norm_bias=not fields.take("bias_free_ln", False),
            **staged.read_sizes(fields),
        )
        fields.fix(activation="gelu", norm_first=True)
        fields.ignore("dropout", "zero_init", "recompute")
        fields.ignore("row_rope_base")  # the frequencies are stored
        fields.finish()
        return cfg

    def layer_keys(self, source: str, attention: str, mlp: str, ours: Sequence[str]) -> list[Key]:
        modules = {
            f"{source}.attn.ssmax_layer": f"{attention}.head_maps.length",
            f"{source}.norm1": f"{attention}.pre_norm",
            f"{source}.norm2": f"{mlp}.pre_norm",
        }
        return [
            *under(f"{source}.attn.", f"{attention}.", TORCH_ATTENTION_KEYS),
            *same_modules(modules, ours),
            *dense(f"{source}.linear1", f"{mlp}.W_in", f"{mlp}.b_in"),
            *dense(f"{source}.linear2", f"{mlp}.W_out", f"{mlp}.b_out"),
        ]

    def keys(self, cfg: TabICLConfig, stored: Sequence[str], ours: Sequence[str]) -> list[Key]:
        modules = {
            "col_embedder.in_linear": "embed.features",
            "col_embedder.y_encoder": "embed.label",
            "col_embedder.out_w": "embed.cell_scale.0",
            "col_embedder.ln_w": "embed.cell_scale.1",
            "col_embedder.out_b": "embed.cell_shift.0",
            "col_embedder.ln_b": "embed.cell_shift.1",
            "row_interactor.out_ln": "embed.row_norm",
            "icl_predictor.y_encoder": "embed.row_label",
            "icl_predictor.ln": "unembed.norm",
            "icl_predictor.decoder": "unembed.decoder",
        }
        return [
            Key("row_interactor.cls_tokens", ["embed.cls"]),
            *same_modules(modules, ours),
            *self.stage_keys(
                cfg,
                ours,
                ("multihead_attn1", "multihead_attn2"),
                column_blocks="col_embedder.tf_col",
                row_blocks="row_interactor.tf_row",
                blocks="icl_predictor.tf_icl",
            ),
        ]
