"""Hooks that are attached to a model for as long as a `with` block lasts."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from threading import Lock, get_ident

from hooked_tabular.core.hooks import HookHandle, HookPoint
from hooked_tabular.core.run import HookList, named_hooks
from hooked_tabular.errors import HookError

_opening = Lock()


@contextmanager
def scope(
    points: Mapping[str, HookPoint], fwd_hooks: HookList, bwd_hooks: HookList
) -> Iterator[None]:
    forward, backward = (list(named_hooks(pairs, points)) for pairs in (fwd_hooks, bwd_hooks))
    thread, handles = get_ident(), []
    try:
        with _opening:
            owners = {handle.thread for point in points.values() for handle in tuple(point.handles)}
            if owners - {None, thread}:
                raise HookError(
                    "Another thread is inside `with model.hooks(…)`, whose hooks apply to every "
                    "run. Use run_with_hooks or run_with_cache(fwd_hooks=…), whose hooks belong "
                    "to one run."
                )
            for name, hook in forward:
                handles.append(HookHandle(hook, "fwd", points[name].handles, thread=thread))
            for name, hook in backward:
                handles.append(HookHandle(hook, "bwd", points[name].handles, thread=thread))
        yield
    finally:
        for handle in handles:
            handle.remove()
