"""TabPFN v2: one token per row and pair of columns, in a post-norm stack."""

import re
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor, nn

from hooked_tabular.components.attention import FeatureAttention, SampleAttention
from hooked_tabular.components.block import Block
from hooked_tabular.components.mlp import MLP, two_layers
from hooked_tabular.components.norm import NormStyle
from hooked_tabular.components.readouts import BarDistribution
from hooked_tabular.components.sublayer import Style
from hooked_tabular.components.unembed import Unembed
from hooked_tabular.config import ModelConfig, Task
from hooked_tabular.data import scaling
from hooked_tabular.data.inputs import Inputs
from hooked_tabular.errors import CheckpointError
from hooked_tabular.families import cells
from hooked_tabular.families.base import Checkpoint, Embed, Family, Groups
from hooked_tabular.families.grid import GridEmbed
from hooked_tabular.families.keymap import Key, dense, fused_heads, same_modules, under
from hooked_tabular.layout import Resid

POSITIVE_INFINITY_FLAG, NEGATIVE_INFINITY_FLAG = 2.0, 4.0
PUBLISHED_TEMPERATURE = 0.9
CLASSIFIER_CLIP_SIGMAS = 12.0


@dataclass(kw_only=True)
class TabPFNv2Config(ModelConfig):
    family = "tabpfn-v2"

    columns_per_token: int = 2


class TabPFNv2Embed(GridEmbed):
    def __init__(self, cfg: TabPFNv2Config) -> None:
        super().__init__(cfg, column_codes=True)
        self.group_size = cfg.columns_per_token
        self.features = nn.Linear(2 * cfg.columns_per_token, cfg.d_model, bias=False)
        self.position = nn.Linear(cfg.d_model // 4, cfg.d_model)
        self.label = nn.Linear(2, cfg.d_model)

    def group(self, columns: Sequence[Hashable]) -> Groups:
        return cells.adjacent_names(columns, self.group_size)

    def embed_features(self, inputs: Inputs) -> Resid:
        """From each group's standardised values, and its flags for non-finite cells."""
        weight, n_context = self.features.weight, inputs.n_context
        x = _varying_first(cells.adjacent_slots(cells.precise(inputs.x, weight), self.group_size))
        flags = (
            cells.NAN_FLAG * x.isnan()
            + POSITIVE_INFINITY_FLAG * x.isposinf()
            + NEGATIVE_INFINITY_FLAG * x.isneginf()
        )
        centred, variance = cells.centre(cells.impute(x, n_context), n_context)
        x = centred / (cells.deviation(variance, 1) + torch.finfo(x.dtype).eps)
        x = x.clamp(-cells.CELL_LIMIT, cells.CELL_LIMIT)
        values = torch.where(cells.varies(x), x * cells.group_gain(x), 0)
        return self.features(torch.cat([values, flags], dim=-1).to(weight))

    def embed_labels(self, inputs: Inputs) -> Float[Tensor, "batch row d_model"]:
        y = cells.precise(inputs.y_context, self.label.weight)
        labels = cells.flagged_labels(y, inputs.n_test)
        if self.cfg.task == "classification":
            # Each value becomes the number of distinct context labels below it.
            ordered = y.sort(dim=1).values
            distinct = F.pad(ordered.diff(dim=1) > 0, (1, 0), value=True).cumsum(dim=1)
            below = torch.searchsorted(ordered, labels[..., 0].contiguous())
            labels[..., 0] = F.pad(distinct, (1, 0)).gather(1, below)
        return self.label(labels.to(self.label.weight))


def _varying_first(x: cells.Slots) -> cells.Slots:
    """Zero the constant columns, and move them to the end of their group."""
    varies = cells.varies(x)
    order = (~varies).int().argsort(dim=-1, stable=True)
    return torch.where(varies, x, 0).gather(-1, order.expand_as(x))


ATTENTION_KEYS = fused_heads("_w_qkv", "_w_out")
BLOCK_KEYS = (
    *under("self_attn_between_features.", "feature_attn.", ATTENTION_KEYS),
    *under("self_attn_between_items.", "sample_attn.", ATTENTION_KEYS),
    *dense("mlp.linear1", "mlp.W_in"),
    *dense("mlp.linear2", "mlp.W_out"),
)


class TabPFNv2(Family[TabPFNv2Config]):
    config_class = TabPFNv2Config

    def embed(self, cfg: TabPFNv2Config) -> Embed:
        return TabPFNv2Embed(cfg)

    def block(self, cfg: TabPFNv2Config) -> Block:
        style = Style(cfg.d_model, post_norm=NormStyle())
        return Block(
            cfg.d_model,
            feature_attn=FeatureAttention(style, cfg.n_heads),
            sample_attn=SampleAttention(style, cfg.n_heads, test_reads="first head"),
            mlp=MLP(style, cfg.d_mlp),
        )

    def unembed(self, cfg: TabPFNv2Config) -> Unembed:
        return Unembed(
            cfg, two_layers(cfg.d_model, cfg.d_mlp, cfg.d_out), BarDistribution(cfg.d_out)
        )

    def recipe(self, cfg: TabPFNv2Config) -> scaling.Recipe:
        steps: list[scaling.Step] = [scaling.neutralise_single_values]
        if cfg.task == "classification":
            steps.append(partial(scaling.soft_clip, sigmas=CLASSIFIER_CLIP_SIGMAS))
        # The network standardises again, but in float32, which large offsets would not survive.
        return scaling.Recipe((*steps, scaling.standardise), scaling.standardise, reads_gaps=True)

    def recognises(self, checkpoint: Checkpoint) -> bool:
        # Version 2.5 has the same block keys, and an architecture name.
        return checkpoint.architecture in (None, "tabpfn_v2") and any(
            "self_attn_between_items._w_" in name for name in checkpoint.tensors
        )

    def read_config(self, checkpoint: Checkpoint, task: Task | None) -> TabPFNv2Config:
        """The fields that upstream reads, with its defaults. The rest are training settings."""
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

    def keys(self, cfg: TabPFNv2Config, stored: Sequence[str], ours: Sequence[str]) -> list[Key]:
        # The encoder's index counts the parameter-free steps that the file was trained with.
        encoders = filter(re.compile(r"encoder\.\d+\.layer\.weight").fullmatch, stored)
        keys = [Key(next(encoders, "encoder.5.layer.weight"), ["embed.features.weight"])]
        modules = {
            f"y_encoder.{2 if cfg.task == 'classification' else 1}.layer": "embed.label",
            "feature_positional_embedding_embeddings": "embed.position",
            "decoder_dict.standard": "unembed.decoder",
            "criterion": "unembed.readout",
        }
        keys.append(Key("criterion.losses_per_bucket", []))  # a training statistic
        for i in range(cfg.n_layers):
            keys += under(f"transformer_encoder.layers.{i}.", f"blocks.{i}.", BLOCK_KEYS)
        return keys + same_modules(modules, ours)
