"""Attaching dictionaries to a model, so that their latents are hook points."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING

from hooked_tabular.core import latents, names, scopes
from hooked_tabular.errors import HookError, InputError

if TYPE_CHECKING:
    from hooked_tabular.model.transformer import HookedTabularTransformer
    from hooked_tabular.sae import Dictionary

    Dictionaries = Dictionary | Iterable[Dictionary] | Mapping[names.Name, Dictionary]


@contextmanager
def attached(
    model: HookedTabularTransformer, dictionaries: Dictionaries, keep_error: bool
) -> Iterator[None]:
    given: list[tuple[names.Name | None, Dictionary]]
    if isinstance(dictionaries, Mapping):
        given = list(dictionaries.items())
    else:
        listed = dictionaries if isinstance(dictionaries, Iterable) else [dictionaries]
        given = [(None, dictionary) for dictionary in listed]
    points, added = model.points, list[scopes.Attachment]()
    taken = set(latents.by_site(points))
    for name, dictionary in given:
        if not hasattr(dictionary, "site_in"):
            raise InputError(
                f"model.saes takes what sae.train or sae.load returns, not a "
                f"{type(dictionary).__name__}. For any other module, use interventions.splice."
            )
        region, reads = dictionary.site_in(model, name)
        point = latents.LatentPoint(region, dictionary, keep_error, reads)
        if point.site in taken:
            raise HookError(f"{point.site!r} has a dictionary already, here or in another thread.")
        taken.add(point.site)
        added.append((point.site, point, "latents"))
    with scopes.attaching(points, added):
        yield
