"""TabPFN 3 and 3.5: a column stage, a row stage, and in-context learning on row vectors."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor, nn

from hooked_tabular.components.attention import TestReads
from hooked_tabular.components.head_maps import HeadMap, HeadNorm, LengthScale, Rotary
from hooked_tabular.components.kernels import ROW_AXIS, tiled
from hooked_tabular.components.mlp import two_layers
from hooked_tabular.components.readouts import BarDistribution
from hooked_tabular.components.sublayer import Style
from hooked_tabular.components.unembed import Unembed
from hooked_tabular.components.voting import QueriesAndKeys, VotingUnembed
from hooked_tabular.components.weights import random_weight
from hooked_tabular.core.config import Task
from hooked_tabular.core.layout import Resid
from hooked_tabular.data import scaling
from hooked_tabular.data.inputs import Inputs
from hooked_tabular.errors import CheckpointError
from hooked_tabular.families.shared import cells, staged, tabpfn
from hooked_tabular.families.shared.base import Checkpoint, Embed
from hooked_tabular.families.shared.fields import Fields
from hooked_tabular.families.shared.keymap import Key
from hooked_tabular.families.shared.ranks import midranks
from hooked_tabular.families.shared.tabpfn import RMS_NORM
from hooked_tabular.families.shared.tabpfn_v3_keys import all_keys
from hooked_tabular.system.devices import in_float64

V3_5_SWITCHES = (
    "use_fourier_cell_embedding",
    "use_mlp_heads",
    "use_qk_norm",
    "y_encoder_layernorm",
)
SPEED_SETTINGS = (
    "cell_embed_row_chunk_size",
    "icl_bf16",
    "inference_chunk_cells",
    "inference_col_chunk_size",
    "inference_row_chunk_size",
    "max_batched_estimator_cells",
    "max_batched_estimator_rows",
)


@dataclass(kw_only=True)
class TabPFNv3Config(staged.StagedConfig):
    family = "tabpfn-v3"

    is_v3_5: bool
    """Adds waves and ranks of cells, norms on labels, queries and keys, and an MLP in the head."""
    columns_per_token: int
    test_reads_first_head: bool
    d_scaling: int
    """The hidden width of the MLPs that scale queries."""
    n_vote_heads: int
    d_vote_head: int
    scales_votes: bool
    n_frequencies: int
    n_rank_frequencies: int
    n_rank_edges: int
    clip_sigmas: float | str | None
    column_transform: str | None = None
    """What the publisher's ensemble member does to each column, by the `tabpfn` package's name."""


class WavesAndRanks(nn.Module):
    """Version 3.5's embedding of a group of cells."""

    def __init__(self, cfg: TabPFNv3Config) -> None:
        super().__init__()
        n_slots, self.n_rank_frequencies = cfg.columns_per_token, cfg.n_rank_frequencies
        self.frequencies = random_weight(n_slots, cfg.n_frequencies)
        self.waves = nn.Linear(2 * cfg.n_frequencies, cfg.d_cell, bias=False)
        self.facts = nn.Linear(2 * n_slots * (1 + cfg.n_rank_frequencies), cfg.d_cell, bias=False)
        self.norm = nn.LayerNorm(cfg.d_cell)

    def forward(self, values: cells.Slots, flags: cells.Slots, ranks: cells.Slots) -> Resid:
        weight = self.waves.weight
        waves = _sin_cos(values[..., None] * self.frequencies).sum(dim=-2)
        half_turns = torch.arange(1, self.n_rank_frequencies + 1).to(ranks)
        rank_waves = _sin_cos(ranks[..., None] * (torch.pi * half_turns)).flatten(-2)
        facts = torch.cat([values, flags, rank_waves], dim=-1)
        return self.norm(self.waves(waves.to(weight)) + self.facts(facts.to(weight)))


def _sin_cos(angles: Float[Tensor, "*cell angle"]) -> Float[Tensor, "*cell wave"]:
    return torch.cat([angles.sin(), angles.cos()], dim=-1)


