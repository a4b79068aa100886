"""Loading by path, and saving."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers import table_for
from safetensors.torch import load_file, save_file
from standins import FAMILIES_AND_TASKS, tabfm

from hooked_tabular import HookedTabularTransformer
from hooked_tabular.core.config import TASKS
from hooked_tabular.errors import CheckpointError, InputError

load = HookedTabularTransformer.from_pretrained


@pytest.mark.parametrize(("family", "task"), FAMILIES_AND_TASKS)
def test_save_pretrained_round_trips(tiny, family, task, tmp_path):
    model, table = tiny(family, task), table_for(task)
    model.cfg.seed = 5
    model.save_pretrained(tmp_path / "saved")
    again = load(tmp_path / "saved", device="cpu")
    assert again.cfg == model.cfg
    assert again.weights_hash() == model.weights_hash()
    assert (again.predict(table) == model.predict(table)).all()
    assert torch.equal(again(table), model(table))


def test_a_model_can_be_saved_over_its_own_folder(tiny, table, tmp_path):
    tiny().save_pretrained(tmp_path)
    model = load(tmp_path, device="cpu")
    before = model.weights_hash()
    model.blocks[0].mlp.W_in.data *= 2
    model.save_pretrained(tmp_path)
    assert before != model.weights_hash() == load(tmp_path).weights_hash()
    assert sorted(f.name for f in tmp_path.iterdir()) == ["config.json", "model.safetensors"]


def test_saving_spares_another_tools_files(tiny, tmp_path):
    (tmp_path / "config.json").write_text('{"dim": 512}')
    with pytest.raises(CheckpointError, match="another tool's"):
        tiny().save_pretrained(tmp_path)
    assert (tmp_path / "config.json").read_text() == '{"dim": 512}'


def test_files_are_recognised_by_content(tiny, tiny_path, tmp_path):
    shutil.copy(tiny_path(), tmp_path / "3f9a")
    assert load(tmp_path / "3f9a").weights_hash() == tiny().weights_hash()
    assert load(tiny_path().parent).weights_hash() == tiny().weights_hash()


def test_half_precision_keeps_the_borders(tiny):
    model = tiny(task="regression", dtype=torch.bfloat16)
    assert model.unembed.readout.borders.dtype == torch.float32
    table = table_for("regression")
    assert model(table).dtype == torch.bfloat16
    assert abs(model.predict(table) - tiny(task="regression").predict(table)).max() < 1


MLP = "transformer_encoder.layers.1.mlp.linear1.weight"


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda c: c["state_dict"].pop(MLP), f"Missing: '{MLP}'"),
        (lambda c: c["state_dict"].update(extra=torch.ones(1)), "Unexpected: 'extra'"),
        (lambda c: c["state_dict"].update({MLP: torch.ones(2, 2)}), rf"{MLP} has shape \(2, 2\)"),
        (lambda c: c["config"].update(nlayers=2), "Unexpected: 'transformer_encoder.layers.2"),
        (lambda c: c["config"].update(nhead=0), "config does not describe a model"),
        (lambda c: c["config"].pop("max_num_classes"), "max_num_classes"),
        (lambda c: c.update(architecture_name="v9"), "architecture name is 'v9'"),
        (lambda c: c.pop("config"), "expected 'config' and 'state_dict'"),
    ],
)
def test_every_tensor_is_accounted_for(tiny_path, tmp_path, damage, message):
    content = torch.load(tiny_path())
    damage(content)
    torch.save(content, tmp_path / "bad.ckpt")
    with pytest.raises(CheckpointError, match=f"bad.ckpt.*{message}"):
        load(tmp_path / "bad.ckpt")


def test_nothing_in_a_file_runs(tmp_path):
    class Touch:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    torch.save({"config": Touch(), "state_dict": {}}, tmp_path / "code.ckpt")
    with pytest.raises(CheckpointError, match="could run code"):
        load(tmp_path / "code.ckpt")
    assert not (tmp_path / "ran").exists()


def test_damaged_files_are_refused(tiny, tiny_path, tmp_path):
    tiny().save_pretrained(tmp_path)
    for source in (tiny_path(), tmp_path / "model.safetensors"):
        (tmp_path / "cut").write_bytes(source.read_bytes()[:20_000])
        with pytest.raises(CheckpointError, match="cut short"):
            load(tmp_path / "cut")
    with pytest.raises(CheckpointError, match="neither a safetensors"):
        load(tmp_path / "config.json")
    tensors = {k: v.clone() for k, v in load_file(tmp_path / "model.safetensors").items()}
    del tensors["embed.label.bias"]
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(CheckpointError, match="model.safetensors: it is damaged"):
        load(tmp_path)


def test_a_later_format_is_refused(tiny, tmp_path):
    tiny().save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    assert config["format_version"] == 2
    (tmp_path / "config.json").write_text(json.dumps(config | {"format_version": 3}))
    with pytest.raises(CheckpointError, match="version 3.*Upgrade"):
        load(tmp_path)


def test_bad_requests_are_named():
    with pytest.raises(CheckpointError, match="Nearest names: 'tabpfn-v2-classifier'"):
        load("tabpfn-v2-clasifier")
    with pytest.raises(CheckpointError, match="for classification, not for regression"):
        load("mini-classifier", task="regression")
    with pytest.raises(InputError, match="device 'gpu'"):
        load("mini-classifier", device="gpu")


def test_a_path_with_both_heads_needs_a_task(tiny_path, tmp_path):
    for task in TASKS:
        shutil.copytree(tiny_path("tabfm", task).parent, tmp_path / task)
    for path in (tiny_path("limix-2m"), tmp_path):
        with pytest.raises(CheckpointError, match="both heads, so pass task"):
            load(path)
        assert [load(path, task).cfg.task for task in TASKS] == list(TASKS)


PEAK_SCRIPT = """
import sys
from hooked_tabular import HookedTabularTransformer
def peak():
    return next(int(line.split()[1]) for line in open("/proc/self/status") if "VmHWM" in line)
HookedTabularTransformer.from_pretrained(sys.argv[1], device="cpu")
before = peak()
HookedTabularTransformer.from_pretrained(sys.argv[2], device="cpu")
print(1024 * (peak() - before))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_loading_holds_no_second_copy(tiny_path, tmp_path):
    path = tabfm.write(
        tmp_path, "classification", tabfm.FULL | {"embed_dim": 64, "icl_num_blocks": 10}
    )
    command = [sys.executable, "-c", PEAK_SCRIPT, tiny_path("tabfm"), path]
    growth = int(subprocess.run(command, capture_output=True, check=True).stdout)
    assert 0.5 < growth / path.stat().st_size < 1.25
