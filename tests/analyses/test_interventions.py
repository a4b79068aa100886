"""The ready-made hooks, checked on the activation that each leaves behind."""

import pytest
import torch
from helpers import CLEARLY, assert_same, bundled, gap, labels_every_layer, make_table, noise_like

from hooked_tabular import Positions, interventions
from hooked_tabular.errors import InputError

STREAM, Z, PATTERN = (
    "blocks.1.hook_resid_post",
    "blocks.1.sample_attn.hook_z",
    "blocks.1.sample_attn.hook_pattern",
)


def before_and_after(model, table, name, hook):
    before = model.run_with_cache(table, name)[1][name]
    with model.hooks([(name, hook)]):
        return before, model.run_with_cache(table, name)[1][name]


def test_ablating_touches_only_what_is_named(model, table):
    before, after = before_and_after(
        model, table, Z, interventions.ablate(heads=1, rows="test", tokens="label")
    )
    before[:, -5:, -1, 1] = 0
    assert torch.equal(before, after)
    hook = interventions.ablate("mean", neurons=[2, 5])
    before, after = before_and_after(model, table, "blocks.0.mlp.hook_post", hook)
    for rows in (slice(-25), slice(-25, -5), slice(-5, None)):
        before[:, rows, :, [2, 5]] = before[:, rows, :, [2, 5]].mean(dim=1, keepdim=True)
    assert_same(before, after, 1e-6)


def test_resampling_from_a_cache_keeps_roles(model, table):
    _, donor = model.run_with_cache(make_table(12, 4, 5, seed=1))
    _, after = before_and_after(model, table, Z, interventions.ablate(donor))
    pool = donor[Z][0, -4:, -1].flatten(1)
    assert (after[0, -5:, -1].flatten(1)[:, None] == pool).all(dim=-1).any(dim=-1).all()


def test_scaling_steering_and_projecting(model, table):
    before, after = before_and_after(
        model, table, "blocks.1.mlp.hook_out", interventions.scale(2, rows="context")
    )
    before[:, -25:-5] *= 2
    assert torch.equal(after, before)
    vector = noise_like(before[0, 0, 0])
    before, after = before_and_after(
        model, table, STREAM, interventions.steer(vector, 3, rows=Positions([0]))
    )
    assert_same((after - before).sum(dim=1), 3 * vector.expand_as(before[:, 0]))
    before, after = before_and_after(model, table, STREAM, interventions.project_out(vector))
    assert abs(after @ vector).max() < 1e-4 < abs(before @ vector).max()
    assert torch.linalg.matrix_rank((before - after).flatten(0, 2), atol=1e-4) == 1


def test_a_difference_of_means_steers_and_its_random_control_does_not():
    model, table = bundled("mini-classifier"), make_table(150, 100, n_classes=2)
    name = "blocks.4.hook_resid_post"
    vectors = model.run_with_cache(table, name, rows="test", tokens="label")[1][name][0, :, 0]
    vector = interventions.difference_of_means(vectors, table.y_test == 1)

    def shift(direction):
        hook = interventions.steer(direction, rows="test", tokens="label")
        change = model.run_with_hooks(table, [(name, hook)]) - model(table)
        return (change[..., 1] - change[..., 0]).mean()

    controls = [interventions.random_direction(vector, seed) for seed in range(5)]
    assert_same(controls[0].norm(), vector.norm())
    assert shift(vector) > max(1, 2 * max(abs(shift(control)) for control in controls))


def test_forcing_a_pattern(model, table):
    before, after = before_and_after(
        model, table, PATTERN, interventions.force_pattern(rows="test", heads=0)
    )
    n_keys = before.shape[-1]
    before[:, :, 0, -5:] = 1 / n_keys
    assert_same(after, before, 1e-7)
    with model.hooks([(PATTERN, interventions.force_pattern(5 * torch.eye(n_keys)[3]))]):
        _, cache = model.run_with_cache(table)
    gate = cache["gate", 1][:, -1, ..., None] if labels_every_layer(model) else 1
    assert_same(cache[Z][:, -1], gate * cache["v_test", 1][:, 3])


def test_splicing_a_module(model, table):
    module = torch.nn.Linear(model.cfg.d_model, model.cfg.d_model)
    before, after = before_and_after(model, table, STREAM, interventions.splice(module))
    assert_same(after, module(before))
    output = model.run_with_hooks(
        table, [(STREAM, interventions.splice(module, keep_error=True))], grad=True
    )
    assert_same(output, model(table))
    output.sum().backward()
    assert module.weight.grad.any()


def test_noise_repeats_by_seed_and_differs_by_point(model, table):
    def added(name, seed):
        before, after = before_and_after(model, table, name, interventions.noise(0.5, seed))
        return after - before

    assert torch.equal(added(STREAM, 0), added(STREAM, 0))
    assert added(STREAM, 0).std() == pytest.approx(0.5, rel=0.1)
    assert gap(added(STREAM, 0), added(STREAM, 1)) > CLEARLY
    assert gap(added(STREAM, 0), added("blocks.0.hook_resid_post", 0)) > CLEARLY


@pytest.mark.parametrize(
    ("name", "hook", "message"),
    [
        (STREAM, interventions.ablate(heads=0), "no head axis"),
        (Z, interventions.ablate(heads=9), "cannot index 3 heads"),
        (PATTERN, interventions.ablate("mean"), "Roles need"),
        (STREAM, interventions.steer(torch.ones(5)), "width 24"),
        (STREAM, interventions.force_pattern(), "belongs on a hook_pattern"),
        (PATTERN, interventions.force_pattern(torch.zeros(20)), "not all zero"),
        (PATTERN, interventions.force_pattern(torch.ones(7)), "do not fit"),
        (STREAM, interventions.splice(lambda x: (x, x)), "must return one"),
    ],
)
def test_errors(tiny, table, name, hook, message):
    with pytest.raises(InputError, match=message):
        tiny().run_with_hooks(table, [(name, hook)])
