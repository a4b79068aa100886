"""The commands say which target and task they chose, and what they doubt."""

import numpy as np
import pandas as pd
import pytest

from hooked_tabular import Table
from hooked_tabular.cli.options import Reading
from hooked_tabular.cli.studies import set_up
from hooked_tabular.errors import InputError


def frame_with(labels):
    rng = np.random.default_rng(0)
    return pd.DataFrame(
        {"a": rng.normal(size=90), "b": rng.normal(size=90), "y": np.resize(labels, 90)}
    )


@pytest.mark.parametrize(
    ("labels", "options", "task"),
    [
        (["u", "v"], {}, "classification"),
        ([0.5, 7.5], {}, "classification"),
        (range(3, 10), {}, "classification"),
        (np.arange(9) * 5 + 4.99, {}, "regression"),
        (np.arange(9) * 50, {}, "regression"),
        (range(12), {}, "regression"),
        (range(12), {"categorical": "y"}, "classification"),
        (range(5), {"task": "regression"}, "regression"),
    ],
)
def test_the_target_suggests_a_task(labels, options, task):
    assert Table.from_frame(frame_with(labels), **options).task == task


def test_the_choice_is_said_and_can_be_changed(tmp_path, capsys):
    frame_with(range(12)).to_csv(path := tmp_path / "codes.csv.gz", index=False)
    for task, chosen in ((None, "regression"), ("classification", "classification")):
        [subject], _ = set_up([path], [], Reading(), [], task, 0, "cpu")
        said = capsys.readouterr().out
        assert subject.cfg.task == chosen
        assert (
            f"codes: the target is 'y', with 12 values in the context; the task is {chosen}" in said
        )
        assert ("--task classification" in said) == (task is None)
    with pytest.raises(InputError, match="task must be one of"):
        set_up([path], [], Reading(), [], "clustering", 0, "cpu")


def test_a_command_leaves_out_what_it_is_told_to_and_names_each_doubt_once(
    command, tmp_path, capsys
):
    frame = frame_with(["u", "v", None]).assign(id=range(90), name=[f"P{i}" for i in range(90)])
    frame.assign(secret=frame["y"]).to_csv(tmp_path / "t.csv", index=False)
    options = "--target", "y", "--drop", "secret", "--drop-missing-target", "--out", tmp_path
    assert command("inspect", tmp_path / "t.csv", *options) == 0
    said = capsys.readouterr()
    assert "the task is classification" in said.out
    assert "rows dropped for a missing target: 30" in said.out
    assert [said.err.count(word) for word in ("t: Dropped", "'name'", "'id'", "secret")] == [
        1,
        1,
        1,
        0,
    ]
