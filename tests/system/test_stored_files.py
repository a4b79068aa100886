"""Stored files: damage is refused by name, a full disk loses nothing, and old ones open."""

import datetime as dt
import json
import re
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import assert_same, disk_full_at, make_table

from hooked_tabular import HookedTabularTransformer, Table
from hooked_tabular.activations import Activations, collect
from hooked_tabular.errors import CheckpointError, HookedTabularError, InputError
from hooked_tabular.lens import TunedLens
from hooked_tabular.system.formats import Format

FORMAT = Format("test", 2, "a test file")
RELEASED = Path(__file__).with_name("stored_by_0.1.0")
WRITE = "blocks.1.hook_write"


def load(path):
    return HookedTabularTransformer.from_pretrained(path, device="cpu")


KINDS = {  # the file, how to save it, and how to open it
    "model": (
        "model.safetensors",
        lambda model, out: model.save_pretrained(out),
        lambda model, out: load(out),
    ),
    "lens": (
        "lens",
        lambda model, out: TunedLens(model).save(out / "lens"),
        lambda model, out: TunedLens.load(out / "lens", model),
    ),
    "vectors": (
        f"{WRITE}.npy",
        lambda model, out: collect(model, make_table(), WRITE, None, None, out, progress=False),
        lambda model, out: Activations.load(out),
    ),
}
KINDS["manifest"] = ("activations.json", *KINDS["vectors"][1:])


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_tensors_and_fields_come_back(tmp_path):
    x = torch.arange(12.0).reshape(3, 4).requires_grad_()
    tensors = {
        "x": x,
        "same": x,
        "view": x.T[1:],
        "half": x.bfloat16(),
        "mask": x > 3,
        "one": x[:1, 0],
        "scalar": x.sum(),
        "none": x[:0],
    }
    FORMAT.write_tensors(tmp_path / "f", tensors, {"pair": (1, "é"), "by_layer": {10: 1, 2: 0}})
    again, fields = FORMAT.read_tensors(tmp_path / "f")
    torch.testing.assert_close(dict(again), tensors, atol=0, rtol=0)
    assert (fields["pair"], fields["by_layer"]) == ([1, "é"], {"10": 1, "2": 0})
    assert fields["format_version"] == 2


def test_no_changed_bit_gives_other_content(tmp_path):
    path, tensors = tmp_path / "f", {"x": torch.arange(6.0).reshape(2, 3)}
    FORMAT.write_tensors(path, tensors, {"n": 17})
    whole = path.read_bytes()
    for at in range(len(whole)):
        path.write_bytes(whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :])
        with pytest.raises(InputError, match=re.escape(str(path))):
            FORMAT.read_tensors(path)


def test_another_format_and_a_later_version_are_named(tmp_path):
    Format("test", 3, "a test file").write_json(tmp_path / "f", {})
    with pytest.raises(InputError, match="version 3.*Upgrade"):
        FORMAT.read_json(tmp_path / "f")
    with pytest.raises(InputError, match="is not a lens"):
        Format("lens", 3, "a lens").read_json(tmp_path / "f")


