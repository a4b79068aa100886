"""Running a model in which each input of each node reads a stream of its own.

A reader's stream is the model's own chain of adds and norms. A sender whose edge is kept adds what
it computed in this run, and any other adds what it did in the corrupt run. Nothing is assumed to
be linear, so this is exact whether the norms come before or after the adds.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial
from threading import local
from typing import NamedTuple

import pandas as pd
import torch
from einops import einsum
from jaxtyping import Float, Int
from torch import Tensor

from hooked_tabular import metrics
from hooked_tabular.circuits.edges import LABELS, Edges
from hooked_tabular.circuits.nodes import Nodes, node_point
from hooked_tabular.circuits.trials import Hooks, Keep, corrupt_values
from hooked_tabular.components.attention import Attention
from hooked_tabular.components.norm import apply_norm
from hooked_tabular.components.unembed import Output
from hooked_tabular.core.hooks import HookPoint
from hooked_tabular.core.layout import WHOLE, Resid
from hooked_tabular.core.run import Edit, Run
from hooked_tabular.errors import HookError, InputError, some
from hooked_tabular.model import HookedTabularTransformer, footprint
from hooked_tabular.sweeps import Sweep
from hooked_tabular.sweeps.gradients import with_constant_weights
from hooked_tabular.sweeps.order import FRONT
from hooked_tabular.sweeps.pair import Pair
from hooked_tabular.system import memory

Streams = Float[Tensor, "reader row d_model"]


class Ends(NamedTuple):
    """The senders or the readers of one role at one sublayer."""

    numbers: Int[Tensor, " end"]
    tokens: Int[Tensor, " end"]
    slots: Int[Tensor, " end"]
    """A sender's head, or the number of a reader's hook and head among those of its sublayer."""


class EdgeTrial:
    """A `Trial` whose parts are the edges among the `kept` nodes."""

    def __init__(
        self,
        nodes: Nodes,
        kept: pd.DataFrame,
        metric: metrics.Metric | None,
        model: HookedTabularTransformer,
        pair: Pair,
    ) -> None:
        self.sweep = sweep = Sweep(model, pair.clean.table, metric, fwd_hooks=pair.clean.fwd_hooks)
        seen = sweep.run.with_hooks(pair.corrupt.fwd_hooks).seen
        if inside := sorted(name for name in seen if sweep.order.layer[name] != FRONT):
            raise InputError(
                f"Edges run the adds and norms apart from the model's own stream, so they cannot "
                f"heed the hooks at {some(inside)}. Only hooks before `blocks` may be used."
            )
        self.model, self.layout = with_constant_weights(model), sweep.run.layout
        edges = Edges(self.model, self.layout, nodes, kept)
        self.sublayers, self.bare = edges.sublayers, Run(self.layout, sweep.run.points, bare=True)
        self.entry, self.exit = model.depths()[0], model.depths()[-1]
        self._index(edges)
        self.corrupt = corrupt_values(model, pair, [self.entry, *nodes.splits, *self.labels])
        is_kept = torch.zeros(len(nodes), dtype=torch.bool, device="cpu")
        is_kept[kept.index.tolist()] = True
        numbers = nodes.numbers(sweep.run.points, sweep.layouts)
        self.outside = {
            name: Edit(self.corrupt[name], ~is_kept[at]) for name, at in numbers.items()
        }
        with torch.no_grad():
            self.embedded = model.embedded(sweep.inputs, sweep.run)
            self.written = [
                s.project(value, self.bare) if isinstance(s, Attention) else value
                for s, value in zip(
                    self.sublayers, map(self.corrupt.__getitem__, nodes.splits), strict=True
                )
            ]
            """What each sublayer writes in the corrupt run; for heads, before any norm on it."""
        held = sum(x.nbytes for x in (*self.corrupt.values(), *self.written))
        self.step_bytes = held + self._run_bytes(grad=True)

    @torch.no_grad()
    def measure(self, keeps: Iterable[Keep], summary: Callable[[Output], Tensor]) -> Tensor:
        return torch.cat([summary(self._output(keep, grad=False)) for keep in keeps])

    def differentiable(self, keep: Keep) -> Output:
        return self._output(keep, grad=True)

    def hooks(self, keep: Keep) -> Hooks:
        return _Router(self, keep).hooks()

    def _output(self, keep: Keep, grad: bool) -> Output:
        need, advice = self._run_bytes(grad), "Keep fewer nodes, or use fewer rows."
        memory.require(need, self.model.device, "Running these edges", advice)
        return self.model.finish(self.embedded, self.bare.with_hooks(self.hooks(keep)), 0, grad)

    def _run_bytes(self, grad: bool) -> int:
        """The model's run, the readers' streams, and a sublayer's input once for each slot."""
        run = self.bare.with_edits(self.outside)
        slots = [len(slots) * self.embedded.nbytes for slots in self.slots.values()]
        working = footprint.STREAMS * (self._stream_bytes + 2 * max(slots))
        saved = len(self.sublayers) * self._stream_bytes + 2 * sum(slots) if grad else 0
        return footprint.run_bytes(self.model, {"blocks": self.layout}, run, grad) + working + saved

    def _index(self, edges: Edges) -> None:
        def tensor(column: pd.Series) -> Tensor:
            return torch.tensor(column.to_numpy(), device=self.model.device)

        def ends(frame: pd.DataFrame, place: str, slot: str) -> dict[tuple[int, str], Ends]:
            groups = frame.reset_index().groupby([place, "role"])
            return {at: Ends(*(tensor(g[c]) for c in ("index", "token", slot))) for at, g in groups}

        is_labels = edges.readers["input"] == LABELS
        self.labels = dict(
            zip(edges.readers["hook"][is_labels], is_labels.index[is_labels], strict=True)
        )
        """A voting head's values, with their reader's number."""
        readers = edges.readers[~is_labels]
        self.slots: dict[int, list[tuple[str, int]]] = {}
        """For each sublayer that is read for, the hooks and heads that have readers."""
        for place, group in readers.groupby("receiver_place"):
            slots = list(zip(group["hook"], group["receiver_head"], strict=True))
            self.slots[place] = list(dict.fromkeys(slots))
            readers.loc[group.index, "slot"] = list(map(self.slots[place].index, slots))
        self.readers = ends(readers.astype({"slot": int}), "receiver_place", "slot")
        self.senders = ends(edges.senders, "sender_place", "sender_head")
        self.waiting = {role: tensor(g.index.to_series()) for role, g in readers.groupby("role")}
        """For each role, all its readers, in the order in which they read."""
        self.tokens = tensor(edges.readers["token"])
        self.links = [tensor(edges.links[column]) for column in ("reader", "sender", "edge")]
        self.shape = len(edges.readers), len(edges.senders)
        rows = readers["role"].map({r: s.stop - s.start for r, s in self.layout.row_roles.items()})
        self._stream_bytes = int(rows.sum()) * self.model.cfg.d_model * self.model.dtype.itemsize


