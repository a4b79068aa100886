"""What hooks, caches, sweeps and files promise, each as comparisons with the plain run."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from tempfile import TemporaryDirectory

import torch
from torch import Tensor, nn

from hooked_tabular.custom.trial import Comparison, NotApplicable, Trial, same
from hooked_tabular.model import HookedTabularTransformer
from hooked_tabular.sweeps import Edit, Sweep, Where

Reference = Callable[[Tensor, Tensor], Tensor]
Comparisons = Iterator[Comparison]

MOST_SAVED_BYTES = 2**29


def runs_repeat(trial: Trial) -> Comparisons:
    model, inputs = trial.model, trial.inputs
    x, weights = inputs.x.clone(), model.weights_hash()
    yield Comparison("The output is not finite", bool(trial.output.isfinite().all()))
    yield same(model(inputs), model(inputs), "Two runs differ; dropout needs model.eval()")
    yield same(inputs.x.nan_to_num(), x.nan_to_num(), "A run wrote to its inputs")
    yield Comparison("A run changed the weights or buffers", model.weights_hash() == weights)


def hooks_see_whole_activations(trial: Trial) -> Comparisons:
    """The plain run has already refused a point that is never called, or has another shape."""
    for name, seen in trial.seen.items():
        yield Comparison(f"{name} is called {len(seen)} times in a run", len(seen) == 1)


def hooks_are_writable(trial: Trial) -> Comparisons:
    """A gradient, if only of zeros, comes back to each point whose result is used."""
    inputs, run = trial.model.start(trial.inputs, grad=True)
    run, values = run.recording(trial.values)
    output = trial.model.complete(inputs, run, grad=True)
    gradients = torch.autograd.grad(output.sum(), list(values.values()), allow_unused=True)
    for name, gradient in zip(values, gradients, strict=True):
        fault = f"What {name} returns is not used, or no gradient comes back to it"
        yield Comparison(fault, gradient is not None)


def shortened_runs(trial: Trial) -> Comparisons:
    model = trial.model
    yield same(model(trial.inputs), trial.output, "A run without hooks differs")
    resid, layout = model.input_to_embed(trial.inputs)
    for layer in range(len(model.blocks)):
        yield same(model.resume(resid, layout, layer), trial.output, f"Resuming at {layer} differs")
        resid = model.run_blocks(resid, layout, [layer])
    yield same(model.unembed(resid, layout), trial.output, "Running block by block differs")


def batches(trial: Trial) -> Comparisons:
    inputs = replace(trial.inputs, y_test=None)
    other = replace(inputs, x=trial.varied(inputs.x), y_context=inputs.y_context.flip(1))
    x, y = (torch.cat([getattr(other, name), getattr(inputs, name)]) for name in ("x", "y_context"))
    expected = torch.cat([trial.model(other), trial.output])
    together = trial.model(replace(inputs, x=x, y_context=y))
    yield same(together, expected, "The tables of a batch affect each other")


def cache_replays(trial: Trial) -> Comparisons:
    _, cache = trial.model.run_with_cache(trial.inputs)
    for name, value in trial.values.items():
        yield same(cache[name], value, f"The cache's {name} differs")


@torch.no_grad()
def sweeps(trial: Trial) -> Comparisons:
    """Each point is edited whole and in the test rows alone: by the engine, and by a hook."""
    cases: list[tuple[str, Edit]] = []
    for name in _distinct_points(trial):
        point, value = trial.points[name], trial.varied(trial.values[name])
        cases.append((name, Edit(value)))
        if "row" in point.axes:
            mask = Where(rows="test").mask(point, trial.layouts[point.stage])
            cases.append((name, Edit(value, mask)))
    # Each variant is given twice, so that the engine batches it.
    variants = [{name: edit} for name, edit in cases for _ in range(2)]
    outputs = Sweep(trial.model, trial.inputs).measure(variants, lambda output: output)
    for (name, edit), pair in zip(cases, outputs.split(2), strict=True):
        plain = trial.model.run_with_hooks(trial.inputs, [(name, lambda x, hook, e=edit: e(x))])
        fault = f"A sweep over {name}{'' if edit.mask is None else ' in the test rows'} differs"
        yield same(pair, plain.expand_as(pair), fault)


def _distinct_points(trial: Trial) -> list[str]:
    """All points, but for those of a block that is built like an earlier one of its stage."""
    repeats: set[str] = set()
    for stage in trial.model.stages:
        kinds = []
        for block in trial.model.blocks_of(stage):
            if (kind := _structure(block)) in kinds:
                repeats.update(block.points)
            kinds.append(kind)
    return [name for name in trial.model.running_order() if name not in repeats]


def _structure(module: nn.Module) -> list[tuple[str, type]]:
    return [(name, type(part)) for name, part in module.named_modules()]


def saving_and_loading(trial: Trial) -> Comparisons:
    model = trial.model
    if sum(tensor.nbytes for tensor in model.state_dict().values()) > MOST_SAVED_BYTES:
        raise NotApplicable("the model is too large to hold twice")
    if _structure(model)[1:] != _structure(HookedTabularTransformer(model.cfg))[1:]:
        raise NotApplicable("its modules are not those that its family builds")
    with TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        loaded = HookedTabularTransformer.from_pretrained(folder, None, model.device, model.dtype)
    yield same(loaded(trial.inputs), trial.output, "A saved copy gives another output")


@torch.no_grad()
def parity(trial: Trial, reference: Reference) -> Comparisons:
    ours, given = trial.values["unembed.hook_out"], [trial.inputs.x, trial.inputs.y_context]
    like = ours
    with ExitStack() as restore:
        if isinstance(reference, nn.Module):
            like = next(reference.parameters(), ours)
            for module in reference.modules():
                restore.callback(setattr, module, "training", module.training)
            reference.eval()
        theirs = reference(*(tensor.to(like, copy=True) for tensor in given))
    theirs = theirs[..., None] if theirs.shape == ours.shape[:-1] else theirs
    yield same(theirs, ours, "The reference's output differs from the model's")
