"""The model that stands in for an estimator's network."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

import torch

from hooked_tabular.components.unembed import Output
from hooked_tabular.data.inputs import Inputs
from hooked_tabular.data.table import Table
from hooked_tabular.errors import InputError
from hooked_tabular.model import HookedTabularTransformer
from hooked_tabular.model.cache import ActivationCache
from hooked_tabular.upstream.estimators.ensemble import EstimatorEnsemble

if TYPE_CHECKING:
    from hooked_tabular.upstream.estimators.adapter import Adapter

Runner = Callable[[Inputs], Output]

_runners: ContextVar[Mapping[int, Runner]] = ContextVar("runners", default=MappingProxyType({}))
"""By a model's id, what runs its members in this thread, in place of the plain pass."""
column_names: ContextVar[tuple] = ContextVar("column_names", default=())
"""Of the frame that this thread is predicting, if the estimator knows its columns by position."""


class AttachedModel(HookedTabularTransformer):
    """A copy of an estimator's network, in float32, which runs in its place.

    Each ensemble member is a run of its own, so a hook fires once per member. `hook.layout.member`
    is its number, and `hook.layout.classes` the order of its logits.
    """

    adapter: Adapter | None = None
    """The way to the estimator, while it is attached."""

    def __getstate__(self) -> dict[str, Any]:
        """A copy, such as a worker's, is attached to no estimator."""
        return super().__getstate__() | {"adapter": None}

    @contextmanager
    def caching(self, **options: Any) -> Iterator[list[ActivationCache]]:
        """A scope whose list gets a cache per member, for each prediction of this thread.

        The options are those of `run_with_cache`.
        """
        caches: list[ActivationCache] = []

        def run(inputs: Inputs) -> Output:
            output, cache = self.run_with_cache(inputs, **options)
            caches.append(cache)
            return output

        with self.running(run):
            yield caches

    def members(self, X_test: Any, y_test: Any = None) -> list[Inputs]:
        """What each member's network sees when the estimator predicts these rows.

        Every analysis takes these in place of a table. Those that score need `y_test`.
        """
        members: list[Inputs] = []

        def run(inputs: Inputs) -> Output:
            members.append(inputs if y_test is None else inputs.with_test_labels(y_test))
            n_classes = len(inputs.classes[0]) if self.cfg.task == "classification" else None
            return inputs.x.new_zeros(1, inputs.n_test, n_classes or self.cfg.d_out)

        with self.running(run):
            self._attached().estimator.predict(X_test)
        return members

    def ensemble(self, table: Table) -> EstimatorEnsemble:
        """For `influence`: the estimator's prediction of a table whose context it was fitted on."""
        return EstimatorEnsemble(self, self._attached(), table)

    def run_member(self, inputs: Inputs) -> Output:
        """Called by the estimator, from inside whatever precision and autograd mode it uses."""
        with torch.inference_mode(False), torch.autocast(self.device.type, enabled=False):
            own = _named(inputs).to(self.device, copy=True)  # not inference tensors
            return _runners.get().get(id(self), self)(own).detach()

    @contextmanager
    def running(self, run: Runner) -> Iterator[None]:
        """A scope in which this thread's members are given to `run`, and not to the network."""
        self._attached()
        if id(self) in _runners.get():
            raise InputError("caching() and members() cannot be used inside caching().")
        token = _runners.set({**_runners.get(), id(self): run})
        try:
            yield
        finally:
            _runners.reset(token)

    def _attached(self) -> Adapter:
        if self.adapter is None:
            raise InputError("The estimator is no longer attached. Call this inside attach().")
        return self.adapter


def _named(inputs: Inputs) -> Inputs:
    """With the frame's own names in place of positions."""
    names, encoding = column_names.get(), inputs.encoding
    if encoding is None or len(names) != len(encoding.columns):
        return inputs
    kept = tuple(names[j] if isinstance(j, int) else j for j in encoding.kept)
    return replace(inputs, encoding=replace(encoding, columns=names, kept=kept))
