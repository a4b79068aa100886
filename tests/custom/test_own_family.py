"""`CustomConfig`, and families from outside the package."""

import json
import os
import sys
from dataclasses import dataclass, replace

import pandas as pd
import pytest
import torch
from helpers import CLEARLY, assert_same, gap, make_table

from hooked_tabular import (
    CustomConfig,
    HookedTabularTransformer,
    attention,
    custom,
    effects,
    families,
)
from hooked_tabular.errors import CheckpointError, InputError, MissingPackageError

SIZES = {"n_layers": 2, "d_model": 8, "n_heads": 2, "d_head": 4, "d_mlp": 8, "d_out": 3}
CFG = CustomConfig(task="classification", **SIZES)

PACKAGE = """
from dataclasses import dataclass

import torch

from hooked_tabular import CustomConfig, custom


@dataclass(kw_only=True)
class WaveConfig(CustomConfig):
    family = "wave"


class Wave(custom.Sublayer):
    mixes = ()

    def __init__(self, style, layer):
        super().__init__(style)
        self.register_buffer("rates", torch.arange(style.d_model) + 1.0 + layer, persistent=False)

    def branch(self, x, run, keep):
        return (x * self.rates).sin()


class WaveFamily(custom.CustomFamily):
    config_class = WaveConfig

    def block(self, cfg, layer):
        block = super().block(cfg, layer)
        block.wave = Wave(self.style(cfg), layer)
        return block
"""


@pytest.fixture
def installed(tmp_path, monkeypatch):
    """A package with its metadata, as pip writes it, where this process and its children look."""
    monkeypatch.setattr(families, "_registered", dict(families._registered))
    site = tmp_path / "site"
    (info := site / "wave_family-1.0.dist-info").mkdir(parents=True)
    (site / "wave_family.py").write_text(PACKAGE)
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: wave-family\nVersion: 1.0\n")
    entries = "wave = wave_family:WaveFamily\nlost = no_such_module:Family\n"
    (info / "entry_points.txt").write_text(f"[hooked_tabular.families]\n{entries}")
    monkeypatch.syspath_prepend(site)
    monkeypatch.setenv("PYTHONPATH", str(site), prepend=os.pathsep)
    yield
    sys.modules.pop("wave_family", None)


def test_weights_come_from_the_seed():
    first, again, other = (HookedTabularTransformer(replace(CFG, seed=s)) for s in (0, 0, 1))
    assert first.weights_hash() == again.weights_hash() != other.weights_hash()


def test_sublayers_run_in_their_order_under_numbered_names(tmp_path):
    cfg = replace(CFG, sublayers=["sample_attn", "mlp", "feature_attn", "mlp"], norm="post")
    HookedTabularTransformer(cfg).save_pretrained(tmp_path)
    model = HookedTabularTransformer.from_pretrained(tmp_path)
    assert model.cfg == cfg
    assert list(model.blocks[1].sublayers) == ["sample_attn", "mlp", "feature_attn", "mlp2"]
    assert model.blocks[1].mlp2.pre_norm is model.unembed.norm is None


def test_one_token_for_each_row(table):
    cfg = replace(CFG, sublayers=("sample_attn", "mlp"), columns_per_token=None, max_columns=4)
    model = HookedTabularTransformer(cfg)
    layout = model.layouts(table)["blocks"]
    assert (layout.token_labels, layout.dropped_columns) == (["<label>"], ())
    with pytest.raises(InputError, match="5 columns, and this model takes at most 4"):
        model(make_table(n_columns=5))
    with pytest.raises(InputError, match="no attention within a row"):
        attention.column_attention(model, table)


@pytest.mark.parametrize("codes", [False, True])
def test_only_column_codes_tell_columns_apart(table, codes):
    model = HookedTabularTransformer(replace(CFG, column_codes=codes))
    inputs = model.encode(table)
    change = gap(model(replace(inputs, x=inputs.x.flip(2))), model(inputs))
    assert change > CLEARLY if codes else change < 1e-5


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sublayers": "mlp"}, "a list of names"),
        ({"sublayers": ("attn",)}, "Each of sublayers"),
        ({"norm": "before"}, "norm must be one of"),
        ({"activation": "tanh"}, "activation must be one of"),
        ({"bias": "no"}, "bias must be one of"),
        ({"n_heads": 0}, "n_heads must be a positive"),
        ({"columns_per_token": None}, "feature_attn has nothing to mix"),
        ({"embedding": "tabpfn-v2", "test_label": "mean"}, "combined with test_label"),
        ({"test_reads": "own weights"}, "needs bias=False"),
    ],
)
def test_a_bad_config_is_refused(options, message):
    with pytest.raises(InputError, match=message):
        replace(CFG, **options)


