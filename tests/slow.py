"""Plain torch hooks on the publishers' own modules: one full pass for each intervention."""

from contextlib import ExitStack

import torch

from hooked_tabular.upstream.verify import reference_for

TABPFN_SUBLAYERS = {
    "feature_attn": "per_sample_attention_between_features",
    "sample_attn": "per_column_attention_between_cells",
    "mlp": "mlp",
}


class Slow:
    """`run(inputs, edits)` gives the output and the value at each site that this class taps.

    Sites have our names, and every value is [row, token, width]. An edit maps value to value.
    """

    def __init__(self, model):
        self.reference, self.cfg = reference_for(model), model.cfg

    def run(self, inputs, edits=None):
        seen = {}

        def visit(site, x, by_column=False):
            n_rows = inputs.x.shape[1] + getattr(self.cfg, "n_thinking", 0)
            shape = (-1, n_rows) if by_column else (n_rows, -1)
            grid = x.reshape(*shape, x.shape[-1])
            grid = (grid.transpose(0, 1) if by_column else grid).clone()
            seen[site] = grid = (edits or {}).get(site, lambda value: value)(grid)
            return (grid.transpose(0, 1) if by_column else grid).reshape(x.shape).clone()

        with ExitStack() as stack:

            def on_output(module, site, by_column=False):
                def hook(module, args, out):
                    if isinstance(out, tuple):
                        return visit(site, out[0], by_column), *out[1:]
                    return visit(site, out, by_column)

                stack.enter_context(module.register_forward_hook(hook))

            def on_input(module, site, by_column=False):
                stack.enter_context(
                    module.register_forward_pre_hook(
                        lambda m, args: visit(site, args[0], by_column)
                    )
                )

            for name, block in self.reference.blocks():
                self.tap(name, block, on_input, on_output, visit, stack)
            return self.reference.run(inputs)[0][0], seen

    def scores(self, inputs, labels, edits=None):
        output = self.run(inputs, edits)[0]
        if self.cfg.task == "regression":
            return -((self.reference.criterion.mean(output) - labels) ** 2)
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
        start = []

        def after(module, args, out):
            return start[0] + visit(f"{name}.hook_write", out[0] - start[0]), None

        stack.enter_context(
            block.register_forward_pre_hook(lambda m, a: start.append(a[0].clone()))
        )
        stack.enter_context(block.register_forward_hook(after))
        on_input(block.icl_attention.out_projection, f"{name}.sample_attn.hook_z")
        on_output(block.icl_attention, f"{name}.sample_attn.hook_out")
        on_input(block.mlp, f"{name}.mlp.hook_in")
        on_output(block.mlp, f"{name}.mlp.hook_out")


def slow_for(model):
    kinds = {"tabpfn-v3": SlowTabPFNv3, "tabfm": SlowTabFM}
    return kinds.get(model.cfg.family, SlowTabPFN)(model)


def fixed(values):
    """Edits that put these values in."""
    return {site: lambda _, value=value: value for site, value in values.items()}
