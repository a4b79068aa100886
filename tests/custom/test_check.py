"""The public check passes sound models, and names what is wrong with others."""

from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F
from helpers import bundled
from torch import nn

from hooked_tabular import CustomConfig, HookedTabularTransformer, HookPoint, Inputs, custom
from hooked_tabular.errors import CheckError, InputError

SIZES = {"n_layers": 2, "d_model": 8, "n_heads": 2, "d_head": 4, "d_mlp": 8, "d_out": 3}
BRANCHES = {
    "tokens": lambda x, layout: x.mean(dim=2, keepdim=True).expand_as(x),
    "token's place": lambda x, layout: x * torch.arange(x.shape[2])[:, None],
    "context": lambda x, layout: x[:, : layout.n_keys].mean(dim=1, keepdim=True).expand_as(x),
    "all rows": lambda x, layout: x.mean(dim=1, keepdim=True).expand_as(x),
    "tables": lambda x, layout: x.mean(dim=0, keepdim=True).expand_as(x),
    "dropout": lambda x, layout: F.dropout(x),
}


@dataclass(kw_only=True)
class PoolConfig(CustomConfig):
    family = "test-pool"

    reads: str
    declares: tuple[str, ...]


class Pool(custom.Sublayer):
    def __init__(self, style, cfg):
        super().__init__(style)
        self.reads, self.mixes = cfg.reads, tuple(cfg.declares)

    def branch(self, x, run, keep):
        return BRANCHES[self.reads](x, run.layout)


@custom.register
class PoolFamily(custom.CustomFamily):
    config_class = PoolConfig

    def block(self, cfg, layer):
        block = super().block(cfg, layer)
        if layer == 0:
            block.pool = Pool(self.style(cfg), cfg)
        return block


def pooling(reads, declares):
    options = {"task": "classification", "sublayers": ("feature_attn",), **SIZES}
    return HookedTabularTransformer(PoolConfig(reads=reads, declares=declares, **options))


def small(**options):
    return HookedTabularTransformer(CustomConfig(**{"task": "classification"} | SIZES | options))


@pytest.mark.parametrize(
    "options",
    [
        {"norm": "post", "columns_per_token": 2, "column_codes": True, "d_head": 3, "d_out": 2},
        {"task": "regression", "d_out": 1, "norm_kind": "rms", "gated_mlp": True},
        {"sublayers": ("sample_attn", "mlp", "mlp"), "columns_per_token": None, "max_columns": 3},
    ],
)
def test_custom_configs_pass(options):
    report = custom.check(small(**options))
    assert not report.skipped
    assert 0 < max(report.errors.values()) < 1e-4


@pytest.mark.parametrize("family", ["tabpfn-v3", "limix-2m"])
def test_published_families_pass(tiny, family):
    assert repr(custom.check(tiny(family))).startswith("Passed.")


@pytest.mark.parametrize(
    ("reads", "enough", "too_little", "message"),
    [
        ("tokens", ("tokens",), (), "other tokens"),
        ("token's place", ("tokens",), ("context",), "a token's place"),
        ("context", ("context",), ("tokens",), "other rows"),
        ("all rows", ("anything",), ("tokens", "context"), "other test rows"),
    ],
)
def test_undeclared_mixing_fails(reads, enough, too_little, message):
    custom.check(pooling(reads, enough))
    with pytest.raises(CheckError, match=f"blocks.0.pool declares .*{message}"):
        custom.check(pooling(reads, too_little))


@pytest.mark.parametrize(("reads", "message"), [("tables", "a batch"), ("dropout", "Two runs")])
def test_what_no_declaration_allows_fails(reads, message):
    with pytest.raises(CheckError, match=message):
        custom.check(pooling(reads, ("anything",)))


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda hook, x, run: x, "never reached .blocks.1.mlp.hook_own"),
        (lambda hook, x, run: hook(hook(x, run), run), "hook_own is called 2 times"),
        (lambda hook, x, run: [hook(x, run), x][1], "What blocks.1.mlp.hook_own returns is not"),
        (lambda hook, x, run: hook(x[..., :1], run).expand_as(x), r"hook_own.* is \[batch"),
        (lambda hook, x, run: hook(x, run) + run.sees(hook) * x.flip(-1), "without hooks differs"),
    ],
)
def test_a_misused_hook_point_fails(use, message):
    class Own(custom.Sublayer):
        def branch(self, x, run, keep):
            return use(self.hook_own, x, run)

    model = small(sublayers=("mlp",))
    model.blocks[1].mlp = Own(custom.Style(8))
    model.blocks[1].mlp.hook_own = HookPoint("batch row token d_model", d_model=8)
    with pytest.raises(CheckError, match=message):
        custom.check(model)


def test_a_setting_that_saving_would_lose_fails():
    model = small(sublayers=("feature_attn",))
    model.blocks[0].feature_attn.scale = 1.0
    with pytest.raises(CheckError, match="failed: saving and loading.\n"):
        custom.check(model)


def test_parity_is_checked_in_eval_mode():
    class Same(nn.Dropout):
        def forward(self, x, y):
            return super().forward(model(Inputs(x, y)))

    model, same = small(sublayers=("feature_attn",)), Same()
    assert custom.check(model, reference=same).errors["parity"] < 1e-5
    assert same.training
    for wrong, message in ((lambda y: y + 1e-3, "by 1.0e-03"), (lambda y: y[0], "the shape is")):
        with pytest.raises(CheckError, match=f"(?s)failed: parity.*{message}"):
            custom.check(model, reference=lambda x, y, f=wrong: f(model(Inputs(x, y))))


def test_what_cannot_be_checked_is_refused():
    model = bundled("mini-classifier")
    watching = model.hooks([("blocks.0.hook_write", lambda x, hook: None)])
    with watching, pytest.raises(InputError, match="hooks attached"):
        custom.check(model)
    with pytest.raises(InputError, match="bfloat16"):
        custom.check(model.bfloat16())


def test_the_command(command, tmp_path, capsys):
    pooling("tokens", ("tokens",)).save_pretrained(tmp_path)
    assert command("check", tmp_path) == 0
    assert capsys.readouterr().out.startswith("Passed.")
    pooling("tokens", ()).save_pretrained(tmp_path)
    assert "blocks.0.pool declares mixes=()" in command("check", tmp_path)
