"""TabPFN v2: one token per row and pair of columns, in a post-norm stack."""

import re
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from einops import rearrange
from jaxtyping import Bool, Float
from torch import Tensor, nn

from hooked_tabular.components.attention import FeatureAttention, SampleAttention
from hooked_tabular.components.block import Block
from hooked_tabular.components.mlp import MLP
from hooked_tabular.components.norm import Norm
from hooked_tabular.components.readouts import BarDistribution
from hooked_tabular.components.unembed import Unembed
from hooked_tabular.config import ModelConfig
from hooked_tabular.data import scaling
from hooked_tabular.data.inputs import Inputs
from hooked_tabular.errors import CheckpointError
from hooked_tabular.families.base import Checkpoint, Embed, Family
from hooked_tabular.families.keymap import Key, affine, under
from hooked_tabular.hooks import HookPoint
from hooked_tabular.layout import Layout, Resid

Groups = Float[Tensor, "batch row group slot"]

NAN_FLAG, POSITIVE_INFINITY_FLAG, NEGATIVE_INFINITY_FLAG = -2.0, 2.0, 4.0
CELL_LIMIT = 100.0
PUBLISHED_TEMPERATURE = 0.9
CLASSIFIER_CLIP_SIGMAS = 12.0


@dataclass(kw_only=True)
class TabPFNv2Config(ModelConfig):
    family = "tabpfn-v2"

    columns_per_token: int = 2


