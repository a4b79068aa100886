"""Plain torch hooks on the publishers' own modules: one full pass for each intervention."""

from contextlib import ExitStack
from itertools import cycle

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from hooked_tabular.upstream.verify import reference_for

TABPFN_SUBLAYERS = {
    "feature_attn": "per_sample_attention_between_features",
    "sample_attn": "per_column_attention_between_cells",
    "mlp": "mlp",
}


class Slow:
    """`run(inputs, edits)` gives the output and the value at each site that this class taps.

    Sites have our names, and every value is [row, token, width]. An edit maps value to value,
    position by position: some publishers compute the context and the test rows in separate calls.
    """

    label_shift = 0
    """1 where the publisher's label token is first."""

    def __init__(self, model):
        self.reference, self.cfg = reference_for(model), model.cfg

    def run(self, inputs, edits=None):
        seen = {}

        n_keys = inputs.n_context + getattr(self.cfg, "n_thinking", 0)
        n_rows = n_keys + inputs.n_test
        spans = {None: slice(0, n_rows), "context": slice(0, n_keys), "test": slice(n_keys, n_rows)}

        def visit(site, x, by_column=False, role=None):
            rows = spans[role]
            shape = (-1, rows.stop - rows.start) if by_column else (rows.stop - rows.start, -1)
            part = x.reshape(*shape, x.shape[-1])
            part = (part.transpose(0, 1) if by_column else part).roll(-self.label_shift, 1)
            whole = (
                seen[site].clone() if role == "test" else part.new_zeros(n_rows, *part.shape[1:])
            )
            whole[rows] = part
            whole[rows] = (edits or {}).get(site, lambda value: value)(whole.clone())[rows]
            seen[site], part = whole, whole[rows].roll(self.label_shift, 1)
            return (part.transpose(0, 1) if by_column else part).reshape(x.shape).clone()

        with ExitStack() as stack:

            def on_output(module, site, by_column=False, roles=(None,)):
                calls = cycle(roles)

                def hook(module, args, out):
                    if isinstance(out, tuple):
                        return visit(site, out[0], by_column, next(calls)), *out[1:]
                    return visit(site, out, by_column, next(calls))

                stack.enter_context(module.register_forward_hook(hook))

            def on_input(module, site, by_column=False, roles=(None,)):
                calls = cycle(roles)
                stack.enter_context(
                    module.register_forward_pre_hook(
                        lambda m, args: visit(site, args[0], by_column, next(calls))
                    )
                )

            for name, block in self.reference.blocks():
                self.tap(name, block, on_input, on_output, visit, stack)
            return self.reference.run(inputs)[0][0], seen

    def mean(self, logits):
        return self.reference.criterion.mean(logits)

    def scores(self, inputs, labels, edits=None):
        output = self.run(inputs, edits)[0]
        if self.cfg.task == "regression":
            return -((self.mean(output) - labels) ** 2)
        classes = range(int(inputs.y_context.max()) + 1)
        rows = zip(output.tolist(), labels.tolist(), strict=True)
        return torch.tensor([z[y] - max(z[c] for c in classes if c != y) for z, y in rows])


class SlowTabPFN(Slow):
    def tap(self, name, block, on_input, on_output, visit, stack):
        start = []

        def after(module, args, out):
            return start[0] + visit(f"{name}.hook_write", out[0] - start[0]), None

        stack.enter_context(
            block.register_forward_pre_hook(lambda m, a: start.append(a[0][0].clone()))
        )
        stack.enter_context(block.register_forward_hook(after))
        for ours, theirs in TABPFN_SUBLAYERS.items():
            module, site, by_column = (
                block.get_submodule(theirs),
                f"{name}.{ours}",
                ours == "sample_attn",
            )
            on_output(module, f"{site}.hook_out", by_column)
            if ours == "mlp":
                on_input(module, f"{site}.hook_in")
                on_input(module[2], f"{site}.hook_post")
            else:
                on_output(module.q_projection, f"{site}.hook_q", by_column)  # before its scaling
                on_input(module.out_projection, f"{site}.hook_z", by_column)
        on_output(
            block.per_sample_attention_between_features.v_projection, f"{name}.feature_attn.hook_v"
        )


