import numpy as np
import pandas as pd
import pytest
from helpers import make_table

from hooked_tabular import Table, corruptions
from hooked_tabular.errors import InputError


def changed(table, other):
    """The (row id, column) of each cell that differs."""
    before, after = (pd.concat([t.X_context, t.X_test]).astype(object) for t in (table, other))
    differs = (before != after).stack()
    return set(differs.index[differs])


def test_shuffling_keeps_roles_and_the_original(table):
    before = table.copy()
    both, test = (corruptions.shuffle_column(table, "c1", rows) for rows in (None, "test"))
    assert {column for _, column in changed(table, both)} == {"c1"}
    assert sorted(both.X_test["c1"]) == sorted(table.X_test["c1"])
    assert set() < {row for row, _ in changed(table, test)} <= set(table.X_test.index)
    assert not changed(both, corruptions.shuffle_column(table, "c1"))
    assert not changed(table, before)


def test_replacing_and_editing(table):
    replaced = corruptions.replace_column(table, "c0", np.arange(25))
    assert list(replaced.X_test["c0"]) == [20, 21, 22, 23, 24]
    edited = corruptions.edit_cells(replaced, {(3, "c0"): 0.5, (22, "c2"): 9})
    assert changed(replaced, edited) == {(3, "c0"), (22, "c2")}
    assert edited.X_context.loc[3, "c0"] == 0.5


def test_an_edited_category_keeps_the_clean_codes(tiny, table):
    words = corruptions.replace_column(table, "c1", ["a", "b", "c", "a", "b"] * 5)
    clean = tiny().encode(words)
    edited = tiny().encode(corruptions.edit_cells(words, {(0, "c1"): "c"}), like=clean)
    assert edited.x[0, 0, 1] == clean.x[0, 2, 1] != clean.x[0, 0, 1]


def test_labels(table):
    flipped = corruptions.flip_labels(table)
    assert list(flipped.y_context) == list((table.y_context + 1) % 3)
    assert (corruptions.flip_labels(table, share=0.25).y_context != table.y_context).sum() == 5
    shuffled = corruptions.shuffle_labels(table)
    assert sorted(shuffled.y_context) == sorted(table.y_context) != list(shuffled.y_context)
    assert (shuffled.y_context != table.y_context).any()
    assert flipped.y_test.equals(table.y_test)
    words = Table(table.X_context, ["no", "yes"] * 10, table.X_test)
    assert list(corruptions.flip_labels(words).y_context) == ["yes", "no"] * 10


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda t: corruptions.shuffle_column(t, "C1"), "Nearest: 'c1'"),
        (lambda t: corruptions.replace_column(t, "c1", [1, 2]), "one value or 25"),
        (lambda t: corruptions.edit_cells(t, {(99, "c1"): 0}), "id 99 must name one row"),
        (lambda t: corruptions.flip_labels(make_table(n_classes=0)), "needs classes"),
    ],
)
def test_errors(table, corrupt, message):
    with pytest.raises(InputError, match=message):
        corrupt(table)
