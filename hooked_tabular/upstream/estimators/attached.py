"""The model that stands in for an estimator's network."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from types import MappingProxyType
from typing import Any

import torch

from hooked_tabular.components.unembed import Output
from hooked_tabular.data.inputs import Inputs
from hooked_tabular.errors import InputError
from hooked_tabular.model import HookedTabularTransformer
from hooked_tabular.model.cache import ActivationCache

Runner = Callable[[Inputs], Output]

_runners: ContextVar[Mapping[int, Runner]] = ContextVar("runners", default=MappingProxyType({}))
"""By a model's id, what runs its members in this thread, in place of the plain pass."""


class AttachedModel(HookedTabularTransformer):
    """A copy of an estimator's network, in float32, which runs in its place.

    Each ensemble member is a run of its own, so a hook fires once per member. `hook.layout.member`
    is its number, and `hook.layout.classes` the order of its logits.
    """

    predict_attached: Callable[[Any], object] | None = None
    """The estimator's `predict`, while it is attached."""

    def __getstate__(self) -> dict[str, Any]:
        """A copy, such as a worker's, is attached to no estimator."""
        return super().__getstate__() | {"predict_attached": None}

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

        with self._running(run):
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

        with self._running(run):
            assert self.predict_attached is not None
            self.predict_attached(X_test)
        return members

    def run_member(self, inputs: Inputs) -> Output:
        """Called by the estimator, from inside whatever precision and autograd mode it uses."""
        with torch.inference_mode(False), torch.autocast(self.device.type, enabled=False):
            own = inputs.to(self.device, copy=True)  # not inference tensors
            return _runners.get().get(id(self), self)(own).detach()

    @contextmanager
    def _running(self, run: Runner) -> Iterator[None]:
        if self.predict_attached is None:
            raise InputError("The estimator is no longer attached. Call this inside attach().")
        if id(self) in _runners.get():
            raise InputError("caching() and members() cannot be used inside caching().")
        token = _runners.set({**_runners.get(), id(self): run})
        try:
            yield
        finally:
            _runners.reset(token)
