"""What the causal definitions imply, on every family."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import CLEARLY, assert_same, gap, make_table, noise_like, table_for
from standins import FAMILIES_AND_TASKS

from hooked_tabular import Inputs, Table, ablations, metrics
from hooked_tabular.effects import causal_effects, reduce_rows
from hooked_tabular.errors import InputError

ALL_KINDS = ("te", "de", "ie")


def outputs(name):
    return name.startswith("blocks.") and name.endswith(".hook_out")


@pytest.mark.parametrize(
    ("b_writes", "te", "de"),
    [(lambda a: 1, 0, 0), (lambda a: 1 - a, 0, 1), (lambda a: 0, 1, 1)],
    ids=["redundant", "repaired", "load-bearing"],
)
def test_the_papers_toy_cases(tiny, table, b_writes, te, de):
    """A writes a = 1, B writes b, and y = 1 if a + b > 0. Hooks make a real model compute that."""
    model, seen = tiny(), {}
    hooks = [
        ("blocks.0.hook_resid_pre", lambda x, hook: x * 0),
        ("blocks.0.hook_write", lambda x, hook: x * 0 + 1),
        ("blocks.1.hook_resid_pre", lambda x, hook: seen.update(a=x)),
        ("blocks.1.hook_write", lambda x, hook: x * 0 + b_writes(seen["a"])),
        ("blocks.2.hook_write", lambda x, hook: x * 0),
        ("unembed.hook_in", lambda x, hook: seen.update(total=x[0, -1, -1, 0])),
        ("unembed.hook_out", lambda x, hook: x * 0 + (seen["total"] > 0.5)),
    ]
    with model.hooks(hooks):
        result = causal_effects(model, table, metric=metrics.true_logit, freeze="layers")
    effects = result.sel(layer=0)
    assert [effects[k].item() for k in ("clean", "te", "de", "ce")] == [1, te, de, de - te]


@pytest.mark.parametrize("unit", ["layer", "sublayer"])
def test_a_post_norm_stack_of_constants_repairs_nothing(tiny, table, unit):
    model = tiny("tabpfn-v2")
    seeds = {name: i for i, name in enumerate(model.hook_dict)}
    with model.hooks([(outputs, lambda x, hook: noise_like(x, seeds[hook.name]))]):
        result = causal_effects(model, table, unit=unit, kinds=ALL_KINDS)
        arithmetic = causal_effects(model, table, freeze="layers")
    assert abs(result["te"]).max() > 0.05
    assert abs(result["ce"]).max() < 1e-5
    assert abs(result["ie"]).max() < 1e-5
    assert abs(arithmetic["ce"]).max() > 0.05  # the artefact that the default avoids


@pytest.mark.parametrize(("family", "task"), FAMILIES_AND_TASKS)
@pytest.mark.parametrize("unit", ["layer", "sublayer", "head"])
def test_total_effects_equal_plain_hooks(tiny, family, task, unit):
    model = tiny(family, task)
    inputs = model.encode(table_for(task))
    result = causal_effects(model, inputs, unit=unit, reduce=None, layers=[1])
    score = metrics.scorer(model, inputs)
    points = result["te"].stack(site=[d for d in result["te"].dims if d != "row"])
    for site in points["site"].values:
        name = ".".join(
            [
                "blocks",
                *map(str, site[:2]),
                {1: "hook_write", 2: "hook_out", 3: "hook_z"}[len(site)],
            ]
        )

        def zero(x, hook, site=site):
            (x[..., site[2], :] if unit == "head" else x).zero_()

        drop = score(model(inputs)) - score(model.run_with_hooks(inputs, [(name, zero)]))
        assert_same(points.sel(site=site), drop[0])
    assert abs(points).max() > CLEARLY


@pytest.mark.parametrize("unit", ["layer", "sublayer", "head"])
def test_shortcuts_do_not_change_effects(model, table, unit):
    """A user's hook must see whole activations, which turns pruning off."""
    ablation = ablations.Resample([make_table(12, 4, 6, seed=1)])
    fast = causal_effects(model, table, ablation, unit, kinds=ALL_KINDS, reduce=None)
    with model.hooks([(lambda name: True, lambda x, hook: hook.check_shape(x, hook.layout))]):
        slow = causal_effects(model, table, ablation, unit, kinds=ALL_KINDS, reduce=None)
    for kind in ALL_KINDS:
        assert_same(fast[kind], slow[kind])
    assert not model.hooked


