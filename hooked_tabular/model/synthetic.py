"""Tables from the synthetic prior, encoded for a model."""

import warnings

import numpy as np

from hooked_tabular.data import prior
from hooked_tabular.data.inputs import Inputs
from hooked_tabular.data.table import Table
from hooked_tabular.errors import ColumnsWarning, InputError
from hooked_tabular.model.network import Network

MOST_DRAWS = 100


def draw(
    model: Network, rng: np.random.Generator, n_context: int, n_test: int, most_columns: int
) -> Inputs:
    """The next table that the model can take."""
    classify, n = model.cfg.task == "classification", n_context
    sample = prior.sample_classification if classify else prior.sample_regression
    for _ in range(MOST_DRAWS):
        drawn = sample(rng, n + n_test, int(rng.integers(2, most_columns + 1)))
        x, y = drawn.x, drawn.y
        try:
            with warnings.catch_warnings(action="ignore", category=ColumnsWarning):
                inputs = model.encode(Table(x[:n], y[:n], x[n:], y[n:]))
            model.layouts(inputs)
        except InputError:  # a class that the context lacks, too many, or no usable column
            continue
        if len(inputs.classes[0]) > 1:
            return inputs
    raise InputError(f"The prior gives no usable table with n_context={n}. Raise it.")
