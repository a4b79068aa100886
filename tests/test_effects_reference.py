"""`causal_effects` against a slow reference: plain torch hooks on upstream's module, one full
pass for each intervention."""

from contextlib import ExitStack
from itertools import product

import numpy as np
import pytest
import torch
from helpers import assert_same, make_table

from hooked_tabular import ablations
from hooked_tabular.effects import causal_effects
from hooked_tabular.upstream.tabpfn import TabPFNReference

SUBLAYERS = {
    "feature_attn": "per_sample_attention_between_features",
    "sample_attn": "per_column_attention_between_cells",
    "mlp": "mlp",
}


class Slow:
    """Sites are ("write", layer), ("out", layer, sublayer) and ("z", layer, sublayer)."""

    def __init__(self, path, model):
        self.reference, self.cfg = TabPFNReference(path, model.cfg), model.cfg

    def run(self, inputs, given):
        """The output, and every site's value as [batch, row, token, width]."""
        seen, n_rows = {}, inputs.x.shape[1]

        def visit(site, x):
            by_column = site[-1] == "sample_attn"
            grid = x.reshape(1, -1, n_rows, x.shape[-1]).transpose(1, 2) if by_column else x
            seen[site] = grid = given.get(site, grid.reshape(1, n_rows, -1, x.shape[-1])).clone()
            return (grid.transpose(1, 2) if by_column else grid).reshape(x.shape).clone()

        def on_output(site):
            return lambda m, args, out: (
                (visit(site, out[0]), None) if isinstance(out, tuple) else visit(site, out)
            )

        with ExitStack() as stack:
            for i, block in enumerate(self.reference.module.blocks):

                def before(m, args, i=i):
                    seen["input", i] = args[0][0].clone()

                def after(m, args, out, i=i):
                    return seen["input", i] + visit(("write", i), out[0] - seen["input", i]), None

                stack.enter_context(block.register_forward_pre_hook(before))
                stack.enter_context(block.register_forward_hook(after))
                for name, theirs in SUBLAYERS.items():
                    module = block.get_submodule(theirs)
                    stack.enter_context(module.register_forward_hook(on_output(("out", i, name))))
                    if name != "mlp":
                        stack.enter_context(
                            module.out_projection.register_forward_pre_hook(
                                lambda m, args, site=("z", i, name): visit(site, args[0])
                            )
                        )
            return self.reference.run(inputs)[0][0], seen

    def score(self, inputs, given):
        output, truth = self.run(inputs, given)[0], inputs.y_test[0]
        if self.cfg.task == "regression":
            return np.median(-((self.reference.criterion.mean(output) - truth) ** 2))
        classes = range(int(inputs.y_context.max()) + 1)
        rows = zip(output.tolist(), truth.tolist(), strict=True)
        return np.median([z[y] - max(z[c] for c in classes if c != y) for z, y in rows])


def replacement(ablation, source, layouts, draw):
    if isinstance(ablation, ablations.Zero):
        return torch.zeros_like(source)
    if isinstance(ablation, ablations.Mean):
        parts = source.split([layouts[1].n_context, layouts[1].n_test], dim=1)
        return torch.cat([part.mean(dim=1, keepdim=True).expand_as(part) for part in parts], dim=1)
    return ablation.replacement(source, *layouts, draw)  # the draw itself is tested on its own


CASES = [
    *product(["layer", "sublayer", "head"], ["zero", "mean", "resample"], [3], ["sublayers"]),
    *product(["layer", "head"], ["resample"], [2, 0], ["sublayers"]),
    *product(["layer"], ["zero", "resample"], [2], ["layers"]),
]


@pytest.mark.parametrize(("unit", "kind", "n_classes", "freeze"), CASES)
def test_effects_equal_the_slow_reference(tiny, tiny_path, unit, kind, n_classes, freeze):
    task = "classification" if n_classes else "regression"
    model = tiny(task=task)
    slow = Slow(tiny_path(task=task), model)
    inputs = model.encode(make_table(n_test=6, n_classes=n_classes))
    donors = [model.encode(make_table(15 + i, 4, 5 - 3 * i, n_classes, seed=i + 1)) for i in (0, 1)]
    ablation = {"zero": ablations.Zero(), "mean": ablations.Mean()}.get(kind)
    sources = [inputs] if ablation else donors
    ablation = ablation or ablations.Resample(donors, seed=3)
    result = causal_effects(model, inputs, ablation, unit, kinds=("te", "de", "ie"), freeze=freeze)

    clean_score, (_, clean) = slow.score(inputs, {}), slow.run(inputs, {})
    assert_same(result["clean"].item(), clean_score)
    layers, names = range(model.cfg.n_layers), list(SUBLAYERS)
    within = {"layer": [()], "sublayer": product(range(3)), "head": product(range(2), range(3))}
    for index, layer, (d, source) in product(within[unit], layers, enumerate(sources)):
        site = (
            {"layer": "write", "sublayer": "out", "head": "z"}[unit],
            layer,
            *(names[i] for i in index[:1]),
        )
        width = slice(index[1] * 8, index[1] * 8 + 8) if unit == "head" else slice(None)
        layouts = [model.layouts(t)["blocks"] for t in (source, inputs)]
        ablated = clean[site].clone()
        vectors = slow.run(source, {})[1][site][..., width]
        ablated[..., width] = replacement(ablation, vectors, layouts, (d, layer, *index))

        position = (layer, index[0] if index else len(names))
        later = [("out", i, n) for i in layers for j, n in enumerate(names) if (i, j) > position]
        if freeze == "layers":
            later = [("write", i) for i in layers if i > layer]
        reacted = slow.run(inputs, {site: ablated})[1]
        runs = {
            "te": {site: ablated},
            "de": {site: ablated} | {s: clean[s] for s in later},
            "ie": {s: reacted[s] for s in later},
        }
        at = (layer, *index, d) if kind == "resample" else (layer, *index)
        for name, given in runs.items():
            assert_same(result[name].values[at], clean_score - slow.score(inputs, given))
    assert (result["ce"] == result["de"] - result["te"]).all()
    assert all(abs(result[name]).max() > 0.01 for name in ("te", "de", "ie", "ce"))
