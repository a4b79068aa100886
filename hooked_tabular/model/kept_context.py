"""A context that has been run once, and the pass that takes only test rows past it."""

from dataclasses import dataclass, fields, replace
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor

from hooked_tabular.components.attention import SampleAttention, is_plain_row_attention
from hooked_tabular.components.sublayer import Sublayer
from hooked_tabular.components.unembed import Output, Unembed
from hooked_tabular.components.voting import VotingUnembed
from hooked_tabular.core.hooks import HookPoint
from hooked_tabular.core.layout import Layout
from hooked_tabular.core.run import HookList, Run
from hooked_tabular.data.inputs import Inputs
from hooked_tabular.errors import HookError, InputError, StaleCacheError, some
from hooked_tabular.model.network import Network
from hooked_tabular.system import checksums, memory

ROW_AXES = {"row", "test_row"}
N_TRIED = 4
"""Context rows that stand in for test rows while the context is run."""


@dataclass(frozen=True, eq=False, repr=False)
class NewRowsLayout(Layout):
    """The stream holds test rows alone, and attention still reads this many keys."""

    n_kept: int = 0

    @classmethod
    def of(cls, whole: Layout) -> "NewRowsLayout":
        ids = whole.row_ids[whole.n_context :]
        same = {field.name: getattr(whole, field.name) for field in fields(Layout)}
        return replace(cls(**same), n_context=0, n_thinking=0, row_ids=ids, n_kept=whole.n_keys)

    @property
    def axis_sizes(self) -> dict[str, int]:
        return super().axis_sizes | {"key_row": self.n_kept}


def sublayers_of(model: Network) -> list[Sublayer]:
    blocks = (block for stage in model.stages for block in model.blocks_of(stage))
    return [sublayer for block in blocks for sublayer in block.sublayers.values()]


def opaque_parts(model: Network) -> list[str]:
    """The modules that may read other rows in a way of their own, and not by our attention."""
    paths = [
        sublayer.path
        for sublayer in sublayers_of(model)
        if {"context", "anything"} & set(sublayer.mixing()) and not is_plain_row_attention(sublayer)
    ]
    head = type(model.unembed)
    reads_context = head.n_rows_read is not Unembed.n_rows_read
    if reads_context and head.run_decoder is not VotingUnembed.run_decoder:
        paths.append(model.unembed.path)
    return paths


def check_rows_apart(model: Network, what: str) -> None:
    """Refuse a model in which a context row or a test row might read a test row."""
    if mixers := [s.path for s in sublayers_of(model) if "anything" in s.mixing()]:
        raise InputError(
            f'{what} needs rows that never read a test row, and {some(mixers)} may mix "anything". '
            "If that is not so, declare in `mixes` what each one reads."
        )