class GroupEmbed(Embed):
    """Adjacent columns share a token, which gets a random code. The label token comes last."""

    def __init__(self, cfg: TabPFNv2Config) -> None:
        super().__init__()
        self.cfg = cfg
        d_model = cfg.d_model
        self.features = nn.Linear(2 * cfg.columns_per_token, d_model, bias=False)
        self.position = nn.Linear(d_model // 4, d_model)
        self.label = nn.Linear(2, d_model)
        self.hook_features = HookPoint("batch row feature_token d_model", d_model=d_model)
        self.hook_position = HookPoint("feature_token d_model", d_model=d_model)
        self.hook_label = HookPoint("batch row d_model", d_model=d_model)

    def group(self, columns: Sequence[Hashable]) -> tuple[tuple[Hashable, ...], ...]:
        size = self.cfg.columns_per_token
        return tuple(tuple(columns[i : i + size]) for i in range(0, len(columns), size))

    def forward(self, inputs: Inputs, layout: Layout) -> Resid:
        weight = self.features.weight
        # Cell statistics are never taken in less than float32.
        precise = torch.promote_types(weight.dtype, torch.float32)
        cells = self._cells(inputs.x.to(precise), layout.n_context).to(weight)
        labels = self._labels(inputs.y_context.to(precise), layout.n_test).to(weight)
        codes = self._codes(cells.shape[2]).to(weight)
        features = self.hook_features(self.features(cells), layout)
        position = self.hook_position(self.position(codes), layout)
        label = self.hook_label(self.label(labels), layout)
        return torch.cat([features + position, label[:, :, None]], dim=2)

    def _cells(self, x: Float[Tensor, "batch row column"], n_context: int) -> Groups:
        """Each group's standardised values, then its flags for non-finite cells."""
        size = self.cfg.columns_per_token
        x = F.pad(x, (0, -x.shape[-1] % size))
        x = rearrange(x, "batch row (group slot) -> batch row group slot", slot=size)
        x = _varying_first(x)
        flags = (
            NAN_FLAG * x.isnan()
            + POSITIVE_INFINITY_FLAG * x.isposinf()
            + NEGATIVE_INFINITY_FLAG * x.isneginf()
        )
        x = _standardise(_impute(x, n_context), n_context)
        varies = _varies(x)
        gain = (size / varies.sum(dim=-1, keepdim=True).clamp(min=1)).sqrt()
        return torch.cat([torch.where(varies, x * gain, 0), flags], dim=-1)

    def _labels(
        self, y: Float[Tensor, "batch context_row"], n_test: int
    ) -> Float[Tensor, "batch row 2"]:
        """Each row's label and flag. A test row gets the context's mean, flagged as missing."""
        padded = F.pad(y, (0, n_test), value=torch.nan)
        values = _impute(padded, y.shape[1])
        if self.cfg.task == "classification":
            # The number of distinct context labels below each value.
            ordered = y.sort(dim=1).values
            distinct = F.pad(ordered.diff(dim=1) > 0, (1, 0), value=True).cumsum(dim=1)
            values = F.pad(distinct, (1, 0)).gather(1, torch.searchsorted(ordered, values))
        return torch.stack([values.to(y), NAN_FLAG * padded.isnan()], dim=-1)

    def _codes(self, n_groups: int) -> Float[Tensor, "group d_code"]:
        """Drawn on the CPU in float32: another device or dtype would give other numbers."""
        generator = torch.Generator().manual_seed(self.cfg.seed)
        shape = (n_groups, self.position.in_features)
        return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")


def _varies(x: Groups) -> Bool[Tensor, "batch 1 group slot"]:
    """Whether any row, test rows included, differs from the first. NaN differs from itself."""
    return (x[:, 1:] != x[:, :1]).any(dim=1, keepdim=True)


def _varying_first(x: Groups) -> Groups:
    """Zero the constant columns, and move them to the end of their group."""
    varies = _varies(x)
    order = (~varies).int().argsort(dim=-1, stable=True)
    return torch.where(varies, x, 0).gather(-1, order.expand_as(x))


def _impute(x: Float[Tensor, "batch row *column"], n_context: int) -> Tensor:
    """Fill non-finite cells with the mean of the finite context cells, or 0 if there are none."""
    finite = x.isfinite()
    total = _sum_rows(torch.where(finite, x, 0)[:, :n_context])
    return torch.where(finite, x, total / _sum_rows(finite[:, :n_context]).clamp(min=1))


def _standardise(x: Groups, n_context: int) -> Groups:
    centred = x - _sum_rows(x[:, :n_context]) / n_context
    variance = _sum_rows(centred[:, :n_context].square()) / max(n_context - 1, 1)
    std = torch.where(variance == 0, 1, variance).sqrt() + torch.finfo(x.dtype).eps
    return (centred / std).clamp(-CELL_LIMIT, CELL_LIMIT)


def _sum_rows(x: Float[Tensor, "batch row *column"]) -> Float[Tensor, "batch 1 *column"]:
    """Sum each table alone. Rounding decides whether an imputed column counts as constant, and
    the order of a batched sum would make it depend on the batch."""
    return torch.stack([table.sum(dim=0, keepdim=True) for table in x])


ATTENTION_KEYS = (
    Key("_w_qkv", ("W_Q", "W_K", "W_V"), "head d_head d_model -> head d_model d_head"),
    Key("_w_out", ["W_O"]),
)
BLOCK_KEYS = (
    *under("self_attn_between_features.", "feature_attn.", ATTENTION_KEYS),
    *under("self_attn_between_items.", "sample_attn.", ATTENTION_KEYS),
    Key("mlp.linear1.weight", ["mlp.W_in"], "d_mlp d_model -> d_model d_mlp"),
    Key("mlp.linear2.weight", ["mlp.W_out"], "d_model d_mlp -> d_mlp d_model"),
)


class TabPFNv2(Family[TabPFNv2Config]):
    config_class = TabPFNv2Config

    def embed(self, cfg: TabPFNv2Config) -> Embed:
        return GroupEmbed(cfg)

    def block(self, cfg: TabPFNv2Config) -> Block:
        sizes = (cfg.d_model, cfg.n_heads, cfg.d_head)
        return Block(
            cfg.d_model,
            feature_attn=FeatureAttention(*sizes, post_norm=Norm()),
            sample_attn=SampleAttention(*sizes, test_reads_first_head=True, post_norm=Norm()),
            mlp=MLP(cfg.d_model, cfg.d_mlp, post_norm=Norm()),
        )

    def unembed(self, cfg: TabPFNv2Config) -> Unembed:
        decoder = nn.Sequential(
            nn.Linear(cfg.d_model, cfg.d_mlp), nn.GELU(), nn.Linear(cfg.d_mlp, cfg.d_out)
        )
        readout = BarDistribution(cfg.d_out) if cfg.task == "regression" else None
        return Unembed(cfg.d_model, cfg.d_out, decoder, readout)

    def recipe(self, cfg: TabPFNv2Config) -> scaling.Recipe:
        steps: list[scaling.Step] = [scaling.neutralise_single_values]
        if cfg.task == "classification":
            steps.append(partial(scaling.soft_clip, sigmas=CLASSIFIER_CLIP_SIGMAS))
        return scaling.Recipe((*steps, scaling.standardise), target=scaling.standardise)

    def recognises(self, checkpoint: Checkpoint) -> bool:
        # Version 2.5 has the same block keys, and an architecture name.
        return checkpoint.architecture in (None, "tabpfn_v2") and any(
            "self_attn_between_items._w_" in name for name in checkpoint.tensors
        )

    def read_config(self, checkpoint: Checkpoint) -> TabPFNv2Config:
        """The fields that upstream reads, with its defaults. It ignores the rest, and so do we."""
        config = checkpoint.config
        n_classes = config.get("max_num_classes", -1)
        d_out = n_classes or config.get("num_buckets", -1)
        if d_out < 2:
            raise CheckpointError("its config gives neither max_num_classes nor num_buckets")
        d_model, n_heads = config.get("emsize", 192), config.get("nhead", 6)
        return TabPFNv2Config(
            task="classification" if n_classes else "regression",
            n_layers=config.get("nlayers", 12),
            d_model=d_model,
            n_heads=n_heads,
            d_head=d_model // n_heads,
            d_mlp=4 * d_model,
            d_out=d_out,
            temperature=PUBLISHED_TEMPERATURE,
            seed=config.get("seed", 0),
            columns_per_token=config.get("features_per_group", 2),
        )

    def keys(self, cfg: TabPFNv2Config, checkpoint: Checkpoint) -> list[Key]:
        # The encoder's index counts the parameter-free steps that the file was trained with.
        encoders = filter(re.compile(r"encoder\.\d+\.layer\.weight").fullmatch, checkpoint.tensors)
        label_step = 2 if cfg.task == "classification" else 1
        keys = [
            Key(next(encoders, "encoder.5.layer.weight"), ["embed.features.weight"]),
            *affine(f"y_encoder.{label_step}.layer", "embed.label"),
            *affine("feature_positional_embedding_embeddings", "embed.position"),
            *affine("decoder_dict.standard.0", "unembed.decoder.0"),
            *affine("decoder_dict.standard.2", "unembed.decoder.2"),
        ]
        for i in range(cfg.n_layers):
            keys += under(f"transformer_encoder.layers.{i}.", f"blocks.{i}.", BLOCK_KEYS)
        if cfg.task == "regression":
            keys.append(Key("criterion.borders", ["unembed.readout.borders"]))
            keys.append(Key("criterion.losses_per_bucket", []))  # a training statistic
        return keys
