"""Every family after TabPFN v2 against its publisher's module."""

from dataclasses import replace

import pytest
import torch
from helpers import TOLERANCE, assert_parity, assert_sensitive, make_table, table_for
from hypothesis import given
from hypothesis import strategies as st
from standins import FAMILIES_AND_TASKS, FULL_SIZE, tabfm
from strategies import raw_inputs

from hooked_tabular import HookedTabularTransformer
from hooked_tabular.errors import InputError
from hooked_tabular.upstream.verify import reference_for, verify

CASES = [case for case in FAMILIES_AND_TASKS if case[0] != "tabpfn-v2"]
# Their regressors share these large stacks. benchmarks/parity.py runs them at full size too.
LARGE = ("mitra", "tabpfn-v3.5", "kumo")
FULL_CASES = [c for c in CASES if c[1] == "classification" or c[0] not in LARGE]
FULL_CASES = [c for c in FULL_CASES if c[0] != "tabdpt-1.3"]  # left to that benchmark
GAPS = ("nan", "one value", "empty")


@pytest.mark.parametrize(("family", "task"), FULL_CASES)
def test_full_size(family, task, tmp_path):
    path = FULL_SIZE[family](tmp_path, task)
    model = HookedTabularTransformer.from_pretrained(path, task, "cpu")
    result = verify(model)
    path.unlink()
    assert all(error <= TOLERANCE for error in result.errors.values()), result.errors
    assert_sensitive(model, model.encode(table_for(task)))


@pytest.mark.parametrize(("family", "task"), CASES)
def test_awkward_inputs(tiny, family, task):
    model = tiny(family, task)
    reference = reference_for(model)
    without = ("inf", *GAPS) if model.cfg.family in ("mitra", "tabicl") else ("inf",)
    without = () if family.startswith(("tabpfn-v2", "tabpfn-v3")) else without

    @given(raw_inputs(task, without, spacings=[1]), st.sets(st.integers(0, 3)))
    def check(inputs, categorical):
        assert_parity(model, reference, replace(inputs, categorical=sorted(categorical)))

    check()
    assert_sensitive(model, model.encode(table_for(task)))


@pytest.mark.parametrize("family", ["tabicl-v1", "tabicl-v2"])
def test_tabicls_placeholder_value(tiny, family):
    model = tiny(family)
    inputs = model.encode(make_table())
    inputs.x[0, 22] = -100
    assert_parity(model, reference_for(model), inputs)


def test_tabfm_stored_in_bfloat16_runs_in_float32(tmp_path):
    tabfm.write(tmp_path, "regression", tabfm.TINY | {"decoder_hidden": 20}, torch.bfloat16)
    model = HookedTabularTransformer.from_pretrained(tmp_path, device="cpu")
    assert model.dtype == torch.float32
    assert verify(model).passed


def test_limix_codes_follow_the_seed(tiny, table):
    model = tiny("limix-16m")
    before = model(table)
    model.cfg.seed = 3
    assert not torch.allclose(model(table), before, atol=1e-3)
    assert verify(model).passed


@pytest.mark.parametrize(
    ("family", "value"),
    [("mitra", torch.nan), ("tabicl-v2", torch.nan), ("limix-2m", torch.inf), ("tabfm", torch.inf)],
)
def test_raw_cells_that_a_network_cannot_take_are_refused(tiny, table, family, value):
    inputs = tiny(family).encode(table)
    inputs.x[0, 3, 1] = value
    with pytest.raises(InputError, match="cannot take.*Pass a Table"):
        tiny(family)(inputs)
