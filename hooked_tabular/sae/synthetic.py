"""Tables from the synthetic prior, made when they are asked for."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from hooked_tabular.data import prior
from hooked_tabular.data.inputs import Inputs
from hooked_tabular.data.table import Table
from hooked_tabular.errors import ColumnsWarning, InputError
from hooked_tabular.model import HookedTabularTransformer
from hooked_tabular.sae.settings import check_counts

MOST_DRAWS = 100


@dataclass(frozen=True, repr=False)
class PriorTables(Sequence[Inputs]):
    """A list of synthetic tables, encoded for the model, that holds none of them in memory.

    Each has 2 to `most_columns` columns. Another `seed` gives other tables, to hold out.
    """

    model: HookedTabularTransformer
    n_tables: int = 200
    n_context: int = 100
    n_test: int = 100
    most_columns: int = 12
    seed: int = 0

    def __post_init__(self) -> None:
        check_counts(1, n_tables=self.n_tables, n_test=self.n_test)
        check_counts(2, n_context=self.n_context, most_columns=self.most_columns)
        check_counts(0, seed=self.seed)

    def __repr__(self) -> str:
        sizes = (f"{name}={value}" for name, value in vars(self).items() if name != "model")
        return f"PriorTables({', '.join(sizes)})"

    def __len__(self) -> int:
        return self.n_tables

    def __getitem__(self, index: Any) -> Any:
        number = range(self.n_tables)[index]
        if isinstance(number, range):
            return [self[one] for one in number]
        rng, n = np.random.default_rng([self.seed, number]), self.n_context
        classify = self.model.cfg.task == "classification"
        sample = prior.sample_classification if classify else prior.sample_regression
        for _ in range(MOST_DRAWS):
            drawn = sample(rng, n + self.n_test, int(rng.integers(2, self.most_columns + 1)))
            x, y = drawn.x, drawn.y
            try:
                with warnings.catch_warnings(action="ignore", category=ColumnsWarning):
                    inputs = self.model.encode(Table(x[:n], y[:n], x[n:], y[n:]))
                self.model.layouts(inputs)
            except InputError:  # a class that the context lacks, too many, or no usable column
                continue
            if len(inputs.classes[0]) > 1:
                return inputs
        raise InputError(f"The prior gives no usable table with n_context={n}. Raise it.")
