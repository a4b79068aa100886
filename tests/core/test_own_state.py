"""What belongs to a run is seen by no other, and what is on the model can always be removed."""

import pickle
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from helpers import CLEARLY, assert_same, disturb, gap, make_table

from hooked_tabular import attribution, corruptions, lens, patching
from hooked_tabular.core.hooks import HookHandle
from hooked_tabular.errors import HookError, InputError

NAME = "blocks.1.hook_write"


def elsewhere(job):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(job).result()


@pytest.mark.parametrize("where", [lambda job: job(), elsewhere], ids=["nested", "thread"])
def test_a_run_during_another_sees_none_of_it(model, table, where):
    other, seen = make_table(12, 4, seed=1), []
    plain, expected = model(other), model.run_with_cache(table, fwd_hooks=[(NAME, disturb)])[1]

    def meanwhile(x, hook):
        seen.append((where(lambda: model(other)), hook.layout.n_test))

    hooks = [(NAME, disturb), ("blocks.2.hook_resid_pre", meanwhile)]
    _, cache = model.run_with_cache(table, "hook_resid_post", fwd_hooks=hooks)
    [(output, n_test)] = seen
    assert output.equal(plain)
    assert n_test == 5
    for name in cache:
        assert_same(cache[name], expected[name], 1e-5)


def test_an_analysis_changes_nothing_that_another_thread_could_see(tiny, table):
    model, seen = tiny(), []

    def metric(logits, target):
        seen.append((model.hooked, all(weight.requires_grad for weight in model.parameters())))
        return logits[..., 0]

    noisy = corruptions.add_noise(table)
    for sweep in (patching.activation_patch, patching.attribution_patch, patching.path_patch):
        sweep(model, table, noisy, "mlp.hook_post", metric=metric)
    assert set(seen) == {(False, True)}


def test_a_scope_applies_to_every_thread_and_a_second_threads_is_refused(tiny, table):
    model = tiny()

    def scoped():
        with model.hooks([("blocks.0.hook_write", disturb)]):
            return model(table)

    with model.hooks([(NAME, disturb)]):
        assert elsewhere(lambda: model(table)).equal(model(table))
        assert gap(scoped(), model(table)) > CLEARLY
        with pytest.raises(HookError, match="Another thread.*run_with_hooks"):
            elsewhere(scoped)
    assert elsewhere(scoped).equal(scoped())
    assert not model.hooked


def test_whatever_an_interrupt_leaves_can_be_reset(tiny, table, monkeypatch):
    model = tiny()

    def interrupt(*_):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        model.run_with_cache(table, fwd_hooks=[(NAME, interrupt)])
    assert not model.hooked
    model.hook_dict[NAME].observe(lambda *_: None)
    with monkeypatch.context() as patch:
        patch.setattr(HookHandle, "remove", interrupt)
        with pytest.raises(KeyboardInterrupt), model.hooks([("hook_write", disturb)]):
            pass
    assert model.hooked
    model.reset_hooks()
    assert not model.hooked


def test_a_hook_is_the_same_key_in_every_run(tiny, table):
    model, kept = tiny(), {}
    model.run_with_hooks(table, [(NAME, lambda x, hook: kept.update({hook: hook.layout}))])
    model.run_with_hooks(make_table(9), [(NAME, lambda x, hook: kept.setdefault(hook) and None)])
    [(hook, layout)] = kept.items()
    assert (hook, hook.layout) == (model.hook_dict[NAME], layout)


class Halve(torch.nn.Module):
    def forward(self, x, factor=0.5, hook=None):
        return x * factor


def halve(x, factor=0.5, hook=None):
    return x * factor


@pytest.mark.parametrize(
    "function",
    [
        halve,
        Halve(),
        partial(halve, factor=0.5),
        lambda x, *, hook: x / 2,
        lambda x, factor=0.5, **_: x * factor,
        lambda x, point, **_: x / 2,
        lambda *both, **_: both[0] / 2 if both[1].name == NAME else None,
    ],
)
def test_every_signature_gets_the_point_in_the_right_place(tiny, table, function):
    model = tiny()
    expected = model.run_with_hooks(table, [(NAME, lambda x, point: x / 2)])
    assert model.run_with_hooks(table, [(NAME, function)]).equal(expected)


def test_a_function_that_cannot_be_a_hook_is_refused(tiny):
    with pytest.raises(HookError, match=r"fn\(activation, hook\).*\(x\)"):
        tiny().add_hook(NAME, lambda x: x)


def test_a_cache_replays_in_the_precision_of_its_run(model, table):
    name, autocast = "blocks.1.mlp.hook_post", torch.autocast("cpu", torch.bfloat16)
    with autocast:
        replaying, stored = (model.run_with_cache(table, names)[1] for names in (None, name))
    assert replaying[name].dtype == torch.bfloat16
    assert_same(replaying[name].float(), stored[name].float(), 0.03)
    replaying, stored = (model.run_with_cache(table, names)[1] for names in (None, name))
    with autocast:
        inside = replaying[name]
    assert_same(inside, stored[name], 1e-5)


def test_what_needs_gradients_names_inference_mode(tiny, table):
    model, corrupt = tiny(), corruptions.shuffle_labels(table)
    expected = patching.activation_patch(model, table, corrupt, "hook_write")
    with torch.inference_mode():
        assert_same(patching.activation_patch(model, table, corrupt, "hook_write"), expected, 1e-6)
        for job in (
            lambda: patching.attribution_patch(model, table, corrupt, "hook_write"),
            lambda: attribution.direct_attribution(model, table),
            lambda: lens.TunedLens.fit(model, n_tables=2, steps=2),
        ):
            with pytest.raises(InputError, match="inference_mode"):
                job()


def test_the_default_dtype_changes_nothing(tiny, table):
    model = tiny("tabpfn-v3")

    def results():
        tuned = lens.TunedLens.fit(model, n_tables=2, steps=2)
        patched = patching.activation_patch(
            model, table, corruptions.add_noise(table), "hook_write"
        )
        return tuned(model, table), patched

    expected = results()
    torch.set_default_dtype(torch.float64)
    try:
        found = results()
    finally:
        torch.set_default_dtype(torch.float32)
    for ours, theirs in zip(found, expected, strict=True):
        assert_same(ours, theirs, 1e-6)


def test_a_pickled_selection_has_neither_weights_nor_hooks(tiny, table):
    model = tiny()
    with model.hooks([(NAME, lambda x, hook: None)]):  # which could not be pickled
        _, cache = model.run_with_cache(table, "hook_resid_pre", rows="test")
        content = pickle.dumps(cache)
    assert len(content) < sum(weight.nbytes for weight in model.parameters()) / 3
    assert pickle.loads(content)["resid_pre", -1].equal(cache["resid_pre", 2])
