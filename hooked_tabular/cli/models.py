"""The commands that list, verify and train models."""

import textwrap
from pathlib import Path
from typing import Annotated

import typer

from hooked_tabular.cli.options import Device, Seed, TaskOption


def models() -> None:
    """List the models that load by name, with their sizes and licences."""
    from hooked_tabular.model.loading.hub import is_cached
    from hooked_tabular.model.loading.registry import MODELS

    print(f"{'name':56}{'size':>10}  {'on disk':9}licence")
    for name, source in MODELS.items():
        state = "bundled" if source.repo is None else "cached" if is_cached(source) else "no"
        print(f"{name:56}{source.megabytes:>7,} MB  {state:9}{source.licence.name}")
    for licence in dict.fromkeys(source.licence for source in MODELS.values()):
        if licence.terms:
            print("\n" + textwrap.fill(f"{licence.name}: {licence.terms}", 80))
    print("\nThese are summaries. The licence in each publisher's repository is what binds.")


def verify(
    model: Annotated[str, typer.Argument(help="A model's name, or the path of a published file.")],
    task: TaskOption = None,
    device: Annotated[str, typer.Option(help="Where our model runs.")] = "cpu",
) -> None:
    """Compare a model with its publisher's own code, block by block, in float32."""
    from hooked_tabular import HookedTabularTransformer
    from hooked_tabular.upstream import verify as check

    loaded = HookedTabularTransformer.from_pretrained(model, task, device)  # type: ignore[arg-type]
    result = check.verify(loaded)
    print(f"{model} against {result.against}\n")
    print(f"{'':20}{'largest error':>14}{'largest value':>16}")
    for name, error in result.errors.items():
        mark = "" if result.within_tolerance(name) else "  too large"
        print(f"{name:20}{error:>14.1e}{result.sizes[name]:>16.3g}{mark}")
    print(
        f"\n{'Passed' if result.passed else 'FAILED'}. The tolerance is {check.TOLERANCE:.0e}, "
        f"and in proportion for a block whose values pass {check.LARGE_VALUE}."
    )
    raise typer.Exit(0 if result.passed else 1)


def train(
    task: Annotated[str, typer.Argument(help="classification or regression")],
    out: Annotated[Path, typer.Option(help="The folder for the model. A stopped run resumes.")],
    steps: Annotated[
        int | None, typer.Option(min=1, help="Batches.", show_default="as the bundled model")
    ] = None,
    layers: Annotated[int, typer.Option(min=1)] = 6,
    width: Annotated[int, typer.Option(min=4)] = 64,
    heads: Annotated[int, typer.Option(min=1)] = 4,
    seed: Seed = 0,
    device: Device = None,
) -> None:
    """Train a small model from scratch on synthetic tables."""
    from hooked_tabular import training

    cfg = training.mini_config(task, layers, width, heads)  # type: ignore[arg-type]
    training.train(cfg, steps, seed, out, device)
    print(f"Saved to {out.resolve()}")


COMMANDS = (models, verify, train)
