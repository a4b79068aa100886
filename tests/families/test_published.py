"""Parity on the publishers' real weights. Opt in with `make test-published`."""

import pytest
from helpers import assert_parity, assert_sensitive, table_for

from hooked_tabular import HookedTabularTransformer
from hooked_tabular.model.loading import hub
from hooked_tabular.model.loading.registry import MODELS
from hooked_tabular.upstream.verify import reference_for


@pytest.mark.published
@pytest.mark.parametrize("name", [name for name, source in MODELS.items() if source.repo])
def test_published_weights(name):
    """A download that fails is a failure."""
    if MODELS[name].gate and not hub.is_cached(MODELS[name]):
        pytest.skip("Its licence must be accepted first: load it once by name.")
    model = HookedTabularTransformer.from_pretrained(name, device="cpu")
    reference = reference_for(model)
    inputs = model.encode(table_for(model.cfg.task, n_context=100, n_test=20, n_columns=7))
    assert_parity(model, reference, inputs)
    assert_sensitive(model, inputs)
