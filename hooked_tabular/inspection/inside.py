"""The page's second view: attention and the logit lens, all from one pass."""

from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from hooked_tabular.components import patterns
from hooked_tabular.components.attention import Attention, FeatureAttention, SampleAttention
from hooked_tabular.core.hooks import HookPoint
from hooked_tabular.core.run import Values
from hooked_tabular.influence.ensemble import Ensemble
from hooked_tabular.model import HookedTabularTransformer

TOP_ROWS, TOP_TOKENS = 10, 25


class Inside:
    """An ensemble's first member. Every head axis ends with one more entry, the heads' mean."""

    @torch.no_grad()
    def __init__(self, ensemble: Ensemble) -> None:
        model, self.ensemble = ensemble.model, ensemble
        inputs, run = model.start(ensemble.members[0])
        self.layouts = model.layouts(inputs)
        self.across = _sites(model, "blocks", SampleAttention)
        with_tokens = [stage for stage in model.stages if _sites(model, stage, FeatureAttention)]
        self.stage = with_tokens[-1] if with_tokens else "blocks"
        self.within = _sites(model, self.stage, FeatureAttention)
        self._found: dict[str, dict[str, Tensor]] = {}
        sources = {site: patterns.sources(site, run) for site in (*self.across, *self.within)}
        owners = {name: site for site, names in sources.items() for name in names}
        seen: Values = {}

        def record(before: Tensor, after: Tensor, point: HookPoint) -> None:
            seen[point.name], site = after[0], owners[point.name]
            if point.name == sources[site][-1]:
                self._found[site.path] = self._summary(site, seen)
                seen.clear()

        recorded, streams = run.recording(model.depths(), model.unembed.needs(run))
        recorded = recorded.with_recorder(owners, record)
        model.advance(model.embedded(inputs, recorded), recorded, range(len(model.blocks)))
        outputs = torch.stack([model.unembed.decode(streams[n], run) for n in model.depths()])
        self.lens = model.decode(outputs, inputs)[:, 0].cpu().numpy()
        if ensemble.classes is not None:
            own = pd.Index(inputs.original_labels(inputs.classes[0]))
            self.lens = self.lens[..., own.get_indexer(ensemble.classes)]

    def _summary(self, site: Attention, seen: Values) -> dict[str, Tensor]:
        """Each part is `[head, test row, …]`."""
        layout = self.layouts[site.hook_q.stage]
        rows = layout.row_indices("test").to(self.ensemble.model.device)
        tokens = [-1] if layout.has_label else layout.token_indices("cls").tolist()
        weights = torch.stack(list(patterns.rebuilt(site, seen, layout, rows, tokens))).mean(dim=0)
        if isinstance(site, FeatureAttention):
            return _top(_with_mean(weights.cpu()), TOP_TOKENS)
        weights, ensemble = weights[..., layout.context_rows].cpu().double(), self.ensemble
        places = torch.as_tensor(ensemble.places[0], device="cpu")
        y, top = ensemble.y_context[places], _top(_with_mean(weights), TOP_ROWS)
        values = (
            ensemble.to_units(y) if ensemble.classes is None else torch.eye(int(y.max()) + 1)[y]
        )
        shares = weights / weights.sum(dim=-1, keepdim=True).clamp(min=1e-300)
        return top | {"index": places[top["index"]], "votes": _with_mean(shares @ values.double())}

    def row(self, place: int, classes: list[int] | None) -> dict[str, Any]:
        """Plain data for one test row. The first of a classifier's `classes` is its prediction."""

        def gather(sites: list[Attention], part: str) -> np.ndarray:
            return np.array([self._found[site.path][part][:, place].numpy() for site in sites])

        def top(sites: list[Attention]) -> dict[str, Any]:
            index, weight = gather(sites, "index"), gather(sites, "weight")
            return {"index": index.tolist(), "weight": _rounded(weight)}

        lens, votes = self.lens[:, place], gather(self.across, "votes")
        if classes is not None and self.across:
            votes = votes[..., classes[0]].round(4)
        return {
            "attends": top(self.across),
            "reads": top(self.within),
            "lens": [lens.tolist()] if classes is None else _rounded(lens[:, classes].T),
            "votes": votes.tolist(),
        }

    def shared(self) -> dict[str, Any]:
        """Plain data that holds for every test row."""
        layout, n_members = self.layouts[self.stage], len(self.ensemble.members)
        tokens = [[label] for label in layout.token_labels]
        tokens[layout.feature_tokens] = [list(map(str, group)) for group in layout.token_columns]
        sites = {
            name: [{"layer": site.hook_q.layer(), "name": site.path} for site in chosen]
            for name, chosen in (("row_sites", self.across), ("token_sites", self.within))
        }
        return sites | {
            "tokens": tokens,
            "token_stage": self.stage,
            "has_thinking": self.layouts["blocks"].n_thinking > 0,
            "n_members": n_members,
        }


def _sites(model: HookedTabularTransformer, stage: str, kind: type[Attention]) -> list[Attention]:
    sublayers = (one for block in model.blocks_of(stage) for one in block.sublayers.values())
    return [sublayer for sublayer in sublayers if isinstance(sublayer, kind)]


def _with_mean(values: Float[Tensor, "head row ..."]) -> Tensor:
    return torch.cat([values, values.mean(dim=0, keepdim=True)])


def _top(weights: Float[Tensor, "head row key"], k: int) -> dict[str, Tensor]:
    top = weights.topk(min(k, weights.shape[-1]))
    return {"index": top.indices, "weight": top.values}


def _rounded(shares: np.ndarray) -> Any:
    return shares.astype(float).round(4).tolist()
