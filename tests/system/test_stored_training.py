"""A training run's checkpoint, like all that we store, is checked and survives a full disk."""

import pytest
from helpers import disk_full_at

from hooked_tabular import training
from hooked_tabular.errors import InputError

CFG = training.mini_config("classification", 1, 16, 2)


def train(folder):
    return training.train(CFG, 1, out=folder, device="cpu", progress=False)


def test_a_damaged_checkpoint_is_refused(tmp_path):
    train(tmp_path)
    content = bytearray((file := tmp_path / "training.pt").read_bytes())
    content[len(content) // 2 : len(content) // 2 + 4096] = bytes(4096)
    file.write_bytes(content)
    with pytest.raises(InputError, match="training.pt is damaged"):
        train(tmp_path)


def test_a_full_disk_is_named_and_the_same_call_then_works(tmp_path):
    with disk_full_at(1000), pytest.raises(InputError, match="Cannot write to .*training.pt"):
        train(tmp_path)
    assert train(tmp_path).cfg == CFG
