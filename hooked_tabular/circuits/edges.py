"""The edges among some nodes: who can read what, and where.

The adds and norms between two sublayers act on each position alone. So an edge stays at one token
and in one role: there a sender writes, and there one input of a receiver reads.
"""

from collections.abc import Iterable, Iterator
from itertools import product
from typing import Any, NamedTuple

import pandas as pd

from hooked_tabular.circuits.nodes import Nodes, default_sites, node_point, typed
from hooked_tabular.components.attention import Attention, FeatureAttention, SampleAttention
from hooked_tabular.components.block import Block
from hooked_tabular.components.sublayer import Sublayer
from hooked_tabular.components.voting import VotingUnembed
from hooked_tabular.core.layout import Layout
from hooked_tabular.errors import InputError
from hooked_tabular.model import HookedTabularTransformer

EMBEDDING, OUTPUT, LABELS = "embed", "output", "labels"
AND = " + "
"""Between the roles of a receiver: thinking and context rows read the same keys and values."""
NONE = -1
"""The head of what has none, the token of a receiver that serves all, and the embedding's place."""
SPLIT_BY = {
    "head": ["sender_head", "receiver_head"],
    "token": ["token", "receiver_token"],
    "role": ["role", "receiver_role"],
}
SENDER = ["sender_layer", "sender_sublayer", "sender_head", "token", "role"]
RECEIVER = [f"receiver_{part}" for part in ("layer", "sublayer", "head", "token", "role")]


class Sender(NamedTuple):
    sender_place: int
    """Its sublayer's number, counted over all blocks."""
    sender_head: int
    token: int
    role: str


class Reader(NamedTuple):
    """One input of one receiver, at one position."""

    receiver_place: int
    hook: str
    input: str
    receiver_head: int
    receiver_token: int
    receiver_role: str
    token: int
    role: str


