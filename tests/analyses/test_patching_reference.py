"""Every sweep against a slow loop of plain hooks on the publisher's own module."""

from itertools import product

import numpy as np
import pytest
import torch
from helpers import CLEARLY, assert_same, make_table
from slow import fixed, slow_for

from hooked_tabular import patching

N_CONTEXT = 8


class Loop:
    def __init__(self, model):
        self.model, self.slow = model, slow_for(model)
        self.clean = model.encode(make_table(N_CONTEXT, 3, n_classes=2))
        self.corrupt = model.encode(make_table(N_CONTEXT, 3, n_classes=2, seed=1), like=self.clean)

    def score(self, inputs, edits=None):
        return self.slow.scores(inputs, self.clean.y_test[0], edits).mean()

    def mask(self, site, like, cell, test_rows_only=False):
        mask, index = torch.zeros_like(like, dtype=torch.bool), [slice(None)] * 3
        for dimension, i in cell.items():
            if dimension == "head":
                size = self.model.hook_dict[site].sizes["d_head"]
                index[2] = slice(i * size, (i + 1) * size)
            else:
                index[{"row": 0, "token": 1, "neuron": 2}[dimension]] = i
        mask[tuple(index)] = True
        mask[: -3 * test_rows_only] = False
        return mask


def cells(result, site):
    """Each cell of a result, with its full site name and its place within the site."""
    stage, _, within = site.partition(".") if "blocks" in site else ("blocks", "", site)
    for index in product(*map(range, result.shape)):
        cell = dict(zip(result.dims, index, strict=True))
        yield index, f"{stage}.{cell.pop('layer')}.{within}", cell


SWEEPS = [
    ("tabpfn-v2", "sample_attn.hook_z", ("layer", "head"), None, "restore"),
    ("tabpfn-v2", "feature_attn.hook_z", ("head", "layer", "token"), "test", "corrupt"),
    ("tabpfn-v2", "hook_write", ("layer", "row"), None, "restore"),
    ("tabpfn-v2", "mlp.hook_post", ("layer", "neuron"), None, "restore"),
    ("tabpfn-v2.6", "hook_write", ("layer", "row"), None, "restore"),
    ("tabpfn-v2.5", "sample_attn.hook_z", ("layer", "head"), "test", "restore"),
    ("tabpfn-v3", "sample_attn.hook_z", ("layer", "head"), "test", "corrupt"),
    ("limix-2m", "sample_attn.hook_z", ("layer", "head"), "test", "restore"),
    ("limix-16m", "feature_attn2.hook_z", ("layer", "head", "token"), None, "corrupt"),
    ("mitra", "sample_attn.hook_z", ("layer", "head", "token"), "test", "restore"),
    ("mitra", "hook_write", ("layer", "row"), None, "corrupt"),
    ("tabicl-v1", "hook_write", ("layer", "row"), None, "restore"),
    ("tabicl-v2", "sample_attn.hook_z", ("layer", "head"), "test", "corrupt"),
    ("tabfm", "sample_attn.hook_z", ("layer", "head"), "test", "restore"),
    ("tabfm", "column_blocks.sample_attn.hook_z", ("layer", "head", "token"), None, "corrupt"),
    ("tabfm", "row_blocks2.mlp.hook_out", ("layer", "token"), None, "restore"),
    ("tabpfn-v1", "hook_write", ("layer", "row"), None, "restore"),
    ("tabdpt-1.3", "sample_attn.hook_z", ("layer", "head"), "test", "corrupt"),
    ("kumo", "row_blocks.mlp.hook_out", ("layer", "token"), None, "restore"),
    ("kumo", "column_blocks2.sample_attn.hook_z", ("layer", "token"), None, "corrupt"),
]


@pytest.mark.parametrize(("family", "site", "by", "rows", "direction"), SWEEPS)
def test_activation_patching(tiny, family, site, by, rows, direction):
    loop = Loop(tiny(family))
    runs = (loop.clean, loop.corrupt)
    result = patching.activation_patch(loop.model, *runs, site, by, rows=rows, direction=direction)
    source, base = runs if direction == "restore" else runs[::-1]
    values, before, expected = loop.slow.run(source)[1], loop.score(base), np.empty(result.shape)
    for index, name, cell in cells(result, site):
        mask = loop.mask(name, values[name], cell, rows == "test")
        edit = {name: lambda x, mask=mask, name=name: torch.where(mask, values[name], x)}
        expected[index] = loop.score(base, edit) - before
    assert result.dims == by
    assert_same(result, expected, 1e-5)
    assert abs(expected).max() > CLEARLY


