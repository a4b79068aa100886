"""An attached dictionary, under every shortcut, against plain hooks that do its work by hand."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from dictionaries import random_dictionary
from helpers import CLEARLY, assert_same, disturb, gap, make_table

from hooked_tabular import ActivationCache, interventions, metrics, patching, sae
from hooked_tabular.errors import HookError, HookNameError, InputError

SITE = "blocks.0.hook_resid_post"
LATENTS = f"{SITE}.hook_latents"
PLACES = [
    ("blocks.1.hook_resid_pre", "test", "label", False),
    ("blocks.0.hook_resid_post", None, None, False),
    ("blocks.0.hook_write", "test", None, False),
    ("blocks.0.sample_attn.hook_z", "test", "label", False),
    ("blocks.0.sample_attn.hook_out", "context", None, False),
    ("blocks.1.mlp.hook_post", "test", "label", False),
    ("blocks.0.mlp.hook_out", "test", "label", True),
    ("unembed.hook_in", "test", "label", False),
]
everywhere = pytest.mark.parametrize("place", PLACES, ids=lambda place: place[0])
both_ways = pytest.mark.parametrize("keep_error", [True, False])


class ByHand:
    """Hooks that pass a site through a dictionary, with `edit` applied to its latents."""

    def __init__(self, dictionary, keep_error=True, edit=lambda latents: latents):
        self.dictionary, self.keep_error, self.edit = dictionary, keep_error, edit
        site = dictionary.home.site
        reads = site.replace("hook_out", "hook_in") if dictionary.transcoder else site
        self.hooks = [(reads, self.read), (site, self.write)]

    def read(self, x, hook):
        self.source = x

    def write(self, x, hook):
        d, layout = self.dictionary, hook.layout
        inside = torch.zeros(*x.shape[:3], 1, dtype=torch.bool)
        rows = layout.row_roles.get(d.home.rows, slice(None))
        inside[:, rows, layout.token_roles.get(d.home.tokens, slice(None))] = True
        self.latents = d.encode(self.source.flatten(3)) * inside
        self.edited = self.edit(self.latents.clone())
        error = x.flatten(3) - d.decode(self.latents) if self.keep_error else 0
        return torch.where(inside, d.decode(self.edited) + error, x.flatten(3)).reshape(x.shape)


def taking(source, latent):
    return lambda latents: torch.where(torch.arange(latents.shape[-1]) == latent, source, latents)


def score(model, inputs, output):
    return metrics.scorer(model, inputs)(output).mean()


@pytest.fixture
def pair(tiny, table):
    model = tiny()
    clean = model.encode(table)
    other = make_table(seed=1)
    return model, clean, model.encode(other, like=clean)


def latents_by_hand(model, inputs, dictionary, keep_error=True):
    by_hand = ByHand(dictionary, keep_error)
    output = model.run_with_hooks(inputs, by_hand.hooks)
    return by_hand.latents, output


def test_at_any_site_of_any_family_only_an_edit_changes_the_run(model, table):
    inputs, plain, n_sites = model.encode(table), model(table), 0
    for name, point in model.points.items():
        if point.kind in ("scores", "pattern") or name.split(".")[1] in ("1", "2", "3"):
            continue
        try:
            dictionary = random_dictionary(model, name, None, None)
        except InputError:
            assert point.axes[-1] in ("one", "class") or point.axes[0] != "batch"
            continue
        ablation = [(dictionary.hook_name, interventions.ablate(latents=[0, 1]))]

        def by_hand(x, hook, d=dictionary):
            vectors = x.flatten(x.ndim - (2 if "head" in hook.axes else 1))
            return x - (d.encode(vectors)[..., :2] @ d.W_dec[:2]).reshape(x.shape)

        with model.saes(dictionary):
            ablated = model.run_with_hooks(inputs, ablation)
        assert_same(ablated, model.run_with_hooks(inputs, [(name, by_hand)]))
        n_sites += gap(ablated, plain) > CLEARLY
    assert n_sites > 15
    assert not model.hooked


@everywhere
def test_with_its_error_kept_no_output_and_no_other_gradient_changes(pair, place):
    model, inputs, _ = pair
    dictionary, names = random_dictionary(model, *place), list(model.points)

    def run(names):
        model.zero_grad()
        output, cache = model.run_with_cache(inputs, names, incl_bwd=True)
        score(model, inputs, output).backward()
        return output, cache, [w.grad for w in model.parameters() if w.grad is not None]

    output, cache, weights = run(names)
    unseen = model(inputs)
    with model.saes(dictionary):
        assert torch.equal(model(inputs), unseen)
        attached, with_latents, attached_weights = run([*names, dictionary.hook_name])
    assert torch.equal(attached, output)
    for name in cache:
        assert_same(with_latents[name], cache[name], 1e-6)
    torch.testing.assert_close(attached_weights, weights, atol=1e-6, rtol=1e-5)
    expected, _ = latents_by_hand(model, inputs, dictionary)
    assert_same(with_latents[dictionary.hook_name], expected)
    slope = cache[place[0] + "_grad"].flatten(3) @ dictionary.W_dec.T
    inside = expected.any(dim=-1, keepdim=True)
    assert_same(with_latents[dictionary.hook_name + "_grad"], slope * inside, 1e-6)
    assert (slope * inside).abs().max() > 1e-4


@everywhere
@both_ways
def test_a_whole_cache_is_right_after_the_scope_and_the_dictionary_are_gone(
    pair, place, keep_error
):
    model, inputs, _ = pair
    dictionary = random_dictionary(model, *place)
    by_hand = ByHand(dictionary, keep_error, taking(0, 1))
    noise = [(place[0], disturb)]
    hooks = [*noise, (dictionary.hook_name, interventions.ablate(latents=1))]
    names = list(model.points)
    wanted, expected = model.run_with_cache(
        inputs, names, incl_bwd=True, fwd_hooks=noise + by_hand.hooks
    )
    score(model, inputs, wanted).backward()
    with model.saes(dictionary, keep_error):
        output, cache = model.run_with_cache(inputs, incl_bwd=True, fwd_hooks=hooks)
        _, forward_only = model.run_with_cache(inputs, fwd_hooks=hooks)
    score(model, inputs, output).backward()
    dictionary.W_enc.zero_()
    assert_same(cache[dictionary.hook_name], by_hand.edited)
    for name in (n for n in names if n.endswith(("_in", "_out", "_z", "_post", "_pre"))):
        assert_same(forward_only[name], expected[name])
        if not (dictionary.transcoder and name == "blocks.0.mlp.hook_in"):  # read inside the hook
            assert_same(cache[name + "_grad"], expected[name + "_grad"], 1e-5)
    assert_same(forward_only.decompose_resid().sum(0), expected[model.depths()[-1]])


@everywhere
@both_ways
def test_patching_latents_and_its_estimate(pair, place, keep_error):
    model, clean, corrupt = pair
    dictionary = random_dictionary(model, *place)
    source, _ = latents_by_hand(model, clean, dictionary, keep_error)
    base_latents, base = latents_by_hand(model, corrupt, dictionary, keep_error)
    expected = [
        score(model, clean, model.run_with_hooks(corrupt, hooks)) - score(model, clean, base)
        for hooks in (ByHand(dictionary, keep_error, taking(source, i)).hooks for i in range(6))
    ]
    share = torch.zeros(6, requires_grad=True)
    blend = ByHand(dictionary, keep_error, lambda z: z + share * (source - base_latents))
    score(model, clean, model.run_with_hooks(corrupt, blend.hooks, grad=True)).backward()
    with model.saes(dictionary, keep_error):
        arguments = model, clean, corrupt, dictionary.hook_name, "latent"
        for rows in {None, place[1]}:  # test rows alone share one context
            assert_same(patching.activation_patch(*arguments, rows=rows), torch.stack(expected))
        assert_same(patching.attribution_patch(*arguments), share.grad)
    assert torch.stack(expected).abs().max() > CLEARLY


@everywhere
def test_patching_around_a_dictionary_that_replaces_its_site(pair, place):
    model, clean, corrupt = pair
    dictionary = random_dictionary(model, *place)
    sites = ["sample_attn.hook_z", "sample_attn.hook_out", "mlp.hook_out", "hook_write", place[0]]

    def sweeps():
        arguments = model, clean, corrupt, list(dict.fromkeys(sites))
        return [
            patching.activation_patch(*arguments, rows="test", layers=[0, 1]),
            patching.activation_patch(*arguments, layers=[0, 1]),
            patching.path_patch(*arguments[:3], sites[:4], layers=[0, 1]),
        ]

    with model.hooks(ByHand(dictionary, keep_error=False).hooks):
        expected = sweeps()
    with model.saes(dictionary, keep_error=False):
        found = sweeps()
    for one, other in zip(found, expected, strict=True):
        assert_same(one.fillna(0), other.fillna(0))
    assert gap(found[1].fillna(0), sweeps()[1].fillna(0)) > CLEARLY


def held(cache, between):
    return [(name, lambda x, hook: cache[hook.name]) for name in between]


@pytest.mark.parametrize("place", PLACES[:-1], ids=lambda place: place[0])
@both_ways
def test_the_direct_path_from_a_latent(pair, place, keep_error):
    model, clean, corrupt = pair
    dictionary = random_dictionary(model, *place)
    source, _ = latents_by_hand(model, clean, dictionary, keep_error)
    base, cache = model.run_with_cache(corrupt, fwd_hooks=ByHand(dictionary, keep_error).hooks)
    own = place[0].rpartition(".")[0] + ".hook_out"
    others = [n for n in model.points if n.startswith("blocks") and n.endswith("_out") and n != own]
    expected = [
        score(model, clean, model.run_with_hooks(corrupt, hooks + held(cache, others)))
        for hooks in (ByHand(dictionary, keep_error, taking(source, i)).hooks for i in range(6))
    ]
    with model.saes(dictionary, keep_error):
        found = patching.path_patch(model, clean, corrupt, dictionary.hook_name, by="latent")
    assert_same(found, torch.stack(expected) - score(model, clean, base))
    assert (abs(found).max() > CLEARLY) == (place[1] != "context")


@everywhere
@both_ways
def test_the_path_into_latents(pair, place, keep_error):
    model, clean, corrupt = pair
    dictionary, sender = random_dictionary(model, *place), "blocks.0.feature_attn.hook_out"
    plain = ByHand(dictionary, keep_error)
    base, cache = model.run_with_cache(corrupt, fwd_hooks=plain.hooks)
    _, source = model.run_with_cache(clean, sender)
    own = place[0].rpartition(".")[0] + ".hook_out"
    others = [n for n in model.points if n.startswith("blocks") and n.endswith("_out") and n != own]
    model.run_with_hooks(corrupt, held(cache, others) + held(source, [sender]) + plain.hooks)
    received = ByHand(dictionary, keep_error, lambda _: plain.latents)
    expected = score(model, clean, model.run_with_hooks(corrupt, received.hooks))
    with model.saes(dictionary, keep_error):
        found = patching.path_patch(model, clean, corrupt, sender, dictionary.hook_name)
    assert_same(found[0], expected - score(model, clean, base))


def test_other_positions_are_left_alone_and_cannot_be_asked_for(pair):
    model, clean, corrupt = pair
    dictionary = random_dictionary(model, SITE)
    _, plain = model.run_with_cache(clean, SITE)
    steering = [(LATENTS, interventions.steer(torch.ones(6)))]
    with model.saes({SITE: dictionary}):
        _, cache = model.run_with_cache(clean, SITE, fwd_hooks=steering)
        by_position = patching.activation_patch(model, clean, corrupt, LATENTS, ("role", "token"))
        for asking in (
            lambda: patching.activation_patch(model, clean, corrupt, LATENTS, rows="context"),
            lambda: model.run_with_cache(clean, LATENTS, tokens="features"),
            lambda: model.run_with_hooks(clean, [(LATENTS, interventions.ablate(rows="context"))]),
        ):
            with pytest.raises(InputError, match="whose dictionary is for"):
                asking()
    changed = (cache[SITE] != plain[SITE]).any(dim=-1)[0]
    assert changed[-5:, -1].all()
    assert changed.sum() == 5
    assert by_position.to_series().index.tolist() == [("test", "<label>")]


def test_latents_are_named_like_any_point_and_survive_saving(pair, tmp_path):
    model, inputs, _ = pair
    sites = [f"blocks.{i}.hook_resid_post" for i in range(2)]
    with model.saes([random_dictionary(model, site) for site in sites]):
        model.reset_hooks()
        _, cache = model.run_with_cache(inputs, "hook_resid_post.hook_latents")
        copy = pickle.loads(pickle.dumps(model))
        order = model.running_order()
    assert list(cache) == [f"{site}.hook_latents" for site in sites]
    assert order[order.index(SITE) - 1] == LATENTS
    assert len(order) == len(set(order))
    assert torch.equal(copy.run_with_cache(inputs)[1]["latents", 0], cache[LATENTS])
    cache.save(tmp_path / "cache")
    assert torch.equal(ActivationCache.load(tmp_path / "cache")[LATENTS], cache[LATENTS])
    with pytest.raises(HookNameError):
        model.run_with_cache(inputs, LATENTS)


@both_ways
def test_a_kept_context_sees_the_dictionary(tiny, table, keep_error):
    model = tiny()
    dictionary, fitted = random_dictionary(model, SITE), model.with_context(table)
    with model.hooks(ByHand(dictionary, keep_error, taking(0, 1)).hooks):
        expected = model(table)
    with model.saes(dictionary, keep_error):
        found = fitted.with_hooks([(LATENTS, interventions.ablate(latents=1))]).output(table.X_test)
    assert_same(found, expected)
    assert gap(found, model(table)) > CLEARLY


def test_a_dictionary_is_refused_where_it_does_not_belong(tiny):
    model, other = tiny(), tiny(task="regression")
    dictionary = random_dictionary(model, SITE)
    for host, given, message in (
        (other, dictionary, "other weights"),
        (model, {"blocks.1.hook_resid_post": dictionary}, "is for 'blocks.0"),
        (model, dictionary.moved(site="blocks.0.mlp.hook_post"), "width"),
        (model, dictionary.moved(site="blocks.0.sample_attn.hook_pattern"), "vector of one width"),
        (model, dictionary.moved(site=None), "records no site"),
        (model, [dictionary, dictionary], "has a dictionary already"),
        (model, {SITE: torch.nn.Identity()}, "interventions.splice"),
    ):
        with pytest.raises((InputError, HookError), match=message), host.saes(given):
            pass
    assert not model.hooked
    with other.saes(dictionary.moved(other, site="blocks.1.hook_resid_post")):
        assert "blocks.1.hook_resid_post.hook_latents" in other.hook_dict
    with pytest.raises(InputError, match="tables of any shape"):
        sae.Home(SITE, rows=[0, 1])


def test_a_second_threads_scope_is_refused(tiny):
    model = tiny()
    first, second = (random_dictionary(model, f"blocks.{i}.hook_write") for i in range(2))
    scopes = [lambda: model.saes(second), lambda: model.hooks([(SITE, disturb)])]
    with model.saes(first), ThreadPoolExecutor(1) as pool:
        for scope in scopes:
            with pytest.raises(HookError, match="Another thread"):
                pool.submit(scope().__enter__).result()
    assert not model.hooked
