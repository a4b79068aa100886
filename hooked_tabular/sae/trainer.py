"""The optimisation itself, on a pool of vectors. It knows nothing of models or tables."""

from collections.abc import Mapping
from dataclasses import asdict

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

from hooked_tabular.core.run import require_gradients
from hooked_tabular.errors import InputError
from hooked_tabular.sae.dictionary import Dictionary
from hooked_tabular.sae.settings import Settings
from hooked_tabular.system import memory

Pool = Float[Tensor | np.ndarray, "sample width"]
"""Each line is what the dictionary reads and then, for a transcoder, what it should write."""

SAMPLE = 8192
"""The vectors from which the centre, the scale and the threshold are found."""
WARM_UP = 10
RARE = 0.05
"""A latent counts as dying while it fires at less than this share of the mean rate."""
REVIVAL = 0.5
"""How fast a dying latent's scores are raised, in units of the learning rate."""


class Trainer:
    """Works on vectors that are centred and have a mean square length of 1.

    A step's randomness depends on the seed and the step's number alone, so a run resumes exactly.

    Args:
        d_in: The width of what is read. A pool that is wider holds a transcoder's targets.
        at_random: Start from random directions, and not from those of the pool's vectors.
    """

    def __init__(
        self,
        settings: Settings,
        pool: Pool,
        d_in: int,
        device: torch.device,
        at_random: bool = False,
    ) -> None:
        require_gradients()
        self.settings, self.d_in, self.device, self.step = settings, d_in, device, 0
        self.transcoder, n = pool.shape[1] > d_in, settings.n_latents
        check_memory(settings, pool.shape[1], device)
        rng = np.random.default_rng([settings.seed])
        sample = self._drawn(pool, rng, SAMPLE)
        self.centre = sample.mean(dim=0)
        parts = (sample - self.centre).tensor_split([d_in] * self.transcoder, dim=1)
        sizes = [part.square().sum(dim=1).mean().sqrt() for part in parts]
        if not min(sizes) > 1e-6 * self.centre.norm():
            raise InputError("The vectors are all the same, so there is nothing to learn.")
        self.scale = torch.cat([s.expand(p.shape[1]) for s, p in zip(sizes, parts, strict=True)])
        noise = torch.from_numpy(rng.standard_normal((n, pool.shape[1]), np.float32)).to(device)
        starts = noise if at_random else self._standard(self._drawn(pool, rng, n)) + 0.03 * noise
        encoder, self.decoder = (F.normalize(part) for part in self._split(starts))
        self.encoder, self.b_enc = encoder, encoder.new_zeros(n)
        self.b_dec = torch.zeros_like(self.decoder[0])
        x, y = self._split(self._standard(sample[: settings.batch_size]))
        output = self._output(x)[0]
        self.encoder *= ((output * y).sum() / output.square().sum()).nan_to_num().clamp(min=1e-3)
        self.rates = encoder.new_ones(n)
        """How often each latent has fired of late, as a share of the mean rate."""
        self.weights = [self.encoder, self.b_enc, self.decoder, self.b_dec]
        for weight in self.weights:
            weight.requires_grad_()
        self.optimiser = torch.optim.Adam(self.weights, betas=(0.9, 0.99), fused=True)

    def advance(self, pool: Pool) -> None:
        """One step, on a batch that is drawn from the pool."""
        settings = self.settings
        rng = np.random.default_rng([settings.seed, 1 + self.step])
        x, y = self._split(self._standard(self._drawn(pool, rng, settings.batch_size)))
        share = min(1, (self.step + 1) / WARM_UP, 2 * (1 - self.step / settings.steps))
        rate = self.optimiser.param_groups[0]["lr"] = settings.learning_rate * share
        with torch.enable_grad():
            output, latents, values = self._output(x)
            self.optimiser.zero_grad()
            ((output - y).square().sum() / len(x)).backward()
        with torch.no_grad():
            # The decoder's rows keep a length of 1, so Adam must not see the pull along them.
            decoder, gradient = self.decoder, self.decoder.grad
            assert gradient is not None
            gradient -= (gradient * decoder).sum(dim=1, keepdim=True) * decoder
            self.optimiser.step()
            decoder /= decoder.norm(dim=1, keepdim=True)
            fired = torch.zeros_like(self.rates).index_add_(0, latents, values.sign())
            self.rates.lerp_(fired * (settings.n_latents / len(latents)), 0.1)
            # A latent that never wins gets no gradient, so its scores grow until it wins again.
            boost = (self.rates < RARE) * (REVIVAL * rate)
            self.encoder *= 1 + boost[:, None]
            self.b_enc += boost
        self.step += 1

    @torch.no_grad()
    def dictionary(self, pool: Pool) -> Dictionary:
        """The current weights in the vectors' own units. Its decoder's rows have length 1."""
        settings, threshold = self.settings, 0.0
        if not all(weight.isfinite().all() for weight in self.weights):
            raise InputError("Training diverged. Lower learning_rate.")
        (centre_in, centre_out), (scale_in, scale_out) = map(self._split, (self.centre, self.scale))
        W_enc, b_dec = self.encoder.T * (scale_out[0] / scale_in[0]), self.b_dec * scale_out
        b_dec += centre_out
        b_enc = self.b_enc * scale_out[0] - (centre_in - (0 if self.transcoder else b_dec)) @ W_enc
        if settings.kind == "batchtopk":  # the score that leaves a mean of k, whatever the batch
            sample = self._drawn(pool, np.random.default_rng([settings.seed]), SAMPLE)
            batches = self._split(self._standard(sample))[0].split(settings.batch_size)
            least = torch.stack([self._output(x)[2].min() for x in batches])
            threshold = float(least.mean() * scale_out[0])
        k = settings.k if settings.kind == "topk" else None
        record = {"settings": asdict(settings)}
        weights = W_enc, b_enc, self.decoder, b_dec
        return Dictionary(*weights, threshold, k, self.transcoder, record=record)

    def state(self) -> dict[str, Tensor]:
        """All that `restore` needs."""
        state = {"step": torch.tensor(self.step)} | self._own()
        for i, moments in self.optimiser.state_dict()["state"].items():
            state |= {f"adam.{i}.{name}": x for name, x in moments.items()}
        return state

    @torch.no_grad()
    def restore(self, state: Mapping[str, Tensor]) -> None:
        self.step, adam = int(state["step"]), self.optimiser.state_dict()
        for name, own in self._own().items():
            own.copy_(state[name])
        for key in (key for key in state if key.startswith("adam.")):
            _, i, name = key.split(".")
            adam["state"].setdefault(int(i), {})[name] = state[key].clone()
        self.optimiser.load_state_dict(adam)

    def _own(self) -> dict[str, Tensor]:
        names = "centre", "scale", "rates", "encoder", "b_enc", "decoder", "b_dec"
        return {name: getattr(self, name) for name in names}

    def _output(
        self, x: Float[Tensor, "batch d_in"]
    ) -> tuple[Float[Tensor, "batch d_out"], Int[Tensor, " chosen"], Float[Tensor, " chosen"]]:
        """The output, and the chosen latents with their values.

        Only the choice looks at every latent. The rest, and all gradients, cost k to a vector.
        """
        k, n, places = (
            self.settings.k,
            self.settings.n_latents,
            torch.arange(len(x), device=x.device),
        )
        with torch.no_grad():
            scores = torch.addmm(self.b_enc, x, self.encoder.T)
        if self.settings.kind == "topk":
            latents, starts = scores.topk(k, sorted=False).indices, places * k
            read = x[:, None]
        else:
            chosen = scores.flatten().topk(k * len(x), sorted=False).indices.sort().values
            latents, starts = chosen % n, torch.searchsorted(chosen, places * n)
            read = x[chosen // n]
        values = (F.embedding(latents, self.encoder) * read).sum(dim=-1).flatten()
        latents = latents.flatten()
        values = (values + self.b_enc.index_select(0, latents)).relu()
        sums = F.embedding_bag(latents, self.decoder, starts, mode="sum", per_sample_weights=values)
        return sums + self.b_dec, latents, values

    def _drawn(self, pool: Pool, rng: np.random.Generator, n: int) -> Tensor:
        places = rng.integers(len(pool), size=n)
        if isinstance(pool, Tensor):
            lines = pool.index_select(0, torch.from_numpy(places).to(pool.device))
        else:
            lines = torch.from_numpy(pool[places])
        return lines.to(self.device, torch.float32)

    def _standard(self, lines: Tensor) -> Tensor:
        return (lines - self.centre) / self.scale

    def _split(self, lines: Tensor) -> tuple[Tensor, Tensor]:
        """What is read, and what should be written."""
        return lines[..., : self.d_in], lines[..., self.d_in :] if self.transcoder else lines


def check_memory(settings: Settings, width: int, device: torch.device) -> None:
    weights = 2 * settings.n_latents * width
    step = settings.batch_size * (settings.n_latents + 2 * settings.k * width)
    advice = "Lower n_latents or batch_size."
    memory.require(4 * (5 * weights + 2 * step), device, "Training this dictionary", advice)
