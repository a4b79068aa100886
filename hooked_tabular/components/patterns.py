"""Parts of an attention pattern, rebuilt from a run's queries and keys."""

from collections.abc import Iterator

from einops import einsum
from jaxtyping import Float
from torch import Tensor

from hooked_tabular.components.attention import Attention, SampleAttention
from hooked_tabular.core.layout import Layout
from hooked_tabular.core.run import Run, Values

Pattern = Float[Tensor, "head row key"]
"""What the chosen rows attend to, from one token position."""


def sources(sublayer: Attention, run: Run) -> list[str]:
    """The points that give the pattern, in running order: itself only if it may be edited."""
    editable = (sublayer.hook_pattern.name, sublayer.hook_attn_scores.name)
    if "anything" in sublayer.mixes or any(name in run.fwd_hooks for name in editable):
        return [sublayer.hook_pattern.name]
    test_keys = [sublayer.hook_k_test.name] if isinstance(sublayer, SampleAttention) else []
    return [sublayer.hook_q.name, sublayer.hook_k.name, *test_keys]


def rebuilt(
    sublayer: Attention,
    seen: Values,
    layout: Layout,
    rows: Tensor,
    tokens: list[int],
) -> Iterator[Pattern]:
    """One for each token, given the values of `sources` in a table without its batch axis."""
    across_rows = isinstance(sublayer, SampleAttention)
    not_test = (rows < layout.n_keys).nonzero()[:, 0]
    for token in tokens:
        if sublayer.hook_pattern.name in seen:
            whole = seen[sublayer.hook_pattern.name].float()
            yield whole[token][:, rows] if across_rows else whole[rows, :, token].transpose(0, 1)
            continue
        q, k = seen[sublayer.hook_q.name][rows, token], seen[sublayer.hook_k.name]
        if isinstance(sublayer, SampleAttention):
            product = "row head d, key head d -> head row key"
            scores = einsum(q, seen[sublayer.hook_k_test.name][:, token], product)
            if len(not_test):
                scores[:, not_test] = einsum(q[not_test], k[:, token], product)
        else:
            scores = einsum(q, k[rows], "row head d, row key head d -> head row key")
        yield scores.float().softmax(dim=-1)
