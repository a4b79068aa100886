"""Whether each sublayer reads only the positions that it declares. Every shortcut rests on that."""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch

from hooked_tabular.components.sublayer import Sublayer
from hooked_tabular.core.layout import WHOLE, Crop, Resid
from hooked_tabular.core.run import Run
from hooked_tabular.custom.trial import Comparison, Trial, same

PARTS = slice(1, None), slice(0, 1)


@torch.no_grad()
def as_declared(trial: Trial) -> Iterator[Comparison]:
    for sublayer, streams in _streams(trial).items():
        if "anything" not in sublayer.mixing():
            run = Run(trial.layouts[sublayer.hook_in.stage], trial.points)
            yield from _one(trial, sublayer, run, *streams)


def _streams(trial: Trial) -> dict[Sublayer, list[Resid]]:
    """Each sublayer's input in the plain run, and the second stream of one that has it."""
    streams = {}

    def keep(sublayer: Any, arguments: tuple[Any, ...]) -> None:
        x, _, _, *source = arguments
        streams[sublayer] = [x, *source]

    with ExitStack() as hooks:
        for module in trial.model.modules():
            if isinstance(module, Sublayer):
                hooks.enter_context(module.register_forward_pre_hook(keep))
        trial.model.run_with_hooks(trial.inputs, [(list(trial.points), lambda x, hook: None)])
    return streams


def _one(
    trial: Trial, sublayer: Sublayer, run: Run, x: Resid, *source: Resid
) -> Iterator[Comparison]:
    mixes, whole = sublayer.mixing(), sublayer(x, run, WHOLE, *source)

    def gives(expected: Resid, fault: str, *streams: Resid, keep: Crop = WHOLE) -> Comparison:
        fault = f"{sublayer.path} declares mixes={tuple(mixes)}, but {fault}"
        try:
            return same(sublayer(streams[0], run, keep, *streams[1:]), expected, fault)
        except (IndexError, RuntimeError, ValueError) as error:  # it needed what was left out
            return Comparison(f"{fault}: {error}", False)

    def alone(crops: list[Crop], fault: str) -> list[Comparison]:
        parts = [crop for crop in crops if crop(x).numel()]
        found = [
            gives(crop(whole), fault, crop(x), *(crop(one) for one in source)) for crop in parts
        ]
        return sorted(found, key=lambda one: (one.passed, -one.error))[:1]

    if "tokens" not in mixes:
        crops = [Crop(tokens=part) for part in PARTS]
        yield from alone(crops, "depends on other tokens, or on a token's place")
    if "context" not in mixes:
        crops = [Crop(rows=part) for part in PARTS]
        yield from alone(crops, "depends on other rows, or on a row's place")
    elif "row" in sublayer.hook_in.axes:
        # One context serves many test rows: add an altered copy of them, ahead of the real ones.
        n_keys, test = run.layout.n_keys, run.layout.test_rows
        wider = torch.cat([x[:, :n_keys], trial.varied(x[:, test]), x[:, test]], dim=1)
        out = sublayer(
            wider, run.at(replace(run.layout, n_test=2 * run.layout.n_test)), WHOLE, *source
        )
        kept = torch.cat([out[:, :n_keys], out[:, test.stop :]], dim=1)
        fault = "depends on other test rows, or on a test row's place"
        yield same(kept, whole, f"{sublayer.path} declares mixes={tuple(mixes)}, but {fault}")
    if not source and "row" in sublayer.hook_in.axes:
        keep = Crop(slice(-run.layout.n_test, None), slice(-1, None))
        yield gives(keep(whole), "gives other values when asked for a part", x, keep=keep)
