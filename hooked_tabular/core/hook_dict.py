"""A model's hook points as a table."""

import re

import pandas as pd

from hooked_tabular.core.hooks import HookPoint
from hooked_tabular.core.names import layer_of


class HookDict(dict[str, HookPoint]):
    """Hook points by name. Printed, the layers of a stage are shown once, as `blocks.{0..11}`."""

    def to_frame(self) -> pd.DataFrame:
        """One line per name, with its stage, its layer and its axes."""
        lines = {
            name: {
                "stage": point.stage,
                "layer": layer_of(name),
                "axes": ", ".join(point.axes),
            }
            for name, point in self.items()
        }
        frame = pd.DataFrame(lines.values(), pd.Index(lines, name="name"))
        return frame.astype({"layer": "Int64"})

    def __repr__(self) -> str:
        frame = self.to_frame()
        last = frame.groupby("stage")["layer"].max()
        axes = {
            re.sub(r"\.\d+\.", f".{{0..{last[stage]}}}.", str(name)): axes
            for name, stage, axes in frame[["stage", "axes"]].itertuples()
        }
        width = max(map(len, axes)) + 2
        return "\n".join(f"{name:{width}}[{shape}]" for name, shape in axes.items())
