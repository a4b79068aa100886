"""`HookedTabularTransformer`: the class that users hold."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from hooked_tabular.components.unembed import Output
from hooked_tabular.core import names, scopes
from hooked_tabular.core.config import Task
from hooked_tabular.core.hook_dict import HookDict
from hooked_tabular.core.hooks import HookFunction, Pass
from hooked_tabular.core.indices import Rows, Tokens
from hooked_tabular.core.run import HookList
from hooked_tabular.core.selection import Where
from hooked_tabular.data.inputs import Inputs
from hooked_tabular.data.table import Table
from hooked_tabular.errors import HookError, InputError, some
from hooked_tabular.model import saes, weight_views
from hooked_tabular.model.cache import ActivationCache, ReplayingCache, View
from hooked_tabular.model.loading import load, saved
from hooked_tabular.model.network import Network
from hooked_tabular.model.predictor import Predictor
from hooked_tabular.system import checksums, memory
from hooked_tabular.system.devices import Device, choose_device


class HookedTabularTransformer(Network):
    """A tabular foundation model whose every activation can be read and replaced.

    Load one with `from_pretrained`, or pass a config for random weights. It is a torch module.

    Attributes:
        cfg: Its config, with the task and the sizes.
        device: Where its weights are.
        dtype: Their precision.
        stages: The names of its stacks of blocks, in running order. The last is "blocks".
        embed: The module that makes the first stream.
        unembed: The head. `model.unembed(resid, layout)` gives the output for a final stream.
    """

    checkpoint: Path | None = None
    """The file that the weights were read from."""
    _hashed: tuple[bytes, str] | None = None

    @property
    def W_Q(self) -> dict[str, Float[Tensor, "layer head d_model d_head"]]:
        """`W_Q[sublayer]` copies that attention's query weights: `[layer, head, d_model, d_head]`.

        Test rows may meet other weights than these, so take products from `QK` and `OV`.
        """
        return weight_views.stacked(self, "W_Q")

    @property
    def W_K(self) -> dict[str, Float[Tensor, "layer head d_model d_head"]]:
        """The key weights, as for `W_Q`."""
        return weight_views.stacked(self, "W_K")

    @property
    def W_V(self) -> dict[str, Float[Tensor, "layer head d_model d_head"]]:
        """The value weights, as for `W_Q`."""
        return weight_views.stacked(self, "W_V")

    @property
    def W_O(self) -> dict[str, Float[Tensor, "layer head d_head d_model"]]:
        """The output weights, as for `W_Q` but `[layer, head, d_head, d_model]`."""
        return weight_views.stacked(self, "W_O")

    @property
    def W_in(self) -> dict[str, Float[Tensor, "layer d_model d_mlp"]]:
        """`W_in[sublayer]` copies that MLP's input weights: `[layer, d_model, d_mlp]`."""
        return weight_views.stacked(self, "W_in")

    @property
    def W_out(self) -> dict[str, Float[Tensor, "layer d_mlp d_model"]]:
        """An MLP's output weights, as for `W_in` but `[layer, d_mlp, d_model]`."""
        return weight_views.stacked(self, "W_out")

    @property
    def QK(self) -> dict[str, weight_views.ByRole]:
        """`QK[sublayer][role]` is W_Q W_Kᵀ as `[layer, head, d_model, d_model]`.

        The role is that of the attending row, "context" or "test". In TabPFN, for one, a test row
        reads the first head's keys in every head. Biases and 1/√d are left out.
        """
        return weight_views.products(self, "QK")

    @property
    def OV(self) -> dict[str, weight_views.ByRole]:
        """`OV[sublayer][role]` is W_V W_O, in the same way."""
        return weight_views.products(self, "OV")

    @classmethod
    def from_pretrained(
        cls,
        name_or_path: str | Path,
        task: Task | None = None,
        device: Device = None,
        dtype: torch.dtype = torch.float32,
    ) -> HookedTabularTransformer:
        """Load a registered name, a publisher's checkpoint, or a `save_pretrained` folder.

        The device defaults to CUDA where there is one.
        """
        model, path = load.load(cls, name_or_path, task, choose_device(device), dtype)
        model.checkpoint = path
        return model

    def save_pretrained(self, folder: str | Path) -> None:
        """Write the config and weights, which `from_pretrained(folder)` reads back."""
        saved.write(Path(folder), self.cfg, self.state_dict())

    def weights_hash(self) -> str:
        """SHA-256 of the current weights, whatever file they came from."""
        now = checksums.quick(self)
        if self._hashed is None or self._hashed[0] != now:
            self._hashed = now, checksums.sha256(self)
        return self._hashed[1]

    def __repr__(self) -> str:
        cfg, millions = self.cfg, sum(weight.numel() for weight in self.parameters()) / 1e6
        lines = [
            f"HookedTabularTransformer: {cfg.family}, {cfg.task}, {millions:,.1f}M parameters in "
            f"{str(self.dtype).removeprefix('torch.')} on {self.device}"
        ]
        for stage in self.stages:
            blocks = self.blocks_of(stage)
            heads = max(getattr(s, "n_heads", 0) for s in blocks[0].sublayers.values())
            lines.append(
                f"  {stage}: {len(blocks)} × ({', '.join(blocks[0].sublayers)}), "
                f"d_model {blocks[0].hook_write.sizes['d_model']}, {heads} heads"
            )
        n_hooks = sum(len(point.handles) for point in self.points.values())
        in_use = f"{n_hooks} hook{'s' * (n_hooks != 1)} attached"
        return "\n".join([*lines, f"  {len(self.points)} hook points, {in_use}"])

    @property
    def hook_dict(self) -> HookDict:
        """Every hook point by name. It prints as a table, and has `to_frame()`."""
        return HookDict(self.points)

    def add_hook(
        self,
        name: names.NamesFilter,
        hook: HookFunction,
        dir: Pass = "fwd",
        is_permanent: bool = False,
    ) -> None:
        """Attach `hook(activation, hook)` until `reset_hooks`."""
        points = self.points
        for match in names.select(name, points):
            points[match].add_hook(hook, dir, is_permanent)

    def reset_hooks(self, clear_contexts: bool = True, including_permanent: bool = False) -> None:
        """Remove everything that is attached to the model, but for permanent hooks."""
        for point in self.points.values():
            for handle in tuple(point.handles):
                if including_permanent or not handle.permanent:
                    handle.remove()
            if clear_contexts:
                point.ctx.clear()

    @contextmanager
    def hooks(
        self, fwd_hooks: HookList = (), bwd_hooks: HookList = ()
    ) -> Iterator[HookedTabularTransformer]:
        """A scope in which these `(name or filter, function)` pairs are attached.

        They apply to every run of the model, in any thread, so a second thread's scope is refused.
        A backward hook belongs to the runs made in the scope, whenever their gradients are taken.
        """
        with scopes.scope(self.points, fwd_hooks, bwd_hooks):
            yield self

    @contextmanager
    def saes(
        self, dictionaries: saes.Dictionaries, keep_error: bool = True
    ) -> Iterator[HookedTabularTransformer]:
        """A scope in which each dictionary's latents are the hook point `site + ".hook_latents"`.

        As with `hooks`, it applies to every run, and a second thread's scope is refused.

        Args:
            dictionaries: One from `sae.train` or `sae.load`, a list of them, or a dict by site.
            keep_error: Add back what the dictionary fails to rebuild, so that only an edit to its
                latents changes the run. Otherwise its output replaces the activation.
        """
        with saes.attached(self, dictionaries, keep_error):
            yield self

    def run_with_hooks(
        self,
        inputs: Table | Inputs,
        fwd_hooks: HookList = (),
        bwd_hooks: HookList = (),
        grad: bool = False,
    ) -> Output:
        """One run with these hooks, which no other run sees."""
        bwd_hooks = list(bwd_hooks)
        grad = grad or bool(bwd_hooks)
        inputs, run = self.start(inputs, grad=grad)
        own = run.with_hooks(fwd_hooks, bwd_hooks)
        waiting = own.seen - run.seen
        own = own.with_recorder(waiting, lambda before, after, point: waiting.discard(point.name))
        output = self.complete(inputs, own, grad)
        if waiting:
            raise HookError(f"The run never reached {some(sorted(waiting))}: no module calls it.")
        return output

    def run_with_cache(
        self,
        inputs: Table | Inputs,
        names_filter: names.NamesFilter | None = None,
        rows: Rows = None,
        tokens: Tokens = None,
        device: Device = None,
        remove_batch_dim: bool = False,
        incl_bwd: bool = False,
        dtype: torch.dtype | None = None,
        grad: bool = False,
        fwd_hooks: HookList = (),
    ) -> tuple[Output, ActivationCache]:
        """One run, and its activations.

        Without `names_filter` every name is available: the cache stores block inputs, and replays
        a block when it is indexed. With it, exactly the named entries are stored. `rows` and
        `tokens` select within each entry; `device` and `dtype` apply to the entries only. With
        `incl_bwd`, call `.backward()` on a score of the output to fill `cache[name + "_grad"]`.
        `fwd_hooks` apply to this run alone.
        """
        inputs, run = self.start(inputs, fwd_hooks, grad or incl_bwd)
        view = View(Where(rows, tokens), device, dtype, remove_batch_dim)
        layouts = self.layouts(inputs)
        cache: ActivationCache
        if names_filter is None:
            cache = ReplayingCache(self, run, layouts, view, incl_bwd)
        else:
            chosen = names.select(names_filter, run.points)
            cache = ActivationCache(run.points, chosen, layouts, view, incl_bwd)
        run, size = cache.filled_by(run), cache.storage_bytes(self.dtype)
        advice = (
            'Name fewer entries in names_filter, and select with rows="test" or tokens="label".'
        )
        memory.require(size, store := torch.device(device or self.device), "This cache", advice)
        held = size if store.type == self.device.type else 0
        self.require_memory(layouts, grad or incl_bwd, run, held, "This cache's run", advice)
        output = self.complete(inputs, run, grad or incl_bwd)
        if incl_bwd:
            output = output.view_as(output)  # a node ahead of every hook point in the backward pass
            cache.await_backward(output)
        return output, cache

    def decode(
        self, output: Float[Tensor, "*depth batch test_row output"], inputs: Table | Inputs
    ) -> Tensor:
        """Class probabilities, or predictions in the target's units, at the model's temperature."""
        inputs = self.encode(inputs)
        if output.ndim > 3:  # a depth at a time, as a regressor's thousands of bins are large
            return torch.stack([self.decode(one, inputs) for one in output])
        output = output.to(torch.promote_types(output.dtype, torch.float32))
        readout, temperature = self.unembed.readout, self.cfg.temperature
        if readout is None:
            return _finite((output / temperature).softmax(dim=-1))
        prediction = _finite(readout(output, temperature))
        if not inputs.encoding:
            return prediction
        in_units = inputs.encoding.to_units(prediction)  # in float64, which CUDA has too
        return in_units.to(output.device) if output.is_cuda else in_units

    @torch.no_grad()
    def predict_proba(self, table: Table | Inputs) -> np.ndarray:
        """`[test row, class]`, in the order of `layout.classes`, which for a table is sorted.

        `Inputs` built directly keep their batch axis.
        """
        if self.cfg.task != "classification":
            raise InputError("predict_proba needs a classifier, and this model is a regressor.")
        inputs = self.encode(table)
        return _unbatch(self.decode(self(inputs), inputs).cpu().numpy(), inputs)

    @torch.no_grad()
    def predict(self, table: Table | Inputs) -> np.ndarray:
        """The likeliest class or the predicted value of each test row, as the table writes it."""
        inputs = self.encode(table)
        decoded = self.decode(self(inputs), inputs)
        if self.cfg.task == "regression":
            return _unbatch(decoded.cpu().numpy(), inputs)
        winners = zip(inputs.classes, decoded.argmax(dim=-1), strict=True)
        labels = torch.stack([classes[best] for classes, best in winners])
        return _unbatch(inputs.original_labels(labels), inputs)

    def with_context(self, table: Table) -> Predictor:
        """Run the table's context once, for a fitted scikit-learn estimator of any new rows."""
        return Predictor(self, table)


def _finite(decoded: Tensor) -> Tensor:
    if not decoded.is_meta and not decoded.isfinite().all():
        raise InputError(
            "The model's output holds NaN or infinity, so it is no prediction. A hook, a weight or "
            "a cell of raw Inputs made it so, or half precision overflowed."
        )
    return decoded


def _unbatch(values: np.ndarray, inputs: Inputs) -> np.ndarray:
    return values[0] if inputs.encoding and len(values) == 1 else values
