"""Scoring an ablation along the total, direct and indirect paths."""

from collections.abc import Callable, Sequence
from itertools import product

import torch
from jaxtyping import Float
from torch import Tensor

from hooked_tabular.core.hooks import HookPoint
from hooked_tabular.core.layout import Resid
from hooked_tabular.model import HookedTabularTransformer
from hooked_tabular.sweeps.runs import SteppedRun, Values, frozen_crop, recording, sublayer_outputs

Path = tuple[str, str]
"""A kind of effect, and what it freezes."""
Scores = Float[Tensor, "variant test_row"]


class Paths:
    """One clean run, with the values that its frozen paths hold still."""

    def __init__(
        self,
        model: HookedTabularTransformer,
        run: SteppedRun,
        kinds: Sequence[str],
        freezes: Sequence[str],
        score: Callable[[Tensor], Tensor],
    ) -> None:
        self.model, self.layout, self.kinds, self.score = model, run.layout, kinds, score
        frozen_kinds = [kind for kind in kinds if kind != "te"]
        self.keys = [("te", "")] * ("te" in kinds) + list(product(frozen_kinds, freezes))
        points = {
            "sublayers": sublayer_outputs(model),
            "layers": [block.hook_write for block in model.blocks],
        }
        self.freezable = {freeze: points[freeze] for freeze in freezes if frozen_kinds}
        self.crop = frozen_crop(model, self.layout)
        wanted = [point for group in self.freezable.values() for point in group]
        with recording(wanted, self.crop) as self.clean:
            [self.clean_scores] = self._run(run.resid, 0, {})

    def scores(
        self, resid: Resid, layer: int, point: HookPoint, ablated: Resid, before: Values
    ) -> dict[Path, Scores]:
        """Given the input of the ablated block, and a batch of values for one of its points."""
        resid, scores = resid.expand(len(ablated), -1, -1, -1), {}
        reacted: Values = {}
        if "te" in self.kinds or "ie" in self.kinds:
            watched = [p for group in self.freezable.values() for p in group if "ie" in self.kinds]
            # Only what runs is recorded, which is what comes after the ablation.
            with recording([p for p in watched if p is not point], self.crop) as reacted:
                scores["te", ""] = self._run(resid, layer, before | {point: ablated})
        for freeze, points in self.freezable.items():
            clean = {p: self.clean[p] for p in points}
            if "de" in self.kinds:
                scores["de", freeze] = self._run(resid, layer, clean | {point: ablated})
            if "ie" in self.kinds:
                later = {p: reacted[p] for p in points if p in reacted}
                scores["ie", freeze] = self._run(resid, layer, clean | later)
        return {key: scores[key] for key in self.keys}

    def _run(self, resid: Resid, layer: int, frozen: Values) -> Scores:
        output = self.model.resume(resid, self.layout.repeated(len(resid)), layer, frozen)
        return torch.cat([self.score(variant) for variant in output.split(1)])