@pytest.mark.parametrize(("family", "site", "by", "rows", "direction"), SWEEPS[:3] + SWEEPS[4:])
def test_attribution_patching(tiny, family, site, by, rows, direction):
    """The slope of upstream's score as a little of the source is mixed in."""
    loop = Loop(tiny(family))
    runs = (loop.clean, loop.corrupt)
    result = patching.attribution_patch(loop.model, *runs, site, by, rows=rows, direction=direction)
    source, base = runs if direction == "restore" else runs[::-1]
    values, expected = loop.slow.run(source)[1], np.empty(result.shape)
    for index, name, cell in cells(result, site):
        mask = loop.mask(name, values[name], cell, rows == "test")
        up, down = (
            loop.score(base, {name: lambda x, w=step * mask, to=values[name]: x + w * (to - x)})
            for step in (0.01, -0.01)
        )
        expected[index] = (up - down) / 0.02
    assert_same(result, expected)
    assert abs(expected).max() > CLEARLY


@pytest.mark.parametrize(
    ("family", "sender", "by", "receiver", "head"),
    [
        ("tabpfn-v2", "sample_attn.hook_z", ("layer", "head"), "unembed.hook_in", None),
        ("tabpfn-v2", "hook_write", ("layer",), "unembed.hook_in", None),
        ("tabpfn-v2", "hook_write", ("layer",), "blocks.2.feature_attn.hook_v", 0),
        ("tabpfn-v2", "feature_attn.hook_z", ("layer", "head"), "blocks.1.sample_attn.hook_q", 2),
        ("tabpfn-v2", "mlp.hook_out", ("layer", "token"), "blocks.2.mlp.hook_in", None),
        ("tabpfn-v2.5", "sample_attn.hook_z", ("layer", "head"), "unembed.hook_in", None),
        ("tabpfn-v2.6", "hook_write", ("layer", "row"), "blocks.2.sample_attn.hook_q", 0),
        ("tabpfn-v3", "hook_write", ("layer", "row"), "unembed.hook_in", None),
        ("tabpfn-v3.5", "sample_attn.hook_z", ("layer", "head"), "unembed.hook_in", None),
        ("tabpfn-v3.5", "sample_attn.hook_z", ("layer", "head"), "blocks.1.mlp.hook_in", None),
        ("limix-2m", "sample_attn.hook_z", ("layer", "head"), "unembed.hook_in", None),
        ("limix-16m", "mlp2.hook_out", ("layer", "token"), "blocks.2.mlp3.hook_in", None),
        ("mitra", "feature_attn.hook_z", ("layer", "head"), "unembed.hook_in", None),
        ("mitra", "hook_write", ("layer", "token"), "blocks.2.sample_attn.hook_q", 1),
        ("tabicl-v2", "sample_attn.hook_z", ("layer", "head"), "unembed.hook_in", None),
        ("tabicl-v2", "sample_attn.hook_z", ("layer", "head"), "blocks.1.mlp.hook_in", None),
        ("tabfm", "sample_attn.hook_z", ("layer", "head"), "unembed.hook_in", None),
        ("tabfm", "mlp.hook_out", ("layer",), "blocks.2.sample_attn.hook_q", 1),
        ("tabfm", "sample_attn.hook_z", ("layer", "head"), "blocks.1.mlp.hook_in", None),
        ("tabdpt-1.3", "sample_attn.hook_z", ("layer", "head"), "blocks.1.mlp.hook_in", None),
    ],
)
def test_path_patching(tiny, family, sender, by, receiver, head):
    loop = Loop(tiny(family))
    result = patching.path_patch(loop.model, loop.clean, loop.corrupt, sender, receiver, by, head)
    clean, corrupt = loop.slow.run(loop.clean)[1], loop.slow.run(loop.corrupt)[1]
    before, expected = loop.score(loop.corrupt), np.empty(result.shape)
    for index, name, cell in cells(result, sender):
        own = name.rpartition(".")[0] + ".hook_out"
        held = {
            s: x
            for s, x in corrupt.items()
            if s.startswith("blocks") and s.endswith("_out") and s != own
        }
        patched = torch.where(loop.mask(name, clean[name], cell), clean[name], corrupt[name])
        edits = fixed(held | {name: patched})
        if not receiver.startswith("unembed"):
            received = loop.slow.run(loop.corrupt, edits)[1][receiver]
            mask = loop.mask(receiver, received, {} if head is None else {"head": head})
            edits = fixed({receiver: torch.where(mask, received, corrupt[receiver])})
        expected[index] = loop.score(loop.corrupt, edits) - before
    assert_same(result, expected, 1e-5)
    assert abs(expected).max() > 1e-4