class TabPFNv3Embed(staged.StagedEmbed):
    cfg: TabPFNv3Config

    def __init__(self, cfg: TabPFNv3Config) -> None:
        super().__init__(cfg, [2**i for i in range(cfg.columns_per_token)], labels_cells=True)
        self.features = (
            WavesAndRanks(cfg) if cfg.is_v3_5 else nn.Linear(2 * cfg.columns_per_token, cfg.d_cell)
        )
        self.label, self.row_label = (
            nn.Sequential(
                nn.Linear(cells.label_width(cfg), width, bias=cfg.task == "regression"),
                nn.LayerNorm(width) if cfg.is_v3_5 else nn.Identity(),
            )
            for width in (cfg.d_cell, cfg.d_model)
        )
        self.row_norm = nn.RMSNorm(cfg.d_cell, RMS_NORM.eps)

    def embed_features(self, inputs: Inputs) -> Resid:
        raw, n_context = cells.precise(inputs.x, self.cls), inputs.n_context
        x, flags = cells.impute(raw, n_context), self.slots(tabpfn.flags(raw))
        values = tabpfn.standardised(x, n_context)
        if not self.cfg.is_v3_5:
            return self.features(torch.cat([self.slots(values), flags], dim=-1).to(self.cls))
        # A rank jumps at a tie, so gaps are filled as upstream rounds: with the filled mean.
        # A cell at that mean is filled too, so that it ties with them in any order of the rows.
        mean, _, rounding = cells.exact_moments(x, n_context)
        gaps = ~raw.isfinite()
        tied = ((in_float64(raw.detach()) - mean).abs() <= rounding).to(raw.device)
        x = torch.where(gaps | tied, cells.sum_rows(x[:, :n_context]) / n_context, raw)
        ranks = midranks(x, n_context, self.cfg.n_rank_edges)
        parts = self.slots(values * raw.isfinite()), flags, self.slots(ranks)
        return tiled(self.features, ROW_AXIS, *parts, growth=self.cfg.d_cell)

    def between(self, x: Resid, inputs: Inputs, stage: str) -> Resid:
        return x


