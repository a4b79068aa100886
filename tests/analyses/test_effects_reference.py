"""`causal_effects` against a slow reference: plain torch hooks on upstream's module, one full
pass for each intervention."""

from itertools import product

import numpy as np
import pytest
import torch
from helpers import assert_same, make_table
from slow import fixed, slow_for

from hooked_tabular import ablations
from hooked_tabular.effects import causal_effects


def replacement(ablation, source, layouts, draw):
    if isinstance(ablation, ablations.Zero):
        return torch.zeros_like(source)
    if isinstance(ablation, ablations.Mean):
        sizes = [layouts[1].n_thinking, layouts[1].n_context, layouts[1].n_test]
        parts = source.split(sizes, dim=1)
        return torch.cat([part.mean(dim=1, keepdim=True).expand_as(part) for part in parts], dim=1)
    return ablation.replacement(source, *layouts, draw)  # the draw itself is tested on its own


CASES = [
    *product(["layer", "sublayer", "head"], ["zero", "mean", "resample"], [3], ["sublayers"]),
    *product(["layer", "head"], ["resample"], [2, 0], ["sublayers"]),
    *product(["layer"], ["zero", "resample"], [2], ["layers"]),
]
CASES = [("tabpfn-v2", *case) for case in CASES]
CASES += product(
    ["tabpfn-v2.5", "tabpfn-v3", "tabpfn-v3.5"],  # thinking rows, and the head that attends
    ["layer", "head"],
    ["zero", "resample"],
    [3],
    ["sublayers"],
)
CASES.append(("tabpfn-v2.6", "layer", "mean", 3, "sublayers"))
for other in ("limix-2m", "limix-16m", "mitra", "tabicl-v2"):
    CASES += [
        (other, "layer", "resample", 3, "layers"),
        (other, "sublayer", "mean", 2, "sublayers"),
        (other, "head", "zero", 3, "sublayers"),
    ]


@pytest.mark.parametrize(("family", "unit", "kind", "n_classes", "freeze"), CASES)
def test_effects_equal_the_slow_reference(tiny, family, unit, kind, n_classes, freeze):
    model = tiny(family, task="classification" if n_classes else "regression")
    slow = slow_for(model)
    inputs = model.encode(make_table(n_test=6, n_classes=n_classes))
    donors = [model.encode(make_table(15 + i, 4, 5 - 3 * i, n_classes, seed=i + 1)) for i in (0, 1)]
    ablation = {"zero": ablations.Zero(), "mean": ablations.Mean()}.get(kind)
    sources = [inputs] if ablation else donors
    ablation = ablation or ablations.Resample(donors, seed=3)
    result = causal_effects(model, inputs, ablation, unit, kinds=("te", "de", "ie"), freeze=freeze)

    def score(given):
        return np.median(slow.scores(inputs, inputs.y_test[0], fixed(given)))

    clean_score, (_, clean) = score({}), slow.run(inputs)
    assert_same(result["clean"].item(), clean_score)
    layers, names = range(model.cfg.n_layers), list(model.blocks[0].sublayers)
    units = [name for name in names if unit != "head" or "attn" in name]
    heads, d_head = product(range(len(units)), range(model.cfg.n_heads)), model.cfg.d_head
    within = {"layer": [()], "sublayer": product(range(len(names))), "head": heads}
    hook = {"layer": "hook_write", "sublayer": "hook_out", "head": "hook_z"}[unit]
    for index, layer, (d, source) in product(within[unit], layers, enumerate(sources)):
        site = ".".join([f"blocks.{layer}", *(units[i] for i in index[:1]), hook])
        width = slice(index[1] * d_head, (index[1] + 1) * d_head) if unit == "head" else slice(None)
        layouts = [model.layouts(t)["blocks"] for t in (source, inputs)]
        ablated = clean[site].clone()
        vectors = slow.run(source)[1][site][None, ..., width]
        ablated[..., width] = replacement(ablation, vectors, layouts, (d, layer, *index))[0]

        position = (layer, names.index(units[index[0]]) if index else len(names))
        later = [
            f"blocks.{i}.{n}.hook_out"
            for i in layers
            for j, n in enumerate(names)
            if (i, j) > position
        ]
        if freeze == "layers":
            later = [f"blocks.{i}.hook_write" for i in layers if i > layer]
        reacted = slow.run(inputs, fixed({site: ablated}))[1]
        runs = {
            "te": {site: ablated},
            "de": {site: ablated} | {s: clean[s] for s in later},
            "ie": {s: reacted[s] for s in later},
        }
        at = (layer, *index, d) if kind == "resample" else (layer, *index)
        for name, given in runs.items():
            assert_same(result[name].values[at], clean_score - score(given))
    assert (result["ce"] == result["de"] - result["te"]).all()
    assert all(abs(result[name]).max() > 0.01 for name in ("te", "de", "ie", "ce"))
