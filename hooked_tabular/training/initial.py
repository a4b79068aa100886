"""The weights that training starts from."""

from dataclasses import replace

import torch
from torch import nn

from hooked_tabular.components.attention import Attention, FeatureAttention, SampleAttention
from hooked_tabular.components.block import ColumnBlock
from hooked_tabular.components.head_maps import LengthScale, Rotary
from hooked_tabular.components.mlp import MLP
from hooked_tabular.components.readouts import BarDistribution
from hooked_tabular.core.config import ModelConfig
from hooked_tabular.families.shared.base import Embed
from hooked_tabular.model import HookedTabularTransformer

TABICL_ROPE_BASE = 100_000
FEW_INPUTS = 16
"""Up to this many, an embedding's weights are drawn large, so that it dominates the stream."""


@torch.no_grad()
def initial_model(cfg: ModelConfig, seed: int) -> HookedTabularTransformer:
    """Random weights under which rows already attend to rows like them, which starts learning."""
    model = HookedTabularTransformer(replace(cfg, seed=seed))
    model.cfg.seed = cfg.seed
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed + 1)  # other numbers than those of the weights that are kept
        _start_embedding(model.embed)
        for module in model.modules():
            if isinstance(module, MLP):
                std = len(module.W_in) ** -0.5
                module.W_in.normal_(0, std)
                module.W_out.normal_(0, std / 8)
            elif isinstance(module, Attention):
                _start_attention(module, copies=len(model.stages) > 1)
            elif isinstance(module, ColumnBlock):
                module.inducing.normal_(0, 0.3)
            elif isinstance(module, Rotary) and cfg.family == "tabicl":
                n_pairs = len(module.frequencies)
                module.frequencies.copy_(TABICL_ROPE_BASE ** -(torch.arange(n_pairs) / n_pairs))
            elif isinstance(module, LengthScale):  # a factor of 1
                for layers, bias in ((module.base_mlp, 1), (module.query_mlp, 0)):
                    layers.get_parameter("2.weight").zero_()
                    layers.get_parameter("2.bias").fill_(bias)
            elif type(module) is BarDistribution:
                module.borders.copy_(torch.linspace(-2.2, 2.2, cfg.d_out + 1).sinh() * 1.35)
    return model


def _start_embedding(embed: Embed) -> None:
    for name, module in embed.named_children():
        if isinstance(module, nn.Linear) and (
            name == "position" or module.in_features <= FEW_INPUTS
        ):
            for weight in module.parameters():
                weight.normal_(0, 0.15 if name == "position" else 0.6)
    for name, weight in embed.named_parameters(recurse=False):
        if name in ("cls", "unknown_label"):
            weight.normal_(0, 0.6)


def _start_attention(attention: Attention, copies: bool) -> None:
    """With `copies`, a head writes what it read. Inducing points and CLS tokens need that."""
    std = attention.W_O.shape[-1] ** -0.5
    for weight in (attention.W_Q, attention.W_K, attention.W_V):
        weight.normal_(0, std)
    keys: torch.Tensor = attention.W_K
    if isinstance(attention, SampleAttention) and attention.test_reads == "first head":
        # Test rows read head 0, so every head starts near it.
        for weight in (attention.W_K, attention.W_V):
            weight.copy_(0.9 * weight[0] + 0.3 * weight.roll(1, dims=1))
        keys = attention.W_K[0]
    if not isinstance(attention, FeatureAttention):
        attention.W_Q.copy_(0.9 * keys + 0.4 * attention.W_Q)
    if copies:
        attention.W_O.copy_(0.5 * attention.W_V.mT)
    else:
        attention.W_O.normal_(0, std / 3)