class Residual(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


class TabPFNv3(staged.StagedFamily[TabPFNv3Config]):
    config_class = TabPFNv3Config

    def embed(self, cfg: TabPFNv3Config) -> Embed:
        return TabPFNv3Embed(cfg)

    def style(self, cfg: TabPFNv3Config, d_model: int) -> Style:
        return Style(d_model, pre_norm=RMS_NORM, source_norm=RMS_NORM)

    def head_maps(
        self, cfg: TabPFNv3Config, role: staged.Role, n_heads: int, d_head: int
    ) -> dict[str, HeadMap]:
        maps: dict[str, HeadMap] = {}
        if role == "row":
            maps["rope"] = Rotary(d_head, interleaved=False)
        if cfg.is_v3_5:
            maps["norm"] = HeadNorm(d_head, RMS_NORM.eps)
        if role in ("inducing", "blocks"):
            maps["length"] = LengthScale(n_heads, d_head, cfg.d_scaling)
        return maps

    def test_reads(self, cfg: TabPFNv3Config) -> TestReads:
        return "first head" if cfg.test_reads_first_head else "same"

    def unembed(self, cfg: TabPFNv3Config) -> Unembed:
        d_model, heads = cfg.d_model, (cfg.n_vote_heads, cfg.d_vote_head)
        first: nn.Module = nn.Identity()
        if cfg.is_v3_5:
            mlp = two_layers(d_model, cfg.d_mlp, d_model, bias=False)
            first = Residual(nn.RMSNorm(d_model, RMS_NORM.eps), mlp)
        if cfg.task == "classification":
            scale = LengthScale(*heads, cfg.d_scaling) if cfg.scales_votes else None
            return VotingUnembed(cfg, QueriesAndKeys(d_model, *heads, first, scale), RMS_NORM)
        decoder = (
            nn.Sequential(first, nn.Linear(d_model, cfg.d_out))
            if cfg.is_v3_5
            else two_layers(d_model, cfg.d_mlp, cfg.d_out)
        )
        return Unembed(cfg, decoder, BarDistribution(cfg.d_out), RMS_NORM)

    def recipe(self, cfg: TabPFNv3Config) -> scaling.Recipe:
        return tabpfn.recipe(cfg.task, cfg.clip_sigmas, cfg.column_transform)

    def recognises(self, checkpoint: Checkpoint) -> bool:
        return checkpoint.architecture in ("tabpfn_v3", "tabpfn_v3_5")

    def read_config(self, checkpoint: Checkpoint, task: Task | None) -> TabPFNv3Config:
        """The fields that upstream reads, with its defaults."""
        fields, new = Fields(checkpoint.config), checkpoint.architecture == "tabpfn_v3_5"
        n_classes = fields.take("max_num_classes")
        if not new:
            task = "classification" if n_classes >= 2 else "regression"
        elif task is None:
            raise CheckpointError(
                'it holds both heads, so pass task="classification" or "regression"'
            )
        d_cell = fields.take("embed_dim", 128)
        n_cls = fields.take("feat_agg_num_cls_tokens", 8 if new else 4)
        d_model, n_heads = d_cell * n_cls, fields.take("icl_num_heads", 16 if new else 8)
        fields.choose("icl_num_kv_heads", None, n_heads)
        fields.fix(use_rope=True, use_nan_indicators=True, layernorm_elementwise_affine=True)
        fields.fix(feat_agg_use_softmax_scaling=False, **dict.fromkeys(V3_5_SWITCHES, new))
        test_heads = fields.choose("icl_num_kv_heads_test", 1 if new else None, 1, None, n_heads)
        cfg = TabPFNv3Config(
            task=task,
            is_v3_5=new,
            d_out=n_classes if task == "classification" else fields.take("num_buckets"),
            d_cell=d_cell,
            n_cls=n_cls,
            d_model=d_model,
            n_heads=n_heads,
            d_head=d_model // n_heads,
            d_mlp=d_model * fields.take("ff_factor", 2),
            n_layers=fields.take("nlayers", 24),
            n_inducing=fields.take("dist_embed_num_inducing_points", 128),
            n_column_layers=fields.take("dist_embed_num_blocks", 3),
            n_column_heads=fields.take("dist_embed_num_heads", 8),
            n_row_layers=fields.take("feat_agg_num_blocks", 3),
            n_row_heads=fields.take("feat_agg_num_heads", 8),
            columns_per_token=fields.take("feature_group_size", 3),
            test_reads_first_head=test_heads == 1,
            d_scaling=fields.take("softmax_scaling_mlp_hidden_dim", 64),
            n_vote_heads=fields.take("decoder_num_heads", 6),
            d_vote_head=fields.take("decoder_head_dim", 64),
            scales_votes=fields.take("decoder_use_softmax_scaling", new),
            n_frequencies=fields.take("fourier_encoding_num_frequencies", 32),
            n_rank_frequencies=fields.take("cell_ecdf_num_frequencies", 4),
            n_rank_edges=fields.take("cell_ecdf_num_buckets", 8192),
            column_transform=tabpfn.column_transform(checkpoint, task, "3"),
            **tabpfn.settings(checkpoint),
        )
        if new:  # earlier files may hold training settings, of which there is no whole list
            fields.ignore("name", "num_buckets", "dropout", *SPEED_SETTINGS)
            fields.ignore("feat_agg_rope_base")  # the frequencies are stored
            fields.finish()
        return cfg

    def keys(self, cfg: TabPFNv3Config, stored: Sequence[str], ours: Sequence[str]) -> list[Key]:
        return all_keys(cfg, stored, ours)