class Edges:
    """The edges among the `kept` nodes, in a table with this layout."""

    def __init__(
        self, model: HookedTabularTransformer, layout: Layout, nodes: Nodes, kept: pd.DataFrame
    ) -> None:
        _check(model, nodes)
        self.sublayers = [s for block in model.blocks for s in block.sublayers.values()]
        self._tokens, self._roles = range(layout.n_tokens), list(layout.row_roles)
        senders = sorted(self._senders(kept))
        readers = {reader for sender in senders for reader in self._readers(sender)}
        self.readers = pd.DataFrame(sorted({*readers, *self._of_output(model, layout)}))
        embedding = [Sender(NONE, NONE, *at) for at in product(self._tokens, self._roles)]
        self.senders = pd.DataFrame([*embedding, *senders])
        links = self.readers.reset_index(names="reader").merge(
            self.senders.reset_index(names="sender"), on=["token", "role"]
        )
        from_nodes = links["sender_place"] != NONE
        is_link = links["sender_place"] < links["receiver_place"]
        links = links[is_link & ~(from_nodes & (links["input"] == LABELS))]
        for dimension in SPLIT_BY.keys() - set(nodes.by):
            links = links.assign(**dict.fromkeys(SPLIT_BY[dimension], NONE))
        key = ["receiver_place", *RECEIVER[2:], "input", "sender_place", *SENDER[2:]]
        self.links = links[["reader", "sender"]].assign(edge=links.groupby(key).ngroup())
        """Each reader with each of its senders, and their edge. Coarse nodes' edges have many."""
        self._first = links.drop_duplicates(key).sort_values(key)

    def frame(self) -> pd.DataFrame:
        """One line for each edge."""
        paths = [s.path.split(".") for s in self.sublayers]
        layers = {place: int(path[1]) for place, path in enumerate(paths)}
        called = {NONE: EMBEDDING, len(paths): OUTPUT} | dict(enumerate(path[2] for path in paths))
        frame = self._first.mask(self._first == NONE)
        for end in ("sender", "receiver"):
            frame[f"{end}_layer"] = self._first[f"{end}_place"].map(layers)
            frame[f"{end}_sublayer"] = self._first[f"{end}_place"].map(called)
        return typed(frame[[*SENDER, *RECEIVER, "input"]]).reset_index(drop=True)

    def _senders(self, kept: pd.DataFrame) -> Iterator[Sender]:
        places = {node_point(sublayer).name: i for i, sublayer in enumerate(self.sublayers)}
        for hook, *labels in kept[["hook", "head", "token", "role"]].itertuples(index=False):
            sublayer = self.sublayers[places[hook]]
            heads = range(sublayer.n_heads) if isinstance(sublayer, Attention) else [NONE]
            choices: list[Iterable[Any]] = [heads, self._tokens, self._roles]
            every = zip(labels, choices, strict=True)
            for at in product(*(all_of if pd.isna(one) else [one] for one, all_of in every)):
                yield Sender(places[hook], *at)

    def _readers(self, node: Sender) -> Iterator[Reader]:
        """All that a node's value depends on."""
        place, head, token, role = node
        sublayer = self.sublayers[place]
        mixes = sublayer.mixing()
        tokens, roles, serves = [token], [role], (token, role)
        if "tokens" in mixes:
            tokens, serves = list(self._tokens), (NONE, role)
        inputs = {"in": sublayer.hook_in}
        if isinstance(sublayer, Attention):
            yield Reader(place, sublayer.hook_q.name, "q", head, token, role, token, role)
            inputs = {"k": sublayer.hook_k, "v": sublayer.hook_v}
        if isinstance(sublayer, SampleAttention):
            roles = [other for other in self._roles if other != "test"]
            serves = token, role if role == "test" else AND.join(roles)
            if role == "test":
                inputs = {"k": sublayer.hook_k_test, "v": sublayer.hook_v_test}
        for (name, point), at in product(inputs.items(), product(tokens, roles)):
            yield Reader(place, point.name, name, head, *serves, *at)

    def _of_output(self, model: HookedTabularTransformer, layout: Layout) -> Iterator[Reader]:
        head, place, last = model.unembed, len(self.sublayers), self._tokens[-1]
        reads_context = head.n_rows_read(layout) > layout.n_test
        stream = model.blocks[-1].hook_resid_post.name
        for role in ["context", "test"] if reads_context else ["test"]:
            yield Reader(place, stream, "in", NONE, last, "test", last, role)
        if isinstance(head, VotingUnembed):
            yield Reader(place, head.hook_v.name, LABELS, NONE, last, "test", last, "context")


def _check(model: HookedTabularTransformer, nodes: Nodes) -> None:
    if list(nodes.splits) != default_sites(model):
        raise InputError(
            "Edges join the heads and MLPs of `blocks`, so find the circuit without `sites`."
        )
    for block in model.blocks:
        parts = [
            (block, Block, ("forward", "run_sublayers")),
            *map(_ours, block.sublayers.values()),
        ]
        for part, kind, methods in parts:
            if kind is None or any(getattr(type(part), m) is not getattr(kind, m) for m in methods):
                raise InputError(
                    f"{part.path} is a {type(part).__name__}, which reads or writes the stream in "
                    "a way of its own, so its edges are not known. Its nodes can still be used."
                )


def _ours(sublayer: Sublayer) -> tuple[Sublayer, type | None, tuple[str, ...]]:
    """The class whose ways edges rely on, if any, and the methods that must be that class's."""
    if not isinstance(sublayer, Attention):
        known = set(sublayer.mixing()) <= {"tokens"}
        return sublayer, Sublayer if known else None, ("forward", "emit")
    kind = SampleAttention if isinstance(sublayer, SampleAttention) else FeatureAttention
    known = isinstance(sublayer, kind) and "anything" not in sublayer.mixing()
    return sublayer, kind if known else None, ("forward", "emit", "branch", "project")
