"""TabDPT: each row is one vector, in a pre-norm stack. One file serves both tasks.

Version 1.1 adds the labels to the embedding. From 1.2 on they enter only the values of each
layer's attention, whose heads have gates.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, get_args

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float
from torch import Tensor, nn

from hooked_tabular.components.attention import LabelledAttention, SampleAttention
from hooked_tabular.components.block import Block
from hooked_tabular.components.head_maps import ContextTemperature, HeadLayerNorm, HeadNorm
from hooked_tabular.components.mlp import MLP, two_layers
from hooked_tabular.components.norm import NormStyle
from hooked_tabular.components.readouts import EqualBins, MeanOutput
from hooked_tabular.components.sublayer import Style
from hooked_tabular.components.unembed import Output, Read, Unembed
from hooked_tabular.core.config import ModelConfig, Task
from hooked_tabular.core.layout import Layout
from hooked_tabular.core.run import Run
from hooked_tabular.data import scaling
from hooked_tabular.errors import CheckpointError, check_choice
from hooked_tabular.families.shared import cells
from hooked_tabular.families.shared.base import Checkpoint, Embed, Family, Reader
from hooked_tabular.families.shared.fields import Fields
from hooked_tabular.families.shared.keymap import (
    INTO_HEADS,
    TRANSPOSE,
    Key,
    as_stored,
    dense,
    into_heads,
    out_of_heads,
    same_modules,
    under,
)
from hooked_tabular.families.shared.rows import RowEmbed, Rows

Version = Literal["1.1", "1.2", "1.3"]

NORM = NormStyle(weight=True, bias=True)
DEVIATION_EPS, HEAD_NORM_EPS = 1e-6, 1e-8
SIGMAS = {"1.1": 4.0, "1.2": 8.0, "1.3": 8.0}
"""Where cells are clipped. The publisher's estimator sets this, whatever the file says."""
TEMPERATURE_1_1 = 0.8


@dataclass(kw_only=True)
class TabDPTConfig(ModelConfig):
    family = "tabdpt"

    version: Version
    max_columns: int
    d_label: int = 0
    """The width of a label in each layer. Version 1.1 has none of these last four."""
    n_thinking: int = 0
    lowest_bin: float = -10.0
    highest_bin: float = 10.0

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("version", self.version, get_args(Version))


def _moments(x: Rows, counted: Bool[Tensor, "batch context_row column"]) -> tuple[Tensor, Tensor]:
    context = x[:, : counted.shape[1]]
    return scaling.moments(context.masked_fill(~counted, torch.nan), correction=1)


def _standardised(x: Rows, counted: Bool[Tensor, "batch context_row column"]) -> Rows:
    mean, std = _moments(x, counted)
    return (x - mean) / (std + DEVIATION_EPS)


def _clipped(x: Rows, counted: Bool[Tensor, "batch context_row column"], sigmas: float) -> Rows:
    """The reach comes from a second pass without the outliers, but the centre does not."""
    mean, std = _moments(x, counted)
    inside = (x[:, : counted.shape[1]] - mean).abs() <= sigmas * std
    reach = sigmas * _moments(x, counted & inside)[1]
    return x.clamp(mean - reach, mean + reach)


class TabDPTEmbed(RowEmbed):
    def __init__(self, cfg: TabDPTConfig) -> None:
        super().__init__(cfg.d_model, cfg.max_columns, cfg.version == "1.1", cfg.n_thinking)
        self.version, self.sigmas = cfg.version, SIGMAS[cfg.version]

    def embed_rows(self, x: Rows, n_context: int) -> Float[Tensor, "batch row d_model"]:
        gaps = x.isnan()
        counted, x = ~gaps[:, :n_context], x.masked_fill(gaps, 0)
        x = _standardised(_clipped(x, counted, self.sigmas), counted)
        x = _clipped(x, counted, self.sigmas).masked_fill(gaps, 0)
        x = self.features(x.to(self.features.weight))
        if self.version == "1.1":
            return F.rms_norm(x, x.shape[-1:], eps=0.0)
        return F.layer_norm(x, x.shape[-1:])

    def label_values(self, layout: Layout) -> Float[Tensor, "batch context_row"]:
        if layout.context_targets is None:
            return layout.context_labels
        y = cells.precise(layout.context_targets[..., None], self.features.weight)
        every = torch.ones_like(y, dtype=torch.bool)
        return _clipped(_standardised(y, every), every, self.sigmas)[..., 0]