class _Router:
    """The hooks for one choice of edges. A run's streams pass from each hook to the next."""

    def __init__(self, trial: EdgeTrial, keep: Keep) -> None:
        self.trial, self.rows, self.run = trial, trial.layout.row_roles, local()
        reader, sender, edge = trial.links
        kept = keep.to(trial.embedded)[edge]
        self.weights = kept.new_zeros(trial.shape).index_put((reader, sender), kept)
        self.from_embedding = self.weights[:, : trial.layout.n_tokens * len(self.rows)].sum(dim=1)

    def hooks(self) -> Hooks:
        trial = self.trial
        steps: list[tuple[str, Callable[[Tensor], Tensor]]] = [(trial.entry, self._start)]
        for place, sublayer in enumerate(trial.sublayers):
            if place in trial.slots and isinstance(sublayer, Attention):
                steps.append((sublayer.hook_in.name, partial(self._project, place, sublayer)))
                wanted = {hook for hook, _ in trial.slots[place]}
                in_order = (name for name in sublayer.running_order() if name in wanted)
                steps += [(name, partial(self._projected, place, name)) for name in in_order]
            elif place in trial.slots:
                steps.append((sublayer.hook_in.name, partial(self._read, place)))
            steps.append((node_point(sublayer).name, partial(self._write, place)))
        steps.append((trial.exit, partial(self._read, len(trial.sublayers))))
        steps += [(name, partial(self._labels, name)) for name in trial.labels]
        return [(name, partial(self._in_turn, i, step)) for i, (name, step) in enumerate(steps)]

    def _in_turn(
        self, turn: int, step: Callable[[Tensor], Tensor], x: Tensor, hook: HookPoint
    ) -> Tensor:
        if turn and getattr(self.run, "turn", None) != turn - 1:
            raise HookError(
                "The hooks of a circuit's edges need one whole run, as run_with_hooks and "
                "run_with_cache make. This one began part of the way through, as a sweep's do."
            )
        if not turn:
            hook.check_shape(self.trial.embedded, hook.layout)
        self.run.turn = turn
        return step(x)

    def _start(self, x: Resid) -> Resid:
        self.run.waiting, self.run.streams = dict(self.trial.waiting), {}
        for role, readers in self.run.waiting.items():
            corrupt, clean = (
                self._at(one, role, self.trial.tokens[readers])
                for one in (self.trial.corrupt[self.trial.entry], x)
            )
            self.run.streams[role] = corrupt.lerp(clean, self.from_embedding[readers, None, None])
        return x

    def _read(self, place: int, x: Resid) -> Resid:
        """For each slot, `x` with its readers' own streams at their positions."""
        trial = self.trial
        norm = trial.sublayers[place].pre_norm if place < len(trial.sublayers) else None
        copies = x.transpose(1, 2).repeat(len(trial.slots[place]), 1, 1, 1)
        for role, streams in self.run.streams.items():
            if ends := trial.readers.get((place, role)):
                n = len(ends.numbers)
                read = apply_norm(norm, streams[:n], trial.bare)
                copies[:, :, self.rows[role]][ends.slots, ends.tokens] = read
                self.run.streams[role] = streams[n:]
                self.run.waiting[role] = self.run.waiting[role][n:]
        return copies.transpose(1, 2)

    def _project(self, place: int, sublayer: Attention, x: Resid) -> Resid:
        """The sublayer makes queries, keys and values of each slot's input, as one batch."""
        trial, reads = self.trial, self._read(place, x)
        batch = trial.bare.at(trial.layout.repeated(len(reads)))
        run, values = batch.recording({hook for hook, _ in trial.slots[place]})
        sublayer.prepare(reads, run, WHOLE)
        self.run.projected = values
        return x

    def _projected(self, place: int, name: str, x: Tensor) -> Tensor:
        own = {
            slot: head for slot, (hook, head) in enumerate(self.trial.slots[place]) if hook == name
        }
        heads = list(own.values())
        x[0, :, :, heads] = self.run.projected[name][list(own), :, :, heads].movedim(0, -2)
        return x

    def _write(self, place: int, x: Tensor) -> Tensor:
        """Take every waiting reader's stream through this sublayer's add and norms."""
        trial, sublayer = self.trial, self.trial.sublayers[place]
        name = node_point(sublayer).name
        x = trial.outside[name](x)
        for role, readers in self.run.waiting.items():
            out = self._at(trial.written[place], role, trial.tokens[readers])
            if senders := trial.senders.get((place, role)):
                change = self._at(x - trial.corrupt[name], role, senders.tokens)
                if isinstance(sublayer, Attention):
                    own = change[torch.arange(len(change)), :, senders.slots]
                    change = own @ sublayer.weights_for(role == "test")[-1][senders.slots]
                weights = self.weights[readers[:, None], senders.numbers]
                out = out + einsum(weights, change, "reader sender, sender row d -> reader row d")
            if isinstance(sublayer, Attention):  # an MLP's node is after this norm
                out = apply_norm(sublayer.out_norm, out, trial.bare)
            added = self.run.streams[role] + out
            self.run.streams[role] = apply_norm(sublayer.post_norm, added, trial.bare)
        return x

    def _labels(self, name: str, x: Tensor) -> Tensor:
        return self.trial.corrupt[name].lerp(x, self.from_embedding[self.trial.labels[name]])

    def _at(self, x: Tensor, role: str, tokens: Int[Tensor, " end"]) -> Streams:
        return x[0, self.rows[role]].transpose(0, 1).index_select(0, tokens)
