"""The figures of the self-repair study that this one repeats, for comparison.

Source: https://xiaohan2012.github.io/articles/tfm-self-repair/. They come from 15 TabArena tasks,
with whole writes frozen. Chinchilla is a language model (McGrath et al., 2023).
"""

from math import nan
from typing import NamedTuple

TABARENA_TASKS = (
    *(363621, 363671, 363696, 363629, 363626, 363682, 363684, 363700),
    *(363674, 363694, 363619, 363623, 363689, 363706, 363624),
)
"""Their OpenML ids."""


class Published(NamedTuple):
    model: str
    shares: tuple[float, ...]
    """Redundant, indirectly important, load-bearing, repaired, amplified."""
    mean_ce: float
    best_layer: int
    slope: float
    r2: float


PUBLISHED = (
    Published("LimiX-2M", (0.16, 0.53, 0.15, 0.11, 0.03), 0.09, 10, -0.03, 0.00),
    Published("Mitra", (0.44, 0.40, 0.10, 0.02, 0.02), 0.01, 10, 0.08, 0.04),
    Published("TabICL v2", (0.41, 0.40, 0.13, 0.00, 0.05), -0.08, 10, -0.41, 0.58),
    Published("TabFM", (0.78, 0.10, 0.07, 0.01, 0.01), 0.00, 18, -0.08, 0.04),
    Published("Chinchilla 7B", (nan,) * 5, nan, 23, 0.69, 0.92),
)