class RescaledUnembed(Unembed):
    """Undoes the standardising of the targets, which 1.1's regressor does inside the network."""

    def run_decoder(self, decoder: nn.Module, read: Read, run: Run) -> Output:
        output = decoder(read)
        y = cells.precise(run.layout.context_labels.to(output.device)[..., None], output)
        mean, std = scaling.moments(y, correction=1)
        return (output * (std + DEVIATION_EPS) + mean).to(output)


class LabelAsNumber(nn.Module):
    """A small MLP on a target or on a class's index."""

    def __init__(self, d_hidden: int, d_label: int) -> None:
        super().__init__()
        self.mlp = two_layers(1, d_hidden, d_label)

    def forward(self, labels: Tensor) -> Float[Tensor, "batch context_row d_label"]:
        out = self.mlp(labels[..., None].to(next(self.parameters())))
        return F.layer_norm(out, out.shape[-1:])


class TabDPT(Family[TabDPTConfig], Reader[TabDPTConfig]):
    config_class = TabDPTConfig

    def embed(self, cfg: TabDPTConfig) -> Embed:
        return TabDPTEmbed(cfg)

    def block(self, cfg: TabDPTConfig, layer: int) -> Block:
        style = Style(cfg.d_model, pre_norm=NORM, d_head=cfg.d_head)
        if cfg.version == "1.1":
            attention = SampleAttention(style, cfg.n_heads, {"norm": HeadLayerNorm(cfg.d_head)})
            mlp = MLP(Style(cfg.d_model, bias=True, pre_norm=NORM), cfg.d_mlp)
            return Block(cfg.d_model, sample_attn=attention, mlp=mlp)
        labels: nn.Module
        if cfg.version == "1.3" and cfg.task == "classification":
            labels = nn.Embedding(cfg.d_out, cfg.d_label)
        else:
            labels = LabelAsNumber(cfg.d_label * (2 if cfg.version == "1.2" else 1), cfg.d_label)
        maps = {"norm": HeadNorm(cfg.d_head, HEAD_NORM_EPS), "scale": ContextTemperature()}
        attention = LabelledAttention(style, cfg.n_heads, maps, labels, cfg.d_label)
        return Block(cfg.d_model, sample_attn=attention, mlp=MLP(style, cfg.d_mlp, gated=True))

    def unembed(self, cfg: TabDPTConfig) -> Unembed:
        decoder = two_layers(cfg.d_model, cfg.d_mlp, cfg.d_out)
        if cfg.task == "classification":
            return Unembed(cfg, decoder, None)
        if cfg.version == "1.1":
            return RescaledUnembed(cfg, decoder, MeanOutput())
        return Unembed(cfg, decoder, EqualBins(cfg.d_out, cfg.lowest_bin, cfg.highest_bin))

    def recipe(self, cfg: TabDPTConfig) -> scaling.Recipe:
        target = partial(scaling.standardise_sample, eps=0.0)
        return scaling.Recipe((scaling.impute_mean, scaling.standardise), target)

    def recognises(self, checkpoint: Checkpoint) -> bool:
        names = set(map(_plain, checkpoint.tensors))
        return {"transformer_encoder.0.q_proj.weight", "encoder.weight"} <= names

    def read_config(self, checkpoint: Checkpoint, task: Task | None) -> TabDPTConfig:
        if task is None:
            raise CheckpointError(
                'it holds both heads, so pass task="classification" or "regression"'
            )
        # Its loader reads these fields alone. The rest of the config describes the training.
        fields, version = Fields(checkpoint.config).section("model"), _version(checkpoint)
        d_model, n_heads = fields.take("emsize"), fields.take("nhead")
        classify, n_classes = task == "classification", fields.take("max_num_classes")
        n_regression = 1 if version == "1.1" else fields.take("regression_bin_count")
        own: dict[str, Any]
        if version == "1.1":
            own = {
                "d_mlp": d_model * fields.take("nhid_factor"),
                "temperature": TEMPERATURE_1_1 if classify else 1.0,
            }
        else:
            own = {
                "d_mlp": fields.take("ff_dim"),
                "d_label": fields.take("y_encoder_dim"),
                "n_thinking": fields.take("n_thinking_rows"),
                "lowest_bin": fields.take("regression_bin_min"),
                "highest_bin": fields.take("regression_bin_max"),
            }
        n_outputs = n_classes + n_regression
        biases = [name for name in checkpoint.tensors if _plain(name) == "head.2.bias"]
        if any(len(checkpoint.tensors[name]) != n_outputs for name in biases):
            raise CheckpointError(f"its head does not have the {n_outputs} outputs of its config")
        return TabDPTConfig(
            task=task,
            version=version,
            n_layers=fields.take("nlayers"),
            d_model=d_model,
            n_heads=n_heads,
            d_head=d_model // n_heads,
            d_out=n_classes if classify else n_regression,
            max_columns=fields.take("max_num_features"),
            **own,
        )

    def keys(self, cfg: TabDPTConfig, stored: Sequence[str], ours: Sequence[str]) -> list[Key]:
        outputs = slice(cfg.d_out) if cfg.task == "classification" else slice(-cfg.d_out, None)
        keys = [
            Key(f"head.2.{name}", [f"unembed.decoder.2.{name}"], part=(outputs,))
            for name in ("weight", "bias")
        ]
        if cfg.n_thinking:
            keys.append(Key("thinking_embed", ["embed.thinking"]))
        modules = {
            "encoder": "embed.features",
            "y_encoder": "embed.label",
            "head.0": "unembed.decoder.0",
        }
        for i in range(cfg.n_layers):
            layer, attention = f"transformer_encoder.{i}", f"blocks.{i}.sample_attn"
            in_attention, in_mlp = _keys_1_1() if cfg.version == "1.1" else _later_keys(cfg)
            keys += under(f"{layer}.", f"{attention}.", in_attention)
            keys += under(f"{layer}.ff.", f"blocks.{i}.mlp.", in_mlp)
            modules |= {
                f"{layer}.attn_norm": f"{attention}.pre_norm",
                f"{layer}.q_norm": f"{attention}.head_maps.norm.q",
                f"{layer}.k_norm": f"{attention}.head_maps.norm.k",
                f"{layer}.ff_norm": f"blocks.{i}.mlp.pre_norm",
            }
            if cfg.version == "1.2":
                modules[f"y_encoders.{i}"] = f"{attention}.labels.mlp"
            elif cfg.task == "classification":
                modules[f"cls_y_encoders.{i}"] = f"{attention}.labels"
            else:
                modules[f"reg_y_encoders.{i}"] = f"{attention}.labels.mlp"
        other_task = "reg_y_encoders." if cfg.task == "classification" else "cls_y_encoders."
        keys += [Key(name, []) for name in map(_plain, stored) if name.startswith(other_task)]
        return as_stored(keys + same_modules(modules, ours), stored, _plain)


