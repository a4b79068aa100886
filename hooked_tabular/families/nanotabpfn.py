"""nanoTabPFN, as TFM-Playground trains it: one token for each cell, in a post-norm stack."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from hooked_tabular.core.config import Task
from hooked_tabular.data import scaling
from hooked_tabular.errors import CheckpointError
from hooked_tabular.families.custom import DEVIATION_EPS, SUBLAYERS, CustomConfig, CustomFamily
from hooked_tabular.families.shared.base import Checkpoint, Reader
from hooked_tabular.families.shared.fields import Fields
from hooked_tabular.families.shared.keymap import (
    TORCH_ATTENTION_KEYS,
    Key,
    dense,
    same_modules,
    under,
)

BUCKET_EDGES = "bucket_edges"
"""The name under which a regressor's second file joins the tensors of its first."""


@dataclass(kw_only=True)
class NanoTabPFNConfig(CustomConfig):
    family = "nanotabpfn"


class NanoTabPFN(CustomFamily[NanoTabPFNConfig], Reader[NanoTabPFNConfig]):
    config_class = NanoTabPFNConfig

    def recipe(self, cfg: NanoTabPFNConfig) -> scaling.Recipe:
        # The network standardises again, but in float32, which large offsets would not survive.
        target = partial(scaling.standardise_sample, eps=DEVIATION_EPS)
        return scaling.Recipe((scaling.impute_mean, scaling.standardise), target)

    def recognises(self, checkpoint: Checkpoint) -> bool:
        return "feature_encoder.linear_layer.weight" in checkpoint.tensors

    def read_config(self, checkpoint: Checkpoint, task: Task | None) -> NanoTabPFNConfig:
        if task is None:
            raise CheckpointError(
                "a nanoTabPFN file does not say what it was trained for, so pass "
                'task="classification" or "regression"'
            )
        fields = Fields(checkpoint.config)
        d_model, n_heads = fields.take("embedding_size"), fields.take("num_attention_heads")
        cfg = NanoTabPFNConfig(
            task=task,
            n_layers=fields.take("num_layers"),
            d_model=d_model,
            n_heads=n_heads,
            d_head=d_model // n_heads,
            d_mlp=fields.take("mlp_hidden_size"),
            d_out=fields.take("num_outputs"),
            norm="post",
            standardise_cells=True,
            label_input="value",
            test_label="mean",
        )
        fields.finish()
        return cfg

    def keys(self, cfg: NanoTabPFNConfig, stored: Sequence[str], ours: Sequence[str]) -> list[Key]:
        # Files from before April 2026 have their blocks one level down, and the shorter name.
        nested = any(name.startswith("transformer_encoder.") for name in stored)
        stack = "transformer_encoder.transformer_blocks" if nested else "transformer_blocks"
        short = any(".self_attn_between_" in name for name in stored)
        between = "self_attn_between" if short else "self_attention_between"
        block_keys = (
            *under(f"{between}_features.", "feature_attn.", TORCH_ATTENTION_KEYS),
            *under(f"{between}_datapoints.", "sample_attn.", TORCH_ATTENTION_KEYS),
            *dense("linear1", "mlp.W_in", "mlp.b_in"),
            *dense("linear2", "mlp.W_out", "mlp.b_out"),
        )
        modules = {
            "feature_encoder.linear_layer": "embed.features",
            "target_encoder.linear_layer": "embed.label",
            "decoder.linear1": "unembed.decoder.0",
            "decoder.linear2": "unembed.decoder.2",
        }
        keys = [Key(BUCKET_EDGES, [name]) for name in ours if name == "unembed.readout.borders"]
        for i in range(cfg.n_layers):
            keys += under(f"{stack}.{i}.", f"blocks.{i}.", block_keys)
            for number, sublayer in enumerate(SUBLAYERS, start=1):
                modules[f"{stack}.{i}.norm{number}"] = f"blocks.{i}.{sublayer}.post_norm"
        return keys + same_modules(modules, ours)
