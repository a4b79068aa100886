"""Hooks and dictionaries that are attached to a model for as long as a `with` block lasts."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from threading import Lock, get_ident

from hooked_tabular.core.hooks import HookHandle, HookPoint, Use
from hooked_tabular.core.run import HookList, named_hooks
from hooked_tabular.errors import HookError

Attachment = tuple[str, Callable, Use]

_opening = Lock()


def scope(
    points: Mapping[str, HookPoint], fwd_hooks: HookList, bwd_hooks: HookList
) -> AbstractContextManager[None]:
    hooks: list[Attachment] = [(*pair, "fwd") for pair in named_hooks(fwd_hooks, points)]
    hooks += [(*pair, "bwd") for pair in named_hooks(bwd_hooks, points)]
    return attaching(points, hooks)


@contextmanager
def attaching(points: Mapping[str, HookPoint], added: Sequence[Attachment]) -> Iterator[None]:
    thread, handles = get_ident(), []
    try:
        with _opening:
            owners = {handle.thread for point in points.values() for handle in tuple(point.handles)}
            if owners - {None, thread}:
                raise HookError(
                    "Another thread is inside `with model.hooks(…)` or `with model.saes(…)`, which "
                    "apply to every run. Use run_with_hooks or run_with_cache(fwd_hooks=…), whose "
                    "hooks belong to one run."
                )
            for name, function, use in added:
                permanent = use == "latents"  # `reset_hooks` leaves a dictionary
                handles.append(HookHandle(function, use, points[name].handles, permanent, thread))
        yield
    finally:
        for handle in handles:
            handle.remove()
