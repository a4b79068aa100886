"""The rules that say whether a model agrees with each of the paper's claims."""

from itertools import product

import pandas as pd
import pytest

from hooked_tabular.studies.looking_glass import claims
from hooked_tabular.studies.looking_glass import experiments as ex


def rises(at):
    return [0.0] * at + [0.95] * (13 - at)


HUMP = [0.0, *[0.9] * 8, *[0.6] * 4]
AS_PUBLISHED = {
    ("coefficients", ex.SEPARATE): [0.1] * 13,
    ("coefficients", ex.SEPARATE_SHARE): rises(6),
    ("coefficients", ex.SWITCH): rises(6),
    ("coefficients", ex.SWITCH_GROUPED): [0.0] * 13,
    ("coefficient_depth", ex.SWITCH): [0.9, 0.7],
    ("intermediates", "a·b"): HUMP,
    ("intermediates", "a/b"): HUMP,
    ("intermediate_depth", "a·b"): [0.9, 0.7],
    **{("answer", formula): rises(5) for formula in (ex.LINEAR, ex.PRODUCT)},
    **{("lens", formula): rises(8) for formula in (ex.LINEAR, ex.PRODUCT)},
    **{("inputs", name): rises(5) for name in ("a", "b", "c", "a·b")},
    **{("causal", panel): [0.0] * 13 for panel in ("removed", "steered", "cosine")},
}
SERIES = [*ex.SERIES.values(), "logit lens", "probed direction", "random direction"]


@pytest.mark.parametrize(
    ("changed", "differing"),
    [
        ({}, []),
        ({("coefficients", ex.SEPARATE): rises(6)}, [0]),
        ({("coefficients", ex.SWITCH): [0.4] * 13}, [1]),
        ({("coefficient_depth", ex.SWITCH): [0.9, 0.89]}, [2]),
        ({("intermediates", "a·b"): rises(1)}, [3]),
        ({("intermediates", "a/b"): [value / 2 for value in HUMP]}, [4]),
        ({("intermediate_depth", "a·b"): [0.7, 0.9]}, [5]),
        ({("answer", ex.PRODUCT): rises(8)}, [6]),
        ({("lens", ex.LINEAR): rises(11)}, [7]),
        ({("lens", ex.LINEAR): rises(13), ("answer", ex.LINEAR): rises(13)}, [6, 7]),
        ({("inputs", "c"): rises(6)}, [8]),
    ],
)
def test_each_claim_turns_on_its_own_curve(changed, differing):
    lines = [
        (*key, series, x, mean)
        for (key, curve), series in product((AS_PUBLISHED | changed).items(), SERIES)
        for x, mean in enumerate(curve)
    ]
    summary = pd.DataFrame(lines, columns=["experiment", "panel", "series", "x", "mean"])
    *judged, left_open = claims.judge(summary, n_layers=12)
    assert [i for i, claim in enumerate(judged) if not claim.agrees] == differing
    assert left_open.agrees is None