def test_the_two_freezes_agree_exactly_on_pre_norm_models(model, table):
    result = causal_effects(model, table, kinds=ALL_KINDS, freeze=["sublayers", "layers"])
    post_norm = model.blocks[0].mlp.post_norm is not None
    for kind in ("de", "ie"):
        assert (gap(*result[kind].values) > 1e-4) == post_norm
        assert_same(
            result[kind].sel(freeze="layers"),
            causal_effects(model, table, kinds=kind, freeze="layers")[kind],
        )
    assert_same(result["ce"].isel(layer=-1), [0, 0], 1e-5)


def test_a_draw_depends_only_on_its_seed_and_site(model, table):
    donors = [make_table(seed=1), make_table(seed=2)]
    full = causal_effects(model, table, ablations.Resample(donors), kinds=ALL_KINDS)
    part = causal_effects(model, table, ablations.Resample(donors), kinds="de", layers=[1])
    other = causal_effects(model, table, ablations.Resample(donors, seed=1))
    assert full["te"].dims == ("layer", "donor")
    assert_same(part["de"], full["de"].sel(layer=[1]), 1e-5)
    assert gap(other["te"], full["te"]) > CLEARLY


def test_resampling_keeps_roles_apart_and_vectors_whole(tiny):
    model = tiny("tabpfn-v2")
    donor, layout = (model.layouts(t)["blocks"] for t in (make_table(6, 3, 5), make_table(60, 50)))
    source = torch.stack(torch.meshgrid(torch.arange(9), torch.arange(4), indexing="ij"), -1)[None]
    drawn = ablations.Resample([make_table()]).replacement(source, donor, layout, (0, 0))[0]
    for rows, donor_rows in ((layout.context_rows, range(6)), (layout.test_rows, range(6, 9))):
        for tokens, donor_tokens in ((layout.feature_tokens, range(3)), (layout.label_token, [3])):
            found = set(map(tuple, drawn[rows, tokens].reshape(-1, 2).tolist()))
            assert found == {(row, token) for row in donor_rows for token in donor_tokens}


def test_reducers_apply_to_each_run_before_subtracting(tiny):
    model, table = tiny(), make_table(n_test=10, n_classes=2)
    rows = causal_effects(model, table, reduce=None).sel(layer=0)
    clean, ablated = rows["clean"].values, (rows["clean"] - rows["te"]).values
    assert list(rows["row"]) == list(table.X_test.index)
    classes = [table.y_test.to_numpy() == c for c in (0, 1)]
    reducers = {
        "median": np.median,
        "mean": np.mean,
        "balanced": lambda s: np.mean([np.median(s[c]) for c in classes]),
    }
    for name, reducer in reducers.items():
        assert_same(reduce_rows(rows, name)["te"].item(), reducer(clean) - reducer(ablated), 1e-9)
    assert gap(reduce_rows(rows, "median")["te"], rows["te"].median()) > CLEARLY


def test_regression_scores_are_in_standard_deviations(regressor):
    table = table_for("regression")
    regressor.cfg.temperature = 1.0
    error = (regressor.predict(table) - table.y_test) / table.y_context.std(ddof=0)
    assert_same(causal_effects(regressor, table, reduce=None)["clean"], -(error**2))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"unit": "neuron"}, "unit must be"),
        ({"unit": "head", "freeze": "layers"}, 'needs unit="layer"'),
        ({"kinds": ("te", "ce")}, "kinds"),
        ({"reduce": "max"}, "reduce must be"),
        ({"ablation": "zero"}, r"Zero\(\)"),
        ({"layers": [7]}, "no layer 7"),
        ({"metric": lambda logits, y: logits.mean()}, "one score per test row"),
        ({"metric": metrics.negative_squared_error}, "classifier"),
    ],
)
def test_bad_arguments_are_named(tiny, table, arguments, message):
    with pytest.raises(InputError, match=message):
        causal_effects(tiny(), table, **arguments)


def test_unusable_tables_are_named(tiny, table):
    model = tiny()
    with pytest.raises(InputError, match="y_test"):
        causal_effects(model, Table(table.X_context, table.y_context, table.X_test))
    inputs = model.encode(table)
    with pytest.raises(InputError, match=r"\[9\] are not among"):
        causal_effects(model, replace(inputs, y_test=inputs.y_test * 0 + 9))
    with pytest.raises(InputError, match="batch of 2"):
        causal_effects(
            model,
            Inputs(
                *(t.repeat_interleave(2, 0) for t in (inputs.x, inputs.y_context, inputs.y_test))
            ),
        )
    with pytest.raises(InputError, match="at least one donor"):
        ablations.Resample([])