@pytest.mark.parametrize("kind", KINDS)
def test_damage_is_refused_by_name(tiny, tmp_path, kind):
    (name, save, reopen), model = KINDS[kind], tiny()
    save(model, tmp_path)
    reopen(model, tmp_path)
    whole = (tmp_path / name).read_bytes()
    damaged = [whole[:-8], b"", b"{}", whole.replace(b"1", b"2", 1)]
    for at in (0, 20, len(whole) // 2, len(whole) - 64):
        damaged.append(whole[:at] + bytes(64) + whole[at + 64 :])
    for content in damaged:
        (tmp_path / name).write_bytes(content)
        with pytest.raises(HookedTabularError, match=name):
            reopen(model, tmp_path)


def test_a_config_that_is_not_the_weights_own_is_refused(tiny, tmp_path):
    tiny().save_pretrained(tmp_path)
    path = tmp_path / "config.json"
    assert path.stat().st_mode == (tmp_path / "model.safetensors").stat().st_mode
    path.write_text(path.read_text().replace('"seed": 0', '"seed": 8'))
    with pytest.raises(CheckpointError, match="config.json beside it is damaged.*seed=0"):
        load(tmp_path)


@pytest.mark.parametrize("kind", ["model", "lens"])
def test_a_full_disk_keeps_what_was_saved_before(tiny, tmp_path, kind):
    (_, save, _), model = KINDS[kind], tiny()
    save(model, tmp_path)
    before = contents(tmp_path)
    model.cfg.seed += 1
    with pytest.raises(InputError, match="Cannot write to .*too large"), disk_full_at(1000):
        save(model, tmp_path)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("n_bytes", [50, 200, 700], ids=["header", "vectors", "manifest"])
def test_collecting_works_again_after_a_full_disk(tmp_path, n_bytes):
    model, table = load(RELEASED / "model"), make_table(n_test=16)
    (tmp_path / f".{'0' * 32}.npy.part").write_bytes(b"left by a killed process")
    with pytest.raises(InputError, match="Cannot write to"), disk_full_at(n_bytes):
        collect(model, table, WRITE, folder=tmp_path, progress=False)
    assert not contents(tmp_path)
    expected = collect(model, table, WRITE, folder=tmp_path)
    assert_same(Activations.load(tmp_path)[WRITE], expected[WRITE], 0)


@pytest.mark.parametrize(
    "ids",
    [
        pd.date_range("2020-01-01", periods=25),
        pd.date_range("2020-01-01", periods=25, tz="Europe/Paris"),
        pd.Index([dt.date(2020, 1, 1 + day) for day in range(25)]),
        pd.MultiIndex.from_product([list("abcde"), range(5)]),
    ],
    ids=["times", "zoned", "dates", "tuples"],
)
def test_row_ids_keep_their_type(tiny, tmp_path, ids):
    x = pd.DataFrame(np.random.default_rng(0).normal(size=(25, 3)), ids)
    y = x[0] > 0
    collected = collect(tiny(), Table(x[:20], y[:20], x[20:], y[20:]), WRITE, folder=tmp_path)
    again = Activations.load(tmp_path).index
    pd.testing.assert_frame_equal(again, collected.index)
    assert list(again["row"]) == list(ids[20:])


def test_what_release_0_1_0_stored_opens_whole(tmp_path):
    x = pd.DataFrame(np.sin(np.arange(36.0).reshape(12, 3) ** 2), columns=["a", "b", "c"])
    y = (x["a"] > 0).map({True: "yes", False: "no"})
    table = Table(x[:9], y[:9], x[9:], y[9:])
    expected = json.loads((RELEASED / "outputs.json").read_text())

    model = load(RELEASED / "model")
    assert model.weights_hash() == expected["hash"]
    assert_same(model(table), expected["model"])
    lens = TunedLens.load(RELEASED / "lens.safetensors", model)
    assert_same(lens(model, table), expected["lens"])
    old = Activations.load(RELEASED / "activations")
    new = collect(model, {"waves": table}, "hook_write")
    pd.testing.assert_frame_equal(old.index, new.index)
    assert list(old.values) == list(new.values)
    assert_same(np.stack([*old.values.values()]), np.stack([*new.values.values()]))

    shutil.copytree(RELEASED / "activations", tmp_path / "cut")
    np.save(tmp_path / "cut" / f"{WRITE}.npy", old[WRITE][:2])
    with pytest.raises(InputError, match=rf"{WRITE}.npy is damaged.*\(2, 8\).*has 3"):
        Activations.load(tmp_path / "cut")


def test_a_version_1_model_opens_whatever_its_unused_head_width_said(tmp_path):
    shutil.copytree(RELEASED / "model", tmp_path / "model")
    config = json.loads((file := tmp_path / "model" / "config.json").read_text())
    config["config"]["d_head"] += 3
    file.write_text(json.dumps(config))
    assert load(tmp_path / "model").weights_hash() == load(RELEASED / "model").weights_hash()
