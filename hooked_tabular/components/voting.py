"""A classifier's head that has no unembedding: test rows attend to the context's labels."""

from typing import Any

import torch.nn.functional as F
from einops import einsum, rearrange
from torch import nn

from hooked_tabular.components.head_maps import HeadMap
from hooked_tabular.components.kernels import ROW_AXIS, Heads, fused_attention, with_key_bias
from hooked_tabular.components.norm import NormStyle
from hooked_tabular.components.unembed import Output, Read, Unembed
from hooked_tabular.core.config import ModelConfig
from hooked_tabular.core.hooks import HookPoint
from hooked_tabular.core.layout import Layout
from hooked_tabular.core.run import Run

LEAST_SHARE, SMOOTHING = 1e-5, 3e-5


class QueriesAndKeys(nn.Module):
    """The weights of a voting head. `shared` applies to context and test rows alike."""

    def __init__(
        self, d_model: int, n_heads: int, d_head: int, shared: nn.Module, scale: HeadMap | None
    ) -> None:
        super().__init__()
        self.shared, self.scale, self.n_heads, self.d_head = shared, scale, n_heads, d_head
        self.q, self.k = (nn.Linear(d_model, n_heads * d_head) for _ in range(2))

    def forward(self, read: Read, n_context: int, *kept: Heads) -> tuple[Heads, Heads]:
        """`kept` are the keys of an earlier run, if `read` has no context rows."""
        x = self.shared(read)
        q, k = (
            rearrange(flat, "batch row (head d) -> batch row 1 head d", head=self.n_heads)
            for flat in (self.q(x[:, n_context:]), self.k(x[:, :n_context]))
        )
        k = kept[0] if kept else k
        q, k = (q, k) if self.scale is None else self.scale(q, k)
        return q * self.d_head**-0.5, k


class VotingUnembed(Unembed):
    """A class's logit is the log of the attention that its context rows get, averaged over heads.

    The labels come from the layout, so they reach the output by this path too.
    """

    def __init__(self, cfg: ModelConfig, decoder: QueriesAndKeys, norm: NormStyle) -> None:
        super().__init__(cfg, decoder, None, norm)
        sizes: dict[str, Any] = {"head": decoder.n_heads, "d_head": decoder.d_head}
        self.hook_q = HookPoint("batch test_row head d_head", **sizes)
        self.hook_k = HookPoint("batch key_row head d_head", **sizes)
        self.hook_v = HookPoint("batch key_row class")
        self.hook_attn_scores = HookPoint("batch head test_row key_row", "scores", **sizes)
        self.hook_pattern = HookPoint("batch head test_row key_row", "pattern", **sizes)
        self.hook_z = HookPoint("batch test_row head class", **sizes)

    def n_rows_read(self, layout: Layout) -> int:
        return layout.n_context + layout.n_test

    def run_decoder(self, decoder: nn.Module, read: Read, run: Run) -> Output:
        layout = run.layout
        assert layout.context_classes is not None
        q, k = decoder(read, layout.n_context, *run.kept.get(self.path, ()))
        q, k = self.hook_q(q[:, :, 0], run), self.hook_k(k[:, :, 0], run)
        if run.row_bias is not None:
            q, k = (x[:, :, 0] for x in with_key_bias(q[:, :, None], k[:, :, None], run.row_bias))
        v = self.hook_v(F.one_hot(layout.context_classes, layout.axis_sizes["class"]).to(q), run)
        if run.sees(self.hook_attn_scores) or run.sees(self.hook_pattern):
            scores = einsum(q, k, "b test head d, b context head d -> b head test context")
            pattern = self.hook_pattern(self.hook_attn_scores(scores, run).softmax(-1), run)
            z = einsum(pattern, v, "b head test context, b context label -> b test head label")
        else:
            values = v[:, :, None, None].expand(-1, -1, -1, k.shape[2], -1)
            z = fused_attention(q[:, :, None], k[:, :, None], values, ROW_AXIS)[:, :, 0]
        shares = self.hook_z(z, run).mean(dim=2)
        shares = F.pad(shares, (0, self.hook_out.sizes["output"] - shares.shape[-1]))
        return (shares.clamp(min=LEAST_SHARE) + SMOOTHING).log()
