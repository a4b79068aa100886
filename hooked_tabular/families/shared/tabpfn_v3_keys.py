"""Where each tensor of a TabPFN 3 or 3.5 file goes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from hooked_tabular.families.shared import tabpfn
from hooked_tabular.families.shared.keymap import TRANSPOSE, Key, same_modules

if TYPE_CHECKING:
    from hooked_tabular.families.tabpfn_v3 import TabPFNv3Config

COLUMN_HALVES = (("inducing_attn", "inducing_mlp"), ("sample_attn", "mlp"))
# What a stored layer calls its attention, that attention's norm, and its MLP's norm.
CROSS = ("attn", "layernorm_q", "layernorm2")
ROW = ("attention", "layernorm", "layernorm_mlp")
ICL = ("icl_attention", "layernorm", "layernorm_mlp")
UNUSED = ("regression_borders", "heads.regression_borders", "criterion.losses_per_bucket")
OTHER_TASK = {
    "classification": (
        "col_y_encoder.regression.",
        "icl_y_encoder.regression.",
        "heads.mlp_regression.",
        "heads.output_projection.",
    ),
    "regression": (
        "col_y_encoder.multiclass.",
        "icl_y_encoder.multiclass.",
        "heads.mlp_classification.",
        "heads.many_class_decoder.",
    ),
}


def all_keys(cfg: TabPFNv3Config, stored: Sequence[str], ours: Sequence[str]) -> list[Key]:
    keys = [Key("column_aggregator.cls_tokens", ["embed.cls"]), *_end_keys(cfg, ours)]
    for i in range(cfg.n_column_layers):
        source, block = f"feature_distribution_embedder.layers.{i}", f"column_blocks.{i}"
        keys.append(Key(f"{source}.inducing_vectors", [f"{block}.inducing"]))
        for half, (attention, mlp) in enumerate(COLUMN_HALVES, start=1):
            layer = f"{source}.cross_attn_block{half}"
            keys += _layer_keys(layer, CROSS, f"{block}.{attention}", f"{block}.{mlp}", ours)
    for i in range(cfg.n_row_layers):
        attention, mlp = f"row_blocks.{i}.feature_attn", f"row_blocks.{i}.mlp"
        rope = f"{attention}.head_maps.rope.frequencies"
        keys.append(Key("column_aggregator.rope.freqs", [rope]))
        keys += _layer_keys(f"column_aggregator.blocks.{i}", ROW, attention, mlp, ours)
    for i in range(cfg.n_layers):
        attention, mlp = f"blocks.{i}.sample_attn", f"blocks.{i}.mlp"
        keys += _layer_keys(f"icl_blocks.{i}", ICL, attention, mlp, ours)
    if "criterion.borders" in stored:  # saved after fine-tuning; upstream reads these first
        keys = [key for key in keys if "regression_borders" not in key.source]
        keys.append(Key("criterion.borders", ["unembed.readout.borders"]))
    used = {key.source for key in keys}
    other = [name for name in stored if name.startswith((*UNUSED, *OTHER_TASK[cfg.task]))]
    return keys + [Key(name, []) for name in other if name not in used]


def _layer_keys(
    source: str, parts: tuple[str, str, str], attention: str, mlp: str, ours: Sequence[str]
) -> list[Key]:
    stored, pre_norm, mlp_norm = (f"{source}.{part}" for part in parts)
    modules = {
        pre_norm: f"{attention}.pre_norm",
        f"{source}.layernorm_kv": f"{attention}.source_norm",
        f"{stored}.q_norm": f"{attention}.head_maps.norm.q",
        f"{stored}.k_norm": f"{attention}.head_maps.norm.k",
        f"{stored}.softmax_scaling_layer": f"{attention}.head_maps.length",
        mlp_norm: f"{mlp}.pre_norm",
    }
    return [
        *tabpfn.attention_keys(stored, attention),
        *tabpfn.mlp_keys(f"{source}.mlp", mlp),
        *same_modules(modules, ours),
    ]


def _end_keys(cfg: TabPFNv3Config, ours: Sequence[str]) -> list[Key]:
    """The embeddings and the head."""
    new, classify = cfg.is_v3_5, cfg.task == "classification"
    heads, keys = "heads." if new else "", []
    modules = {"column_aggregator.out_ln": "embed.row_norm", "output_norm": "unembed.norm"}
    for stage, label in (("col", "embed.label"), ("icl", "embed.row_label")):
        encoder = f"{stage}_y_encoder" + new * (".multiclass" if classify else ".regression")
        modules[f"{stage}_y_layernorm"] = f"{label}.1"
        if classify:
            keys.append(Key(f"{encoder}.embedding.weight", [f"{label}.0.weight"], TRANSPOSE))
        else:
            modules[encoder] = f"{label}.0"
    if new:
        keys.append(Key("x_embed.fourier.frequencies", ["embed.features.frequencies"]))
        first = f"unembed.decoder.{'shared' if classify else 0}"
        modules |= {
            "x_embed.fourier.in_linear": "embed.features.waves",
            "x_embed.metadata_linear": "embed.features.facts",
            "x_embed.layernorm": "embed.features.norm",
            f"heads.mlp_{cfg.task}.norm": f"{first}.0",
            f"heads.mlp_{cfg.task}.mlp": f"{first}.1",
        }
    else:
        modules["x_embed"] = "embed.features"
    if classify:
        parts = {"q_projection": "q", "k_projection": "k", "softmax_scaling_layer": "scale"}
        modules |= {
            f"{heads}many_class_decoder.{a}": f"unembed.decoder.{b}" for a, b in parts.items()
        }
    else:
        modules[f"{heads}output_projection"] = "unembed.decoder" + new * ".1"
        keys.append(Key(f"{heads}regression_borders", ["unembed.readout.borders"]))
    return keys + same_modules(modules, ours)