def _keys_1_1() -> tuple[list[Key], list[Key]]:
    """Those of a block's attention, and those of its MLP."""
    fused = "(kv head d_head) d_model -> kv head d_model d_head"
    attention = [
        into_heads("q_proj", "Q")[0],
        Key("kv_proj.weight", ["W_K", "W_V"], fused),
        out_of_heads("out_proj")[0],
    ]
    return attention, [*dense("0", "W_in", "b_in"), *dense("2", "W_out", "b_out")]


def _later_keys(cfg: TabDPTConfig) -> tuple[list[Key], list[Key]]:
    every, stream, label = slice(None), slice(cfg.d_model), slice(cfg.d_model, None)
    attention = [
        into_heads("q_proj", "Q")[0],
        into_heads("k_proj", "K")[0],
        Key("v_proj.weight", ["W_V"], INTO_HEADS, part=(every, stream)),
        Key("v_proj.weight", ["W_L"], INTO_HEADS, part=(every, label)),
        out_of_heads("out_proj")[0],
        Key("q_gate.weight", ["W_gate"], TRANSPOSE),
        Key("n0", ["head_maps.scale.fewest"]),
        Key("max_len_f", ["head_maps.scale.most"]),
        Key("kappa", ["head_maps.scale.slope"]),
    ]
    halves = Key("up.weight", ["W_gate", "W_in"], "(half d_mlp) d_model -> half d_model d_mlp")
    return attention, [halves, *dense("down", "W_out")]


def _version(checkpoint: Checkpoint) -> Version:
    """The configs of 1.2 and 1.3 are alike, so the label encoders decide."""
    modules = {_plain(name).partition(".")[0] for name in checkpoint.tensors}
    return "1.3" if "cls_y_encoders" in modules else "1.2" if "y_encoders" in modules else "1.1"


def _plain(name: str) -> str:
    return name.replace("_orig_mod.", "").replace("model.", "")
