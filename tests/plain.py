"""What the engine must equal: one whole serial pass with plain hooks for each variant."""

import torch


def put(value, mask=None):
    def hook(x, hook):
        weight = torch.ones(()) if mask is None else mask
        if weight.is_floating_point():
            return x + weight * (value - x)
        return torch.where(weight, value, x)

    return hook


class Plain:
    def __init__(self, model, inputs, hooks=()):
        self.model, self.inputs, self.hooks = model, inputs, list(hooks)
        self.output, self.base = self.run({})
        self.order = list(self.base)

    def run(self, edits):
        """The output, and every activation in running order. An edit is (value, mask)."""
        seen = {}
        hooks = [(name, put(*edit)) for name, edit in edits.items()]
        hooks.append((lambda name: True, lambda x, hook: seen.update({hook.name: x})))
        return self.model.run_with_hooks(self.inputs, self.hooks + hooks), seen

    def along(self, edits, held=(), receivers=None, indirect=False):
        live = [*edits, *(receivers or ())]
        first = min(map(self.order.index, edits))
        still = [
            name
            for name in held
            if self.order.index(name) > first and not any(self.makes(name, n) for n in live)
        ]
        if indirect:
            reacted = self.run(edits)[1]
            return self.run({n: [(reacted if n in still else self.base)[n]] for n in held})[0]
        output, seen = self.run({name: [self.base[name]] for name in still} | edits)
        if receivers:
            return self.run({name: (seen[name], mask) for name, mask in receivers.items()})[0]
        return output

    def makes(self, output, name):
        inside = name.startswith(output.rpartition(".")[0] + ".") and "resid_pre" not in name
        return inside and self.order.index(name) <= self.order.index(output)
