"""`Dictionary`: a sparse autoencoder or a transcoder, and the record of where it belongs."""

from __future__ import annotations

from collections.abc import Mapping
from copy import deepcopy
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor, nn

from hooked_tabular.core import names
from hooked_tabular.errors import InputError, check_choice
from hooked_tabular.model import HookedTabularTransformer
from hooked_tabular.sae import sites
from hooked_tabular.system.formats import Format

FORMAT = Format("hooked_tabular.dictionary", 1, "a saved dictionary")
LATENTS_AT_ONCE = 2**22
"""Values that an analysis holds, however many vectors a table has."""


@dataclass(frozen=True)
class Home:
    """Where a dictionary belongs. It is refused at any other site and on any other weights.

    Args:
        site: The full name of the activation that it rebuilds.
        rows: The role of the rows that it is for; None for all.
        tokens: The role of the tokens that it is for; None for all.
        weights_hash: The model's; None for any model.
        family: The model's, for messages.
        seed: The model's `cfg.seed`, which draws the column codes of some families.
    """

    site: str | None = None
    rows: sites.RowRole = None
    tokens: sites.TokenRole = None
    weights_hash: str | None = None
    family: str | None = None
    seed: int | None = None

    def __post_init__(self) -> None:
        sites.check_roles(self.rows, self.tokens)

    def on(self, model: HookedTabularTransformer) -> Home:
        """The same place in this model."""
        cfg = model.cfg
        return replace(self, weights_hash=model.weights_hash(), family=cfg.family, seed=cfg.seed)