class SlowTabFM(Slow):
    def tap(self, name, block, on_input, on_output, visit, stack):
        by_column = name.startswith("column")
        layer = block.mab2 if by_column else block
        attention = f"{name}.{'feature' if name.startswith('row') else 'sample'}_attn"
        on_input(layer.attn.out_proj, f"{attention}.hook_z", by_column)
        on_output(layer.post_attn_ln, f"{attention}.hook_out", by_column)
        on_output(layer.pre_ff_ln, f"{name}.mlp.hook_in", by_column)
        on_input(layer.linear2, f"{name}.mlp.hook_post", by_column)
        on_output(layer.post_ff_ln, f"{name}.mlp.hook_out", by_column)
        if name.startswith("blocks"):
            on_output(
                layer.attn.q_proj, f"{attention}.hook_q"
            )  # before its norm, which is per head


class SlowTabPFNv3(Slow):
    def tap(self, name, block, on_input, on_output, visit, stack):
        if not name.startswith("blocks"):
            return
        on_write(block, f"{name}.hook_write", visit, stack, paired=True)
        on_input(block.icl_attention.out_projection, f"{name}.sample_attn.hook_z")
        on_output(block.icl_attention, f"{name}.sample_attn.hook_out")
        on_input(block.mlp, f"{name}.mlp.hook_in")
        on_output(block.mlp, f"{name}.mlp.hook_out")


BOTH = ("context", "test")


class Heads(TorchFunctionMode):
    """Edits the heads' outputs where the publisher has no module to hook."""

    def __init__(self, edit):
        super().__init__()
        self.edit = edit

    def __torch_function__(self, func, types, args=(), kwargs=None):
        out = func(*args, **(kwargs or {}))
        if func is not F.scaled_dot_product_attention:
            return out
        by_position = out.transpose(-3, -2)
        return (
            self.edit(by_position.flatten(-2))
            .view(by_position.shape)
            .transpose(-3, -2)
            .contiguous()
        )


def on_heads(module, site, visit, stack, by_column=False, roles=(None,)):
    calls = cycle(roles)
    mode = Heads(lambda z: visit(site, z, by_column, next(calls)))
    stack.enter_context(module.register_forward_pre_hook(lambda *_: mode.__enter__() and None))
    stack.enter_context(module.register_forward_hook(lambda *_: mode.__exit__(None, None, None)))


def on_write(block, site, visit, stack, roles=(None,), paired=False):
    """For a block whose streams are its first arguments, and with `paired` its first outputs."""
    starts = []

    def before(module, args, kwargs):
        starts[:] = [x.clone() for x in (args or [kwargs["q"]])[: len(roles)]]

    def after(module, args, out):
        ends = zip(starts, out if paired else [out], roles, strict=False)
        new = [start + visit(site, end - start, False, role) for start, end, role in ends]
        return (*new, *out[len(new) :]) if paired else new[0]

    stack.enter_context(block.register_forward_pre_hook(before, with_kwargs=True))
    stack.enter_context(block.register_forward_hook(after))


class SlowLimiX(Slow):
    def tap(self, name, block, on_input, on_output, visit, stack):
        on_write(block, f"{name}.hook_write", visit, stack, paired=True)
        across = block.sequence_attentions
        calls = (
            zip(across, [["context"], ["test"]], strict=False)
            if block.seq_attn_isolated
            else [(across[0], BOTH)]
        )
        for module, roles in calls:
            on_heads(module, f"{name}.sample_attn.hook_z", visit, stack, True, roles)
            on_output(module, f"{name}.sample_attn.hook_out", True, roles)
        for suffix, module in zip(("", "2"), block.feature_attentions, strict=False):
            on_heads(module, f"{name}.feature_attn{suffix}.hook_z", visit, stack)
            on_output(module, f"{name}.feature_attn{suffix}.hook_out")
        for suffix, module in zip(("", "2", "3"), block.mlp, strict=False):
            on_input(module, f"{name}.mlp{suffix}.hook_in")
            on_output(module, f"{name}.mlp{suffix}.hook_out")


