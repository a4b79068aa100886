"""The `hooked-tabular` command. Heavy imports wait until a command runs."""

from __future__ import annotations

import sys
import textwrap
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from hooked_tabular.errors import HookedTabularError

if TYPE_CHECKING:
    from hooked_tabular import HookedTabularTransformer, Table

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)

Out = Annotated[Path, typer.Option(help="The folder for the report and the results.")]
Files = Annotated[
    list[Path] | None,
    typer.Argument(help="CSV files with a header.", show_default="scikit-learn's tables"),
]
Model = Annotated[
    str | None, typer.Option(help="A model's name or path.", show_default="a bundled one")
]
TaskOption = Annotated[
    str | None, typer.Option(help="classification or regression, for a path that holds both.")
]
Target = Annotated[str | None, typer.Option(help="The column to predict.", show_default="the last")]
Categorical = Annotated[
    list[str] | None, typer.Option(help="A column to read as categories. Repeatable.")
]
NContext = Annotated[
    int | None, typer.Option(min=2, help="Most context rows.", show_default="1000")
]
NTest = Annotated[int | None, typer.Option(min=1, help="Most test rows.", show_default="500")]
Seed = Annotated[int, typer.Option(min=0, max=2**31, help="Seeds every random draw.")]
Device = Annotated[str | None, typer.Option(help="A torch device.", show_default="CUDA if present")]


@app.callback()
def commands() -> None:
    """Study what happens inside tabular foundation models."""


@app.command()
def self_repair(
    out: Out,
    files: Files = None,
    model: Model = None,
    task: TaskOption = None,
    target: Target = None,
    categorical: Categorical = None,
    n_context: NContext = None,
    n_test: NTest = None,
    unit: Annotated[str, typer.Option(help="What to ablate: layer, sublayer or head.")] = "layer",
    donors: Annotated[int, typer.Option(min=1, help="Most donor tables for each table.")] = 8,
    threshold: Annotated[float, typer.Option(help="The smallest effect that counts.")] = 0.1,
    seed: Seed = 0,
    device: Device = None,
) -> None:
    """Measure whether later layers make up for an ablated one, and write a report."""
    from hooked_tabular.studies import self_repair as study

    settings = study.Settings(donors, seed, threshold, unit=unit)  # type: ignore[arg-type]
    loaded, name, tables = _set_up(
        files, model, task, target, categorical, n_context, n_test, seed, device
    )
    result = study.run(loaded, tables, out, settings, name)
    print(result.verdict.headline, result.verdict.explanation)
    print(f"Report: {result.report.resolve()}")


@app.command()
def layer_dynamics(
    out: Out,
    files: Files = None,
    model: Model = None,
    task: TaskOption = None,
    target: Target = None,
    categorical: Categorical = None,
    n_context: NContext = None,
    n_test: NTest = None,
    lens_tables: Annotated[
        int, typer.Option(min=1, help="Synthetic tables to tune the lens on.")
    ] = 200,
    seed: Seed = 0,
    device: Device = None,
) -> None:
    """Skip, repeat and swap each layer, follow it with a tuned lens, and write a report."""
    from hooked_tabular.studies import layer_dynamics as study

    loaded, name, tables = _set_up(
        files, model, task, target, categorical, n_context, n_test, seed, device
    )
    result = study.run(loaded, tables, out, study.Settings(seed, lens_tables), name)
    print(f"Report: {result.report.resolve()}")


@app.command()
def looking_glass(
    out: Out,
    model: Annotated[str, typer.Option(help="A regressor's name or path.")] = "mini-regressor",
    seeds: Annotated[int, typer.Option(min=1, help="How many seeds to run.")] = 3,
    n_context: Annotated[int, typer.Option(min=100, help="Context rows.")] = 1000,
    n_test: Annotated[int, typer.Option(min=100, help="Test rows.")] = 1000,
    seed: Seed = 0,
    device: Device = None,
) -> None:
    """Probe a regressor for coefficients, intermediates and its answer, and write a report."""
    from hooked_tabular.studies import looking_glass as study

    settings = study.Settings(seeds, seed, n_context, n_test)
    result = study.run(_load(model, "regression", device), out, settings, Path(model).name)
    print(f"Report: {result.report.resolve()}")


@app.command()
def models() -> None:
    """List the models that load by name, with their sizes and licences."""
    from hooked_tabular.loading.hub import is_cached
    from hooked_tabular.loading.registry import MODELS

    print(f"{'name':56}{'size':>10}  {'on disk':9}licence")
    for name, source in MODELS.items():
        state = "bundled" if source.repo is None else "cached" if is_cached(source) else "no"
        print(f"{name:56}{source.megabytes:>7,} MB  {state:9}{source.licence.name}")
    for licence in dict.fromkeys(source.licence for source in MODELS.values()):
        if licence.terms:
            print("\n" + textwrap.fill(f"{licence.name}: {licence.terms}", 80))
    print("\nThese are summaries. The licence in each publisher's repository is what binds.")


@app.command()
def verify(
    model: Annotated[str, typer.Argument(help="A model's name, or the path of a published file.")],
    task: TaskOption = None,
    device: Annotated[str, typer.Option(help="Where our model runs.")] = "cpu",
) -> None:
    """Compare a model with its publisher's own code, block by block, in float32."""
    from hooked_tabular.upstream import verify as check

    result = check.verify(_load(model, task, device))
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


@app.command()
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


def _set_up(
    files: list[Path] | None,
    model: str | None,
    task: str | None,
    target: str | None,
    categorical: list[str] | None,
    n_context: int | None,
    n_test: int | None,
    seed: int,
    device: str | None,
) -> tuple[HookedTabularTransformer, str, dict[str, Table]]:
    """A study's model, that model's name, and its tables."""
    from hooked_tabular import Table
    from hooked_tabular.studies.tables import infer_task, name_files, sample_tables

    if not files and (target or categorical):
        raise typer.BadParameter("--target and --categorical describe files, and none was given.")
    tables = {
        name: Table.from_file(path, target, n_context, n_test, seed, categorical=categorical or ())
        for name, path in name_files(files or []).items()
    }
    if model is None:
        regress = (task or infer_task(tables)) == "regression"
        model = "mini-regressor" if regress else "mini-classifier"
    loaded = _load(model, task, device)
    return (
        loaded,
        Path(model).name,
        tables or sample_tables(loaded.cfg.task, n_context, n_test, seed),
    )


def _load(model: str, task: str | None, device: str | None) -> HookedTabularTransformer:
    from hooked_tabular import HookedTabularTransformer

    return HookedTabularTransformer.from_pretrained(model, task, device)  # type: ignore[arg-type]


def main() -> None:
    try:
        app()
    except HookedTabularError as error:
        sys.exit(f"Error: {error}")
