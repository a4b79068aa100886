"""TabPFN v2: one token per row and pair of columns, in a post-norm stack."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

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
from hooked_tabular.core.config import ModelConfig, Task
from hooked_tabular.core.layout import Resid
from hooked_tabular.data import scaling
from hooked_tabular.data.inputs import Inputs
from hooked_tabular.errors import CheckpointError
from hooked_tabular.families.shared import cells, tabpfn
from hooked_tabular.families.shared.base import Checkpoint, Embed, Family, Groups, Reader
from hooked_tabular.families.shared.fields import Fields
from hooked_tabular.families.shared.grid import GridEmbed
from hooked_tabular.families.shared.keymap import Key, dense, fused_heads, same_modules, under


@dataclass(kw_only=True)
class TabPFNv2Config(ModelConfig):
    family = "tabpfn-v2"

    columns_per_token: int = 2
    column_transform: str | None = None
    """What the publisher's ensemble member does to each column, by the `tabpfn` package's name."""


Config = TypeVar("Config", bound=TabPFNv2Config)


class TabPFNv2Embed(GridEmbed):
    def __init__(self, cfg: ModelConfig, group_size: int, n_thinking: int = 0) -> None:
        super().__init__(cfg, column_codes=True, n_thinking=n_thinking)
        self.group_size = group_size
        self.features: nn.Module = nn.Linear(2 * group_size, cfg.d_model, bias=False)
        self.position = nn.Linear(cfg.d_model // 4, cfg.d_model)
        self.label = nn.Linear(2, cfg.d_model)

    def group(self, inputs: Inputs) -> Groups:
        return cells.adjacent_names(inputs.columns, self.group_size)

    def slots(self, x: Float[Tensor, "batch row column"]) -> cells.Slots:
        """In each group, the constant columns are zeroed and moved to the end."""
        x = cells.adjacent_slots(x, self.group_size)
        varies = cells.varies(x)
        order = (~varies).int().argsort(dim=-1, stable=True)
        return torch.where(varies, x, 0).gather(-1, order.expand_as(x))

    def embed_features(self, inputs: Inputs) -> Resid:
        """From each group's standardised values, and its flags for non-finite cells."""
        weight, n_context = self.label.weight, inputs.n_context
        raw = self.slots(cells.precise(inputs.x, weight))
        x = tabpfn.standardised(cells.impute(raw, n_context), n_context)
        values = torch.where(cells.varies(x), x * cells.group_gain(x), 0)
        return self.features(torch.cat([values, tabpfn.flags(raw)], dim=-1).to(weight))

    def embed_labels(self, inputs: Inputs) -> Float[Tensor, "batch row d_model"]:
        y = cells.precise(inputs.y_context, self.label.weight)
        if self.cfg.task == "classification":
            labels = self.class_codes(y, inputs)
        else:
            labels = cells.flagged_labels(y, inputs.n_test)
        return self.label(labels.to(self.label.weight))

    def class_codes(
        self, y: Float[Tensor, "batch context_row"], inputs: Inputs
    ) -> Float[Tensor, "batch row 2"]:
        """Each label, a test row's mean too, becomes the number of distinct ones below it."""
        labels, ordered = cells.flagged_labels(y, inputs.n_test), y.sort(dim=1).values
        distinct = F.pad(ordered.diff(dim=1) > 0, (1, 0), value=True).cumsum(dim=1)
        below = torch.searchsorted(ordered, labels[..., 0].contiguous())
        labels[..., 0] = F.pad(distinct, (1, 0)).gather(1, below)
        return labels


# The published files of versions 2 and 2.5 have the first names. Later files, and those that the
# publisher's package saves after fine-tuning, have the second.
OLD_ATTENTION_KEYS = fused_heads("_w_qkv", "_w_out")
OLD_BLOCK_KEYS = (
    *under("self_attn_between_features.", "feature_attn.", OLD_ATTENTION_KEYS),
    *under("self_attn_between_items.", "sample_attn.", OLD_ATTENTION_KEYS),
    *dense("mlp.linear1", "mlp.W_in"),
    *dense("mlp.linear2", "mlp.W_out"),
)
BLOCK_KEYS = (
    *tabpfn.attention_keys("per_sample_attention_between_features", "feature_attn"),
    *tabpfn.attention_keys("per_column_attention_between_cells", "sample_attn"),
    *tabpfn.mlp_keys("mlp", "mlp"),
)
NORMS = {"mha1": "feature_attn", "mha2": "sample_attn", "mlp": "mlp"}
RETIRED_SWITCHES = {
    "feature_positional_embedding": "subspace",
    "multiquery_item_attention": False,
    "multiquery_item_attention_for_test_set": True,
    "nan_handling_enabled": True,
    "nan_handling_y_encoder": True,
    "normalize_by_used_features": True,
    "normalize_on_train_only": True,
    "normalize_to_ranking": False,
    "normalize_x": True,
    "remove_empty_features": True,
    "remove_outliers": False,
    "use_separate_decoder": False,
}
"""What earlier releases of the publisher's package read, with the value that it now assumes."""


