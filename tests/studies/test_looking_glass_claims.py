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
    ("coefficients", ex.SWITCH_GROUPED): rises(6),
    ("coefficient_depth", ex.SWITCH): [0.9, 0.7],
    ("intermediates", "a·b"): HUMP,
    ("intermediates", "a/b"): HUMP,
    ("intermediate_depth", "a·b"): [0.9, 0.7],
    **{("answer", formula): rises(5) for formula in (ex.LINEAR, ex.PRODUCT)},
    **{("lens", formula): rises(8) for formula in (ex.LINEAR, ex.PRODUCT)},
    **{("inputs", name): rises(5) for name in ("a", "b", "c", "a·b")},
    **{("causal", panel): [0.0] * 13 for panel in (ex.REMOVED, ex.STEERED, ex.COSINE)},
}
SERIES = [*ex.SERIES.values(), ex.LENS, ex.PROBED, ex.RANDOM]


def outcomes(changed, matching=None):
    """Every control scores 0, but for the one that is `matching` its probe."""
    lines = [
        (*key, series, x, mean if series in ("probe", ex.LENS) or (*key, series) == matching else 0)
        for (key, curve), series in product((AS_PUBLISHED | changed).items(), SERIES)
        for x, mean in enumerate(curve)
    ]
    summary = pd.DataFrame(lines, columns=["experiment", "panel", "series", "x", "mean"])
    *judged, left_open = claims.judge(summary, n_layers=12)
    assert (left_open.outcome, left_open.agrees) == (claims.OPEN, None)
    assert all(bool(claim.agrees) == (claim.outcome == "agrees") for claim in judged)
    return {i: claim.outcome for i, claim in enumerate(judged) if not claim.agrees}


UNTRAINED_FAILS_TOO = {0: claims.CONTROLLED}


@pytest.mark.parametrize(
    ("changed", "differing"),
    [
        ({}, []),
        ({("coefficients", ex.SEPARATE): rises(6)}, [0]),
        ({("coefficients", ex.SWITCH): [0.4] * 13}, [1]),
        ({("coefficient_depth", ex.SWITCH): [0.9, 0.89]}, [2]),
        ({("intermediates", "a·b"): rises(1)}, [3]),
        ({("intermediates", "a·b"): [0.99, *HUMP[1:]]}, [3]),
        ({("intermediates", "a/b"): [value / 2 for value in HUMP]}, [4]),
        ({("intermediate_depth", "a·b"): [0.7, 0.9]}, [5]),
        ({("answer", ex.PRODUCT): rises(8)}, [7]),
        ({("lens", ex.LINEAR): rises(11)}, [8]),
        ({("lens", ex.PRODUCT): rises(11)}, [8]),
        ({("lens", ex.LINEAR): rises(13), ("answer", ex.LINEAR): rises(13)}, [6, 8]),
        ({("inputs", "c"): rises(6)}, [9]),
    ],
)
def test_each_claim_turns_on_its_own_curve(changed, differing):
    assert outcomes(changed) == UNTRAINED_FAILS_TOO | dict.fromkeys(differing, claims.DIFFERS)


@pytest.mark.parametrize(
    ("matching", "claim"),
    [
        (("coefficients", ex.SWITCH, "untrained network"), 1),
        (("coefficients", ex.SWITCH, "answer alone"), 1),
        (("coefficient_depth", ex.SWITCH, "untrained network"), 2),
        (("intermediates", "a·b", "inputs and answer"), 3),
        (("intermediates", "a/b", "shuffled targets"), 4),
        (("intermediate_depth", "a·b", "untrained network"), 5),
        (("answer", ex.LINEAR, "inputs alone"), 6),
        (("answer", ex.PRODUCT, "untrained network"), 7),
        (("inputs", "b", "untrained network"), 9),
    ],
)
def test_nothing_agrees_where_a_control_scores_the_same(matching, claim):
    assert outcomes({}, matching) == UNTRAINED_FAILS_TOO | {claim: claims.CONTROLLED}


def test_recognising_the_group_is_not_reading_the_coefficient():
    assert outcomes({("coefficients", ex.SWITCH_GROUPED): [0.0] * 13})[1] == claims.CONTROLLED