def test_a_name_belongs_to_one_family(monkeypatch):
    monkeypatch.setattr(families, "_registered", dict(families._registered))

    def define():
        @dataclass(kw_only=True)
        class Config(CustomConfig):
            family = "twice"

        @custom.register
        class Twice(custom.CustomFamily):
            config_class = Config

        return Twice

    first, second = define(), define()
    assert type(families.find("twice")) is second is not first
    with pytest.raises(InputError, match="'custom' is already .*config class of its own"):
        custom.register(type("Unnamed", (custom.CustomFamily,), {}))
    with pytest.raises(InputError, match="subclass of Family"):
        custom.register(second())
    with pytest.raises(InputError, match="from_pretrained"):
        HookedTabularTransformer("mini-classifier")


def test_a_saved_model_says_which_family_is_missing(installed, tmp_path, table):
    model = HookedTabularTransformer(families.find("wave").config_class(**vars(CFG)))
    model.save_pretrained(tmp_path / "model")
    assert HookedTabularTransformer.from_pretrained(tmp_path / "model")(table).equal(model(table))
    with pytest.raises(MissingPackageError, match="no_such_module"):
        families.find("lost")
    del families._registered["wave"]
    (tmp_path / "site/wave_family-1.0.dist-info/entry_points.txt").unlink()
    with pytest.raises(CheckpointError, match="no family is named 'wave'. Install the package"):
        HookedTabularTransformer.from_pretrained(tmp_path / "model")


def test_an_installed_family_runs_from_the_command_line_on_a_worker(
    installed, command, tmp_path, no_drawing
):
    (tmp_path / "wave.json").write_text(json.dumps({"family": "wave", "config": vars(CFG)}))
    folder = tmp_path / "model"
    assert command("train", "--config", tmp_path / "wave.json", "--steps", 1, "--out", folder) == 0
    table = make_table(60)
    table.X_context.assign(y=table.y_context).to_csv(tmp_path / "t.csv", index=False)
    study = ["self-repair", tmp_path / "t.csv", "--model", folder, "--donors", "1", "--unit"]
    study += ["sublayer", "--n-context", "40", "--n-test", "8", "--out"]
    assert command(*study, tmp_path / "worker", "--workers", 1) == 0  # a process of its own
    assert command(*study, tmp_path / "here") == 0
    here, there = (pd.read_csv(tmp_path / name / "effects.csv") for name in ("here", "worker"))
    assert "wave" in set(there["sublayer"])
    assert_same(there["te"], here["te"])


def test_a_family_can_read_files_of_its_own(monkeypatch, tmp_path, table):
    monkeypatch.setattr(families, "_registered", dict(families._registered))

    @dataclass(kw_only=True)
    class Config(CustomConfig):
        family = "prefixed"

    @custom.register
    class Prefixed(custom.CustomFamily, custom.Reader):
        config_class = Config

        def recognises(self, checkpoint):
            return "net.embed.label.weight" in checkpoint.tensors

        def read_config(self, checkpoint, task):
            return Config(**checkpoint.config)

        def keys(self, cfg, stored, ours):
            return [custom.Key(f"net.{name}", [name]) for name in ours]

    model = HookedTabularTransformer(CFG)
    content = {"config": vars(CFG), "state_dict": model.state_dict(prefix="net.")}
    torch.save(content, tmp_path / "own.ckpt")
    assert HookedTabularTransformer.from_pretrained(tmp_path)(table).equal(model(table))


def test_blocks_may_differ(table):
    model = HookedTabularTransformer(CFG)
    model.blocks[1] = custom.Block(8, sample_attn=custom.SampleAttention(custom.Style(8), 4))
    with pytest.raises(InputError, match="same heads"):
        effects.causal_effects(model, table, unit="head")
    assert effects.causal_effects(model, table, unit="head", layers=[1])["te"].shape == (1, 1, 4)
    with pytest.raises(InputError, match="Choose like ones"):
        attention.entropy(model, table)
    custom.check(model)


def test_a_block_may_attend_across_rows_twice(table):
    model = HookedTabularTransformer(replace(CFG, sublayers=("sample_attn", "sample_attn")))
    second = attention.attended_rows(model, table).sel(layer=1, sublayer="sample_attn2")
    assert_same(second, model.run_with_cache(table)[1]["pattern", 1, "sample_attn2"][0, -1, :, -5:])