class Dictionary(nn.Module):
    """Rebuilds a vector from a few latents, in the activation's own units.

    The scores are `(x - b_dec) @ W_enc + b_enc`. The latents are the scores that pass `threshold`
    and, with `k`, are among the vector's `k` largest. The output is `latents @ W_dec + b_dec`.

    Args:
        threshold: One number, or one for each latent.
        transcoder: It reads an MLP's input and predicts its output, and does not subtract `b_dec`.
        record: How it was made, as anything that JSON can hold.
    """

    W_enc: Float[Tensor, "d_in latent"]
    """The encoder's weights."""
    b_enc: Float[Tensor, " latent"]
    """The encoder's bias."""
    W_dec: Float[Tensor, "latent d_out"]
    """Each latent's direction in the activation."""
    b_dec: Float[Tensor, " d_out"]
    """The decoder's bias."""
    threshold: Float[Tensor, " latent"]

    def __init__(
        self,
        W_enc: Tensor,
        b_enc: Tensor,
        W_dec: Tensor,
        b_dec: Tensor,
        threshold: Tensor | float = 0.0,
        k: int | None = None,
        transcoder: bool = False,
        home: Home | None = None,
        record: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__()
        if W_enc.ndim != 2 or W_dec.ndim != 2:
            raise InputError("W_enc must be [d_in, latent], and W_dec [latent, d_out].")
        (d_in, n), d_out = W_enc.shape, W_dec.shape[1] if transcoder else len(W_enc)
        threshold = torch.as_tensor(threshold)
        for name, weight, shape in (
            ("W_enc", W_enc, (d_in, n)),
            ("b_enc", b_enc, (n,)),
            ("W_dec", W_dec, (n, d_out)),
            ("b_dec", b_dec, (d_out,)),
            ("threshold", threshold if threshold.ndim else threshold.expand(n), (n,)),
        ):
            if weight.shape != shape:
                raise InputError(
                    f"With W_enc of {(d_in, n)}, {name} must be {shape}, not {tuple(weight.shape)}."
                )
            if not weight.isfinite().all():
                raise InputError(f"{name} holds NaN or infinity.")
            own = weight.detach().to(W_enc.device, torch.float32, copy=True).contiguous()
            self.register_parameter(name, nn.Parameter(own, requires_grad=False))
        if k is not None and not (isinstance(k, int) and 1 <= k <= n):
            raise InputError(f"k must be a whole number from 1 to the {n} latents, not {k!r}.")
        self.k, self.transcoder = k, transcoder
        self.home, self.record = home or Home(), dict(record or {})

    @property
    def n_latents(self) -> int:
        """The number of latents."""
        return len(self.W_dec)

    @property
    def hook_name(self) -> str:
        """The name that its latents have inside `model.saes`."""
        if self.home.site is None:
            raise InputError("This dictionary records no site. Give it one with moved(site=…).")
        return f"{self.home.site}.hook_latents"

    def encode(self, x: Float[Tensor | np.ndarray, "... d_in"]) -> Float[Tensor, "... latent"]:
        """Each vector's latents, which depend on no other vector. Heads go end to end."""
        x = self._own(x, len(self.W_enc), "vectors")
        scores = (x if self.transcoder else x - self.b_dec) @ self.W_enc + self.b_enc
        if self.k is not None:
            values, largest = scores.topk(self.k, sorted=False)
            scores = torch.zeros_like(scores).scatter(-1, largest, values)
        return scores.relu() * (scores > self.threshold)

    def decode(
        self, latents: Float[Tensor | np.ndarray, "... latent"]
    ) -> Float[Tensor, "... d_out"]:
        """The vector that these latents stand for."""
        return self._own(latents, self.n_latents, "latents") @ self.W_dec + self.b_dec

    def forward(self, x: Float[Tensor | np.ndarray, "... d_in"]) -> Float[Tensor, "... d_out"]:
        """The rebuilt vectors: `decode(encode(x))`."""
        return self.decode(self.encode(x))

    def moved(self, model: HookedTabularTransformer | None = None, **place: Any) -> Dictionary:
        """A copy for use where it was not trained: another `model`, `site`, `rows` or `tokens`."""
        for name in place:
            check_choice("What a dictionary can be moved to", name, ("site", "rows", "tokens"))
        copy = deepcopy(self)
        copy.home = replace(self.home if model is None else self.home.on(model), **place)
        return copy

    def site_in(
        self, model: HookedTabularTransformer, name: names.Name | None = None
    ) -> sites.Site:
        """Its site in this model, which must be the named one. Refused if it does not belong."""
        home = self.home
        if (name := name or home.site) is None:
            raise InputError("This dictionary records no site. Give it one with moved(site=…).")
        is_own = home.weights_hash is None or home.weights_hash == model.weights_hash()
        if not is_own or home.seed not in (None, model.cfg.seed):
            raise InputError(
                f"This dictionary was trained on other weights ({home.family}, seed {home.seed}), "
                "or in another precision. To use it all the same, pass dictionary.moved(model)."
            )
        site = sites.find(model, name, home.rows, home.tokens, self.transcoder)
        found = site.name
        if home.site is not None and names.resolve(home.site, model.points) != found:
            raise InputError(
                f"This dictionary is for {home.site!r}, not {found!r}. To use it there all the "
                f"same, pass dictionary.moved(site={found!r})."
            )
        if {len(self.W_enc), len(self.b_dec)} != {site.region.width}:
            raise InputError(
                f"{found!r} has vectors of width {site.region.width}, and this dictionary maps "
                f"{len(self.W_enc)} to {len(self.b_dec)}."
            )
        return site

    def save(self, path: str | Path) -> None:
        """Write one safetensors file, which `sae.load` reads back."""
        fields = {"k": self.k, "transcoder": self.transcoder, "record": self.record}
        FORMAT.write_tensors(Path(path), self.state_dict(), fields | {"home": asdict(self.home)})

    def extra_repr(self) -> str:
        rule = "above a threshold" if self.k is None else f"the top {self.k}"
        return (
            f"{'transcoder' if self.transcoder else 'autoencoder'} of width {len(self.W_enc)}, "
            f"{self.n_latents} latents, {rule}, site={self.home.site!r}, "
            f"rows={self.home.rows!r}, tokens={self.home.tokens!r}"
        )

    def _own(self, x: Tensor | np.ndarray, width: int, what: str) -> Tensor:
        x = x if isinstance(x, Tensor) else torch.tensor(np.array(x))
        if x.shape[-1:] != (width,):
            raise InputError(f"Expected {what} as [..., {width}], not {tuple(x.shape)}.")
        return x.to(self.W_enc)
