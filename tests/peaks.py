"""Each analysis in its most demanding ordinary use, and what it says that it needs."""

from contextlib import ExitStack
from unittest.mock import patch

from hooked_tabular import (
    ablations,
    activations,
    attention,
    attribution,
    effects,
    interventions,
    lens,
    patching,
)
from hooked_tabular.system import memory

HEADS, PATTERN = "sample_attn.hook_z", "sample_attn.hook_pattern"
BY = "layer", "head"


def with_gradients(names):
    def analysis(model, clean, corrupt):
        output, cache = model.run_with_cache(clean, names, incl_bwd=True)
        output.sum().backward()
        return cache["pattern_grad", 1, "sample_attn"]

    return analysis


ANALYSES = {
    "forward pass": lambda m, a, b: m(a),
    "hook on neurons": lambda m, a, b: m.run_with_hooks(
        a, [("mlp.hook_post", interventions.scale(2))]
    ),
    "hook on patterns": lambda m, a, b: m.run_with_hooks(
        a, [(PATTERN, interventions.force_pattern())]
    ),
    "cache": lambda m, a, b: m.run_with_cache(a)[0],
    "cache of patterns": lambda m, a, b: m.run_with_cache(a, PATTERN)[0],
    "replayed pattern": lambda m, a, b: m.run_with_cache(a)[1]["pattern", 1, "sample_attn"],
    "patterns with gradients": with_gradients(PATTERN),
    "replayed gradient": with_gradients(None),
    "effects of layers": lambda m, a, b: effects.causal_effects(
        m, a, ablations.Resample([b, b]), kinds=("te", "de", "ie")
    )["te"],
    "effects of heads": lambda m, a, b: effects.causal_effects(
        m, a, ablations.Mean(), "head", layers=[0]
    )["te"],
    "patching heads": lambda m, a, b: patching.activation_patch(m, a, b, HEADS, BY),
    "patching test rows": lambda m, a, b: patching.activation_patch(
        m, a, b, "hook_resid_pre", "row", rows="test", layers=[0]
    ),
    "patching patterns": lambda m, a, b: patching.activation_patch(
        m, a, b, PATTERN, BY, layers=[1]
    ),
    "patching the embedding": lambda m, a, b: patching.activation_patch(
        m, a, b, "embed.hook_features", "role"
    ),
    "path patching": lambda m, a, b: patching.path_patch(
        m, a, b, "mlp.hook_out", ("q", -1, "sample_attn")
    ),
    "attribution patching": lambda m, a, b: patching.attribution_patch(m, a, b, HEADS, BY),
    "attribution on patterns": lambda m, a, b: patching.attribution_patch(m, a, b, PATTERN, BY),
    "integrated attribution": lambda m, a, b: patching.attribution_patch(
        m, a, b, HEADS, BY, layers=[0], steps=2
    ),
    "a regressor's lens": lambda m, a, b: m.decode(lens.logit_lens(m, a), a),
    "direct attribution": lambda m, a, b: attribution.direct_attribution(m, a, "head"),
    "attended rows": lambda m, a, b: attention.attended_rows(m, a),
    "entropy": lambda m, a, b: attention.entropy(m, a),
    "collecting": lambda m, a, b: activations.collect(m, a, "mlp.hook_post", None, None)[
        "blocks.0.mlp.hook_post"
    ],
}


class Estimates(ExitStack):
    """The largest need that any check states while it is open."""

    largest = 0

    def __enter__(self):
        require = memory.Budget.require

        def recording(budget, n_bytes, *arguments):
            self.largest = max(self.largest, budget.reserved + n_bytes)
            require(budget, n_bytes, *arguments)

        self.enter_context(patch.object(memory.Budget, "require", recording))
        self.enter_context(patch.object(memory, "ALWAYS_FITS", 0))
        return self