class KeptContext:
    """The keys and values that test rows read, from one run of a context without hooks.

    Networks standardise and rank cells by the context, so the embedding still sees every row.
    """

    @torch.no_grad()
    def __init__(self, model: Network, inputs: Inputs) -> None:
        check_rows_apart(model, "with_context")
        if opaque := opaque_parts(model):
            raise InputError(
                f"with_context keeps the keys and values of attention, and {some(opaque)} read "
                "the context in another way. Call the model on a whole Table."
            )
        self.model, self._weights = model, checksums.quick(model)
        context = inputs.single().x[:, : inputs.n_context].detach()
        x = torch.cat([context, context[:, :N_TRIED]], dim=1)
        tried = replace(inputs, x=x, y_test=None, row_ids=None)
        expected = self._run_context(tried)
        actual = self._run_test_rows(tried, Run(model.layouts(tried)["blocks"], model.points, True))
        if actual is None or not _close(actual, expected, torch.finfo(model.dtype).eps ** 0.4):
            raise InputError(
                "with_context cannot follow this model: its test rows read more of the context "
                "than attention's keys and values. Call the model on a whole Table."
            )

    @torch.no_grad()
    def output(self, inputs: Inputs, fwd_hooks: HookList = ()) -> Output:
        """The output for inputs that have this context. These hooks see the test rows alone.

        Hooks on the model were written for whole activations, so with them the whole pass runs.
        It runs too for hooks on latents, and if the test rows change how the context is embedded.
        """
        model = self.model
        if checksums.quick(model) != self._weights:
            raise StaleCacheError(
                "The model's weights have changed since its context was run. "
                "Call with_context again."
            )
        inputs, whole = model.start(inputs)
        own = Run(whole.layout, whole.points, bare=True).with_hooks(fwd_hooks)
        for name in own.seen:
            if not ROW_AXES & set(own.points[name].axes):
                raise _edits_context(name, "holds no test row")
        plain = not whole.seen and not any(map(own.sees, whole.latents.values()))
        if plain and (output := self._run_test_rows(inputs, own)) is not None:
            return output
        guarded = whole.with_recorder(whole.fwd_hooks, _refuse_context_edit)
        return model.complete(inputs, _on_test_rows(own, guarded))

    def _run_context(self, inputs: Inputs) -> Output:
        model, layouts = self.model, self.model.layouts(inputs)
        attentions = [s for s in sublayers_of(model) if isinstance(s, SampleAttention)]
        wanted = {s.path: (s.hook_k_test, s.hook_v_test) for s in attentions}
        points = [point for pair in wanted.values() for point in pair]
        if isinstance(model.unembed, VotingUnembed):
            points.append(model.unembed.hook_k)
        size = sum(point.nbytes(layouts[point.stage], model.dtype) for point in points)
        entering = (model.blocks_of(stage)[0].hook_resid_pre for stage in model.stages)
        size += sum(point.nbytes(layouts[point.stage], model.dtype) for point in entering)
        memory.require(size, model.device, "Keeping this context", "Use fewer rows or columns.")
        values: dict[str, Tensor] = {}

        def keep(before: Tensor, after: Tensor, point: HookPoint) -> None:
            shared = after.stride(-2) == 0  # by all heads, so one head is enough to keep
            values[point.name] = after[..., :1, :].clone().expand_as(after) if shared else after

        run = Run(layouts["blocks"], model.points, bare=True)
        run = run.with_recorder([point.name for point in points], keep)
        model.require_memory(layouts, False, run)
        resid = model.embed(inputs, run.at(layouts[model.stages[0]]))
        self._embedded, self._bridged = resid[:, : -inputs.n_test].clone(), {}
        for layout, following in pairwise(layouts.values()):
            crop = model.embed.needs(following)
            resid = crop(model.run_stage(resid, run.at(layout), crop))
            self._bridged[following.stage] = resid[:, : layout.n_keys].clone()
            resid = model.embed.bridge(resid, inputs, run.at(following))
        output = model.finish(resid, run, 0)
        self._kept: dict[str, tuple[Tensor, ...]] = {
            path: tuple(values[point.name] for point in pair) for path, pair in wanted.items()
        }
        if isinstance(model.unembed, VotingUnembed):
            self._kept[model.unembed.path] = (values[model.unembed.hook_k.name][:, :, None],)
        return output

    def _run_test_rows(self, inputs: Inputs, own: Run) -> Output | None:
        """None if the context is not embedded as it was."""
        model, layouts = self.model, self.model.layouts(inputs)
        model.require_memory({s: NewRowsLayout.of(one) for s, one in layouts.items()}, False, own)
        whole = _on_test_rows(own, Run(own.layout, own.points, bare=True))
        alone, first = own.with_kept(self._kept), layouts[model.stages[0]]
        resid = model.embed(inputs, whole.at(first))
        if not _close(resid[:, : first.n_keys], self._embedded):
            return None
        resid = resid[:, first.n_keys :]
        for layout, following in pairwise(layouts.values()):
            crop, run = model.embed.needs(following), alone.at(NewRowsLayout.of(layout))
            resid = crop(model.run_stage(resid, run, crop))
            resid = torch.cat([self._bridged[following.stage], resid], dim=1)
            resid = model.embed.bridge(resid, inputs, whole.at(following))[:, following.n_keys :]
        return model.finish(resid, alone.at(NewRowsLayout.of(layouts["blocks"])), 0)


def _close(a: Tensor, b: Tensor, share: float = 1e-5) -> bool:
    """Whether they differ by no more than this share of the largest value, or its last digit."""
    share = max(share, torch.finfo(b.dtype).eps)
    return a.shape == b.shape and (
        torch.equal(a, b) or bool((a - b).abs().max() <= share * b.abs().max())
    )


def _on_test_rows(own: Run, whole: Run) -> Run:
    """`whole`, with hooks that show the test rows of each activation to those of `own`."""
    return whole.with_hooks((name, partial(_visit_test_rows, own)) for name in own.seen)


def _visit_test_rows(own: Run, x: Tensor, hook: HookPoint) -> None:
    layout = hook.layout
    part = x.narrow(hook.axes.index("row"), layout.n_keys, layout.n_test) if _has_rows(hook) else x
    part.copy_(own.at(NewRowsLayout.of(layout)).visit(hook, part))


def _has_rows(point: HookPoint) -> bool:
    return "row" in point.axes


def _refuse_context_edit(before: Tensor, after: Tensor, point: HookPoint) -> None:
    if "test_row" in point.axes:
        return
    if _has_rows(point):
        axis, n_keys = point.axes.index("row"), point.layout.n_keys
        before, after = (x.narrow(axis, 0, n_keys) for x in (before, after))
    if not _close(after, before):
        raise _edits_context(point.name, "is edited outside the test rows")


def _edits_context(name: str, why: str) -> HookError:
    return HookError(
        f"{name!r} {why}, and with_context keeps the context as it was. Edit only test rows "
        '(rows="test"), or call the model on a whole Table.'
    )
