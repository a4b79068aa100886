"""Torch's modules, ported, compute what they did. What would not is refused."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_same, assert_sensitive, noise_like
from standins.weights import randomise
from torch import nn

from hooked_tabular import CustomConfig, HookedTabularTransformer, custom
from hooked_tabular.errors import InputError

D = 8
ROWS = CustomConfig(
    task="classification",
    n_layers=1,
    d_model=D,
    n_heads=2,
    d_head=4,
    d_mlp=12,
    d_out=3,
    sublayers=("sample_attn", "mlp"),
    columns_per_token=None,
    max_columns=5,
    decoder="linear",
    final_norm=False,
)


def outer():
    """Everything but the block, and the function that runs a block between them."""
    modules = nn.ModuleList([nn.Linear(5, D, bias=False), nn.Embedding(4, D), nn.Linear(D, 3)])
    cells, labels, head = randomise(modules)

    def run(block, inputs):
        y = F.pad(inputs.y_context.long(), (0, inputs.n_test), value=3)
        return head(block(cells(F.pad(inputs.x, (0, 2))) + labels(y))[:, inputs.n_context :])

    return run, {
        "embed.features": cells,
        "embed.label": labels.weight[:-1],
        "embed.unknown_label": labels.weight[-1],
        "unembed.decoder": head,
    }


def encoder_layer(heads=2, **options):
    options = {"norm_first": True, "activation": "gelu", "batch_first": True} | options
    return randomise(nn.TransformerEncoderLayer(D, heads, 12, **options)).eval()


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({}, {}),
        ({"norm_first": False, "activation": "relu"}, {"norm": "post", "activation": "relu"}),
        ({"bias": False, "layer_norm_eps": 0.1}, {"norm_eps": 0.1}),
        ({"bias": False, "activation": nn.SiLU()}, {"bias": False, "activation": "silu"}),
        ({"activation": lambda x: F.gelu(x, approximate="tanh")}, {"activation": "gelu_tanh"}),
    ],
)
def test_an_encoder_layer(table, theirs, ours):
    (run, parts), layer = outer(), encoder_layer(**theirs)
    model = custom.port(replace(ROWS, **ours), parts | {"blocks.0": layer})
    inputs = model.encode(table)
    hidden = (torch.arange(25) >= 20).expand(25, -1)
    assert_same(model(inputs), run(lambda h: layer(h, hidden), inputs), 1e-5)
    assert_sensitive(model, inputs)


@pytest.mark.parametrize("fused", [False, True])
def test_linears_with_wide_heads_a_gated_mlp_and_rms_norms(table, fused):
    sizes = [(D, 14)] * 3 + [(14, D), (D, 12), (D, 12), (12, D)]
    modules = nn.ModuleList([*(nn.Linear(*size) for size in sizes), nn.RMSNorm(D), nn.RMSNorm(D)])
    q, k, v, out, gate, up, down, first, second = randomise(modules)

    def block(h):
        heads = [f(first(h)).unflatten(-1, (2, 7)).transpose(1, 2) for f in (q, k, v)]
        z = F.scaled_dot_product_attention(heads[0], *(x[:, :, :20] for x in heads[1:]))
        h = h + out(z.transpose(1, 2).flatten(2))
        return h + down(F.silu(gate(second(h))) * up(second(h)))

    qkv = nn.Linear(D, 42)
    qkv.load_state_dict(
        {n: torch.cat([getattr(f, n) for f in (q, k, v)]) for n in qkv.state_dict()}
    )
    run, parts = outer()
    parts["blocks.0.sample_attn"] = first, [qkv] if fused else [q, k, v], out
    parts["blocks.0.mlp"] = second, gate, nn.SiLU(inplace=True), up, nn.Dropout(), down
    options = {"norm_kind": "rms", "norm_eps": torch.finfo().eps, "activation": "silu"}
    model = custom.port(replace(ROWS, d_head=7, gated_mlp=True, **options), parts)
    assert_same(model(table), run(block, model.encode(table)), 1e-5)


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({"blocks.0": encoder_layer(heads=4)}, {}, "blocks.0: The source has 4 heads"),
        ({"blocks.0": encoder_layer(norm_first=False)}, {}, "needs norm='post'"),
        ({"blocks.0": encoder_layer(activation="relu")}, {}, "activation is not"),
        ({"blocks.0": encoder_layer(layer_norm_eps=1e-6)}, {}, "norm_eps=1e-06"),
        ({}, {"bias": False}, "has a norm's bias, and the config has none"),
        ({}, {"norm_kind": "rms"}, "norm_kind='layer'"),
        ({}, {"d_mlp": 16}, r"W_in is \(8, 12\), and the config needs \(8, 16\)"),
        ({}, {"n_layers": 2}, "Nothing in parts gives 'blocks.1"),
        ({}, {"final_norm": True}, "Nothing in parts gives 'unembed.norm.weight'"),
        ({}, {"sublayers": ("mlp", "sample_attn")}, "is an attention and an MLP"),
        ({"block.0": nn.Identity()}, {}, "Nearest: 'blocks.0'"),
        ({"embed.label": nn.Embedding(4, D)}, {}, "one vector more"),
        ({"embed.features": nn.Conv1d(5, D, 1)}, {}, "Conv1d.* cannot be converted to Linear"),
        ({"embed.features": "cells"}, {}, "Expected a module"),
        ({"blocks.0.mlp": [nn.Linear(D, 12), nn.ReLU(), nn.Linear(12, D)]}, {}, "has ReLU"),
        ({"blocks.0.sample_attn": nn.MultiheadAttention(D, 2, add_bias_kv=True)}, {}, "bias_kv"),
        (
            {"unembed.decoder": [nn.Linear(D, 12), nn.ReLU(), nn.Linear(12, 3)]},
            {"decoder": "mlp"},
            "ReLU.* cannot be converted to GELU",
        ),
    ],
)
def test_what_would_not_carry_over_is_refused(changes, options, message):
    with pytest.raises(InputError, match=message):
        custom.port(replace(ROWS, **options), outer()[1] | {"blocks.0": encoder_layer()} | changes)


def test_convert_changes_one_part_or_nothing():
    model = HookedTabularTransformer(replace(ROWS, decoder="mlp"))
    before = model.weights_hash()
    with pytest.raises(InputError, match="W_out"):
        custom.convert(model.blocks[0].mlp, [nn.Linear(D, 12), nn.Linear(11, D)])
    assert model.weights_hash() == before
    first, last, x = nn.Linear(D, 12), nn.Linear(12, 3), noise_like(torch.empty(4, D))
    custom.convert(model.unembed.decoder, [first, last])
    assert model.unembed.decoder(x).equal(last(F.gelu(first(x))))
