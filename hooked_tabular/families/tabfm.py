"""TabFM: two rounds of column and row stages, with a norm on both sides of every branch."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import nn

from hooked_tabular.components.block import Block
from hooked_tabular.components.head_maps import DimensionScale, HeadMap, HeadNorm, Rotary
from hooked_tabular.components.mlp import two_layers
from hooked_tabular.components.norm import NormStyle
from hooked_tabular.components.readouts import MeanOutput
from hooked_tabular.components.sublayer import Style
from hooked_tabular.components.unembed import Unembed
from hooked_tabular.core.config import TASKS, Task
from hooked_tabular.core.layout import Resid
from hooked_tabular.data.inputs import Inputs
from hooked_tabular.families.shared import cells, staged
from hooked_tabular.families.shared.base import Checkpoint, Embed
from hooked_tabular.families.shared.fields import Fields
from hooked_tabular.families.shared.fourier import Fourier, embed_slots
from hooked_tabular.families.shared.keymap import (
    TRANSPOSE,
    Key,
    dense,
    into_heads,
    out_of_heads,
    same_modules,
    under,
)

NORM = NormStyle("rms", eps=1e-6, weight=True)
MISSING = -100.0
LABEL_HIDDEN = 6


@dataclass(kw_only=True)
class TabFMConfig(staged.StagedConfig):
    family = "tabfm"

    columns_per_token: int
    """Token j is the columns j, j+1, j+3, j+7 and so on."""
    n_frequencies: int
    d_decoder: int


class TabFMEmbed(staged.StagedEmbed):
    def __init__(self, cfg: TabFMConfig) -> None:
        super().__init__(cfg, [2**i - 1 for i in range(cfg.columns_per_token)], labels_cells=True)
        d_cell, sizes = cfg.d_cell, (cfg.columns_per_token, cfg.n_frequencies, cfg.d_cell)
        self.numbers, self.categories = Fourier(*sizes), Fourier(*sizes)
        if cfg.task == "classification":
            self.label = nn.Linear(cfg.d_out, d_cell, bias=False)
            self.row_label = nn.Linear(cfg.d_out, cfg.d_model)
        else:
            self.label = two_layers(1, LABEL_HIDDEN, d_cell, "tanh")
            self.row_label = two_layers(1, cfg.d_decoder, cfg.d_model, "tanh")
        self.into = nn.ModuleDict({"column_blocks2": nn.RMSNorm(d_cell, NORM.eps)})
        for stage in ("row_blocks", "row_blocks2"):
            self.into[stage] = nn.Sequential(
                nn.Linear(d_cell, d_cell), nn.RMSNorm(d_cell, NORM.eps)
            )
        self.row_norm = nn.RMSNorm(d_cell, NORM.eps)

    def embed_features(self, inputs: Inputs) -> Resid:
        cells.refuse(inputs.x.isinf(), "infinite cells")
        x = cells.precise(inputs.x, self.cls).nan_to_num(nan=MISSING)
        flags = x.new_tensor([column in inputs.categorical for column in range(x.shape[-1])])
        return embed_slots(self.slots(x), self.slots(flags), self.numbers, self.categories)

    def between(self, x: Resid, inputs: Inputs, stage: str) -> Resid:
        return self.into[stage](x)


class TabFM(staged.StagedFamily[TabFMConfig]):
    config_class = TabFMConfig
    gated_mlp = True

    def embed(self, cfg: TabFMConfig) -> Embed:
        return TabFMEmbed(cfg)

    def front_stages(self, cfg: TabFMConfig) -> dict[str, list[Block]]:
        first, second = super().front_stages(cfg), super().front_stages(cfg)
        return first | {f"{stage}2": blocks for stage, blocks in second.items()}

    def style(self, cfg: TabFMConfig, d_model: int) -> Style:
        return Style(d_model, bias=True, pre_norm=NORM, out_norm=NORM)

    def head_maps(
        self, cfg: TabFMConfig, role: staged.Role, n_heads: int, d_head: int
    ) -> dict[str, HeadMap]:
        rope: dict[str, HeadMap] = (
            {"rope": Rotary(d_head, interleaved=True)} if role == "row" else {}
        )
        return rope | {"norm": HeadNorm(d_head, NORM.eps), "scale": DimensionScale(d_head)}

    def unembed(self, cfg: TabFMConfig) -> Unembed:
        decoder = two_layers(cfg.d_model, cfg.d_decoder, cfg.d_out, "tanh")
        return Unembed(cfg, decoder, MeanOutput(), NORM)

    def recognises(self, checkpoint: Checkpoint) -> bool:
        return "cell_embedder.fourier_frequencies" in checkpoint.tensors

    def read_config(self, checkpoint: Checkpoint, task: Task | None) -> TabFMConfig:
        fields = Fields(checkpoint.config)
        classify = fields.take("is_classifier", fields.choose("task", *TASKS) == "classification")
        n_classes, sizes = fields.take("max_classes"), staged.read_sizes(fields)
        cfg = TabFMConfig(
            task="classification" if classify else "regression",
            d_out=n_classes if classify else 1,
            temperature=staged.CLASSIFIER_TEMPERATURE if classify else 1.0,
            columns_per_token=fields.take("feature_group_size", 3),
            n_frequencies=fields.take("num_freq", 32),
            d_decoder=fields.take("decoder_hidden", None) or 2 * sizes["d_model"],
            **sizes,
        )
        fields.ignore("model_type", "version", "framework")
        fields.finish()
        return cfg

    def layer_keys(self, source: str, attention: str, mlp: str, ours: Sequence[str]) -> list[Key]:
        in_attention = (
            *(key for x in "qkv" for key in into_heads(f"attn.{x}_proj", x.upper())),
            *out_of_heads("attn.out_proj"),
            Key("attn.query_ln.weight", ["head_maps.norm.q.weight"]),
            Key("attn.key_ln.weight", ["head_maps.norm.k.weight"]),
            Key("attn.per_dim_scale", ["head_maps.scale.weight"]),
            Key("pre_attn_ln.weight", ["pre_norm.weight"]),
            Key("post_attn_ln.weight", ["out_norm.weight"]),
        )
        in_mlp = (
            *dense("linear1", "W_in", "b_in"),
            *dense("linear1_gate", "W_gate", "b_gate"),
            *dense("linear2", "W_out", "b_out"),
            Key("pre_ff_ln.weight", ["pre_norm.weight"]),
            Key("post_ff_ln.weight", ["out_norm.weight"]),
        )
        return under(f"{source}.", f"{attention}.", in_attention) + under(
            f"{source}.", f"{mlp}.", in_mlp
        )

    def keys(self, cfg: TabFMConfig, stored: Sequence[str], ours: Sequence[str]) -> list[Key]:
        keys = [
            Key("cls_tokens", ["embed.cls"]),
            Key("cell_embedder.fourier_frequencies", ["embed.numbers.frequencies"]),
            Key("cell_embedder.fourier_frequencies_cat", ["embed.categories.frequencies"]),
        ]
        modules = {
            "cell_embedder.in_linear": "embed.numbers.linear",
            "cell_embedder.in_linear_cat": "embed.categories.linear",
            "col_embedder.out_w": "embed.into.row_blocks.0",
            "col_embedder.ln_w": "embed.into.row_blocks.1",
            "row_interactor.out_ln": "embed.into.column_blocks2",
            "col_embedder_2.out_w": "embed.into.row_blocks2.0",
            "col_embedder_2.ln_w": "embed.into.row_blocks2.1",
            "row_interactor_2.out_ln": "embed.row_norm",
            "icl_predictor.ln": "unembed.norm",
        }
        mlps = {"icl_predictor.decoder": "unembed.decoder"}
        if cfg.task == "classification":
            keys.append(
                Key("cell_embedder.y_embedder_lookup.weight", ["embed.label.weight"], TRANSPOSE)
            )
            modules["icl_predictor.y_encoder.projection"] = "embed.row_label"
        else:
            mlps["cell_embedder.y_embedder_lookup"] = "embed.label"
            mlps["icl_predictor.y_encoder"] = "embed.row_label"
        for source, target in mlps.items():
            modules |= {f"{source}.layers.0": f"{target}.0", f"{source}.layers.1": f"{target}.2"}
        stages = self.stage_keys(
            cfg,
            ours,
            ("mab1", "mab2"),
            column_blocks="col_embedder.tf_col",
            row_blocks="row_interactor.tf_row",
            column_blocks2="col_embedder_2.tf_col",
            row_blocks2="row_interactor_2.tf_row",
            blocks="icl_predictor.tf_icl",
        )
        return keys + same_modules(modules, ours) + stages