class SlowMitra(Slow):
    label_shift = 1

    def tap(self, name, block, on_input, on_output, visit, stack):
        on_write(block, f"{name}.hook_write", visit, stack, BOTH, paired=True)
        for ours, module in (("sample_attn", block.attention1), ("feature_attn", block.attention2)):
            on_output(module.q, f"{name}.{ours}.hook_q", ours == "sample_attn", BOTH)
            on_input(module.o, f"{name}.{ours}.hook_z", ours == "sample_attn", BOTH)
            on_output(module, f"{name}.{ours}.hook_out", ours == "sample_attn", BOTH)
        for ours, first, last in (
            ("mlp", block.linear1, block.linear2),
            ("mlp2", block.linear3, block.linear4),
        ):
            on_input(first, f"{name}.{ours}.hook_in", False, BOTH)
            on_input(last, f"{name}.{ours}.hook_post", False, BOTH)
            on_output(last, f"{name}.{ours}.hook_out", False, BOTH)


class SlowTabICL(Slow):
    def tap(self, name, block, on_input, on_output, visit, stack):
        if not name.startswith("blocks"):
            return
        on_write(block, f"{name}.hook_write", visit, stack)
        on_heads(block.attn, f"{name}.sample_attn.hook_z", visit, stack)
        on_output(block.attn, f"{name}.sample_attn.hook_out")
        on_input(block.linear1, f"{name}.mlp.hook_in")
        on_input(block.linear2, f"{name}.mlp.hook_post")
        on_output(block.linear2, f"{name}.mlp.hook_out")


class SlowTabDPT(Slow):
    """Version 1.3. With one table, its two orders of rows and batch are the same."""

    def tap(self, name, block, on_input, on_output, visit, stack):
        def with_labels(module, args):
            x, labels, n_keys = args
            every_row = F.pad(labels, (0, 0, 0, 0, 0, len(x) - n_keys))
            return x, visit(f"{name}.sample_attn.hook_label", every_row)[:n_keys], n_keys

        stack.enter_context(block.register_forward_pre_hook(with_labels))
        on_output(block, f"{name}.hook_write")
        on_input(block.out_proj, f"{name}.sample_attn.hook_z")
        on_output(block.out_proj, f"{name}.sample_attn.hook_out")
        on_input(block.ff, f"{name}.mlp.hook_in")
        on_output(block.ff, f"{name}.mlp.hook_out")

    def mean(self, logits):
        module = self.reference.module
        low, high, n = module.regression_bin_min, module.regression_bin_max, logits.shape[-1]
        return logits.softmax(dim=-1) @ (low + (torch.arange(n) + 0.5) * (high - low) / n)


class SlowTabPFNv1(Slow):
    def tap(self, name, block, on_input, on_output, visit, stack):
        on_write(block, f"{name}.hook_write", visit, stack)


class SlowKumo(Slow):
    """Only the blocks that compute every position."""

    def tap(self, name, block, on_input, on_output, visit, stack):
        if name.startswith("column"):
            on_input(block.output_block.attn.out_lin, f"{name}.sample_attn.hook_z", True)
        elif name == "row_blocks.0":
            on_output(block.mlp, f"{name}.mlp.hook_out")


def slow_for(model):
    kinds = {
        "tabpfn-v3": SlowTabPFNv3,
        "tabfm": SlowTabFM,
        "tabdpt": SlowTabDPT,
        "tabpfn-v1": SlowTabPFNv1,
        "kumo": SlowKumo,
        "limix": SlowLimiX,
        "mitra": SlowMitra,
        "tabicl": SlowTabICL,
    }
    return kinds.get(model.cfg.family, SlowTabPFN)(model)


def fixed(values):
    """Edits that put these values in."""
    return {site: lambda _, value=value: value for site, value in values.items()}
