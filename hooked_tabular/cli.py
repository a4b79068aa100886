"""The `hooked-tabular` command. Heavy imports wait until a command runs."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from hooked_tabular.errors import HookedTabularError

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)

Device = Annotated[str | None, typer.Option(help="A torch device.", show_default="CUDA if present")]
Seed = Annotated[int, typer.Option(min=0, max=2**32 - 1, help="Seeds every random draw.")]


@app.callback()
def commands() -> None:
    """Study what happens inside tabular foundation models."""


@app.command()
def self_repair(
    out: Annotated[Path, typer.Option(help="The folder for the report and the results.")],
    files: Annotated[
        list[Path] | None,
        typer.Argument(help="CSV files with a header.", show_default="scikit-learn's tables"),
    ] = None,
    model: Annotated[
        str | None, typer.Option(help="A model's name or path.", show_default="a bundled one")
    ] = None,
    target: Annotated[
        str | None, typer.Option(help="The column to predict.", show_default="the last")
    ] = None,
    categorical: Annotated[
        list[str] | None, typer.Option(help="A column to read as categories. Repeatable.")
    ] = None,
    n_context: Annotated[
        int | None, typer.Option(min=2, help="Most context rows.", show_default="1000")
    ] = None,
    n_test: Annotated[
        int | None, typer.Option(min=1, help="Most test rows.", show_default="500")
    ] = None,
    donors: Annotated[int, typer.Option(min=1, help="Most donor tables for each table.")] = 8,
    threshold: Annotated[float, typer.Option(help="The smallest effect that counts.")] = 0.1,
    seed: Seed = 0,
    device: Device = None,
) -> None:
    """Measure whether later layers make up for an ablated one, and write a report."""
    from hooked_tabular import HookedTabularTransformer, Table
    from hooked_tabular.studies import self_repair as study
    from hooked_tabular.studies.tables import infer_task, name_files, sample_tables

    if not files and (target or categorical):
        raise typer.BadParameter("--target and --categorical describe files, and none was given.")
    settings = study.Settings(donors, seed, threshold)
    tables = {
        name: Table.from_file(path, target, n_context, n_test, seed, categorical=categorical or ())
        for name, path in name_files(files or []).items()
    }
    if model is None:
        model = "mini-regressor" if infer_task(tables) == "regression" else "mini-classifier"
    loaded = HookedTabularTransformer.from_pretrained(model, device=device)
    tables = tables or sample_tables(loaded.cfg.task, n_context, n_test, seed)
    result = study.run(loaded, tables, out, settings, model_name=Path(model).name)
    print(result.verdict.headline, result.verdict.explanation)
    print(f"Report: {result.report.resolve()}")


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


def main() -> None:
    try:
        app()
    except HookedTabularError as error:
        sys.exit(f"Error: {error}")