class TabPFNv2Line(Family[Config], Reader[Config]):
    """Versions 2, 2.5 and 2.6."""

    def norm(self, cfg: Config) -> NormStyle:
        return NormStyle()

    def block(self, cfg: Config, layer: int) -> Block:
        style = Style(cfg.d_model, post_norm=self.norm(cfg), d_head=cfg.d_head)
        return Block(
            cfg.d_model,
            feature_attn=FeatureAttention(style, cfg.n_heads),
            sample_attn=SampleAttention(style, cfg.n_heads, test_reads="first head"),
            mlp=MLP(style, cfg.d_mlp),
        )

    def unembed(self, cfg: Config) -> Unembed:
        return Unembed(
            cfg, two_layers(cfg.d_model, cfg.d_mlp, cfg.d_out), BarDistribution(cfg.d_out)
        )

    def read_sizes(self, checkpoint: Checkpoint, widening: int, **defaults: int) -> dict[str, Any]:
        """The fields that upstream reads, with its defaults. The rest are training settings."""
        Fields(checkpoint.config).fix(**RETIRED_SWITCHES)
        config = {"emsize": 192, **defaults, **checkpoint.config}
        n_classes = config.get("max_num_classes", -1)
        d_out = n_classes or config.get("num_buckets", -1)
        if d_out < 2:
            raise CheckpointError("its config gives neither max_num_classes nor num_buckets")
        return {
            "task": "classification" if n_classes else "regression",
            "n_layers": config["nlayers"],
            "d_model": config["emsize"],
            "n_heads": config["nhead"],
            "d_head": config["emsize"] // config["nhead"],
            "d_mlp": widening * config["emsize"],
            "d_out": d_out,
            "columns_per_token": config["features_per_group"],
        }

    def keys(self, cfg: Config, stored: Sequence[str], ours: Sequence[str]) -> list[Key]:
        old = any(name.startswith("transformer_encoder.") for name in stored)
        modules = {
            "feature_positional_embedding_embeddings": "embed.position",
            "decoder_dict.standard" if old else "output_projection": "unembed.decoder",
            "criterion": "unembed.readout",
        }
        if old:
            # An encoder's index counts the parameter-free steps that the file was trained with.
            found = map(re.compile(r"encoder\.\d+\.(layer|mlp)").match, stored)
            modules[next((m[0] for m in found if m), "encoder.5.layer")] = "embed.features"
            modules[f"y_encoder.{2 if cfg.task == 'classification' else 1}.layer"] = "embed.label"
        else:
            modules |= {"feature_group_embedder": "embed.features"}
            modules |= {"target_embedder": "embed.label"}
        keys = [Key("criterion.losses_per_bucket", [])]  # a training statistic
        if "embed.thinking" in ours:
            name = "tokens.row_token_values" if old else "rows.row_token_values_TE"
            keys.append(Key(f"add_thinking_{name}", ["embed.thinking"]))
        for i in range(cfg.n_layers):
            block = f"blocks.{i}."
            source = f"transformer_encoder.layers.{i}." if old else block
            keys += under(source, block, OLD_BLOCK_KEYS if old else BLOCK_KEYS)
            modules |= {f"{block}layernorm_{n}": f"{block}{s}.post_norm" for n, s in NORMS.items()}
        return keys + same_modules(modules, ours)


class TabPFNv2(TabPFNv2Line[TabPFNv2Config]):
    config_class = TabPFNv2Config

    def embed(self, cfg: TabPFNv2Config) -> Embed:
        return TabPFNv2Embed(cfg, cfg.columns_per_token)

    def recipe(self, cfg: TabPFNv2Config) -> scaling.Recipe:
        return tabpfn.recipe(cfg.task, "auto", cfg.column_transform)

    def recognises(self, checkpoint: Checkpoint) -> bool:
        # The published files of this version have no architecture name.
        return checkpoint.architecture == "tabpfn_v2" or (
            checkpoint.architecture is None
            and any("self_attn_between_items._w_" in name for name in checkpoint.tensors)
        )

    def read_config(self, checkpoint: Checkpoint, task: Task | None) -> TabPFNv2Config:
        sizes = self.read_sizes(checkpoint, 4, nlayers=12, nhead=6, features_per_group=2)
        return TabPFNv2Config(
            temperature=tabpfn.TEMPERATURE,
            seed=checkpoint.config.get("seed", 0),
            column_transform=tabpfn.column_transform(checkpoint, sizes["task"], "2"),
            **sizes,
        )
