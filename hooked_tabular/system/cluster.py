"""Doing the same work on many items, in this process or on a Dask cluster."""

from __future__ import annotations

import pickle
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, TypeVar

from hooked_tabular.errors import InputError

if TYPE_CHECKING:
    from distributed import Client, Future

Result = TypeVar("Result")

AHEAD = 4
"""Items for each of the cluster's threads that are under way or wait to be fetched."""


def spread(
    work: Callable[[Any, Any], Result], shared: Any, items: Iterable[Any], client: Client | None
) -> Iterator[Result]:
    """`work(shared, item)` for each item, in order. A cluster is sent `work` and `shared` once."""
    if client is None:
        yield from (work(shared, item) for item in items)
        return
    if not hasattr(client, "submit") or not hasattr(client, "nthreads"):
        raise InputError(f"client must be a dask.distributed.Client, not {client!r}.")
    import cloudpickle  # which comes with Dask

    # As bytes, which Dask does not look into; and as a task, which a lost worker cannot lose.
    try:
        sent = client.submit(bytes, cloudpickle.dumps((work, shared)), pure=False)
    except (pickle.PicklingError, TypeError) as error:
        raise InputError(f"A hook or a metric cannot be sent to the workers: {error}.") from None
    futures: deque[Future] = deque()
    most = AHEAD * max(1, sum(client.nthreads().values()))
    try:
        for item in items:
            futures.append(client.submit(_work, sent, cloudpickle.dumps(item), pure=False))
            if len(futures) >= most:
                yield futures.popleft().result()
        while futures:
            yield futures.popleft().result()
    finally:
        if futures and client.status == "running":
            client.cancel(list(futures))


def _work(sent: bytes, item: bytes) -> Any:
    work, shared = pickle.loads(sent)
    return work(shared, pickle.loads(item))
