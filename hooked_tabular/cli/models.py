"""The commands that list, verify, check and train models."""

import platform
import textwrap
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from hooked_tabular.cli.options import Device, Reading, Seed, TaskOption
from hooked_tabular.errors import CheckError, naming

if TYPE_CHECKING:
    from hooked_tabular import HookedTabularTransformer, Table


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
    model: Annotated[str, typer.Argument(help="A model's name or path.")],
    task: TaskOption = None,
    device: Annotated[str, typer.Option(help="Where our model runs.")] = "cpu",
) -> None:
    """Compare a model with its publisher's own code, and its shortcuts with the plain run."""
    from hooked_tabular import HookedTabularTransformer, custom
    from hooked_tabular.upstream import verify as check

    loaded = HookedTabularTransformer.from_pretrained(model, task, device)  # type: ignore[arg-type]
    print(_setting(Path(model).name, loaded), flush=True)  # first, in case what follows fails
    result = check.verify(loaded)
    print(f"\nAgainst {result.against}, in float32:")
    print(f"{'':20}{'largest error':>14}{'largest value':>16}")
    for name, error in result.errors.items():
        mark = "" if result.within_tolerance(name) else "  too large"
        print(f"{name:20}{error:>14.1e}{result.sizes[name]:>16.3g}{mark}")
    passed = result.passed
    try:
        report = repr(custom.check(loaded))
    except CheckError as error:
        report, passed = str(error), False
    print(f"\nHooks and shortcuts against the plain run: {report}")
    print(
        f"\n{'Passed' if passed else 'FAILED'}. The tolerance is {check.TOLERANCE:.0e}, "
        f"and in proportion for a block whose values pass {check.LARGE_VALUE}."
    )
    raise typer.Exit(0 if passed else 1)


def _setting(name: str, model: "HookedTabularTransformer") -> str:
    """What a bug report needs. It names no folder of the user's."""
    from importlib.metadata import version

    import torch

    from hooked_tabular.components import avx512
    from hooked_tabular.model.loading.hub import sha256
    from hooked_tabular.studies import provenance

    software, file = provenance.software(), model.checkpoint
    versions = [f"{library} {number}" for library, number in software["versions"].items()]
    if avx512.is_faster():
        versions.append(f"onnxruntime {version('onnxruntime')}")
    facts = {
        "model": f"{name} ({model.cfg.family}, {model.cfg.task})",
        "file": file and f"{file.name}, SHA-256 {sha256(file)}",
        "versions": ", ".join(versions),
        "system": f"{platform.platform()}, {torch.backends.cpu.get_cpu_capability()}",
        "device": f"{model.device}, {provenance.machine(model.device)['processor']}",
    }
    return "\n".join(f"{what:10}{fact}" for what, fact in facts.items())


def check(
    model: Annotated[str, typer.Argument(help="A model's name or path.")],
    task: TaskOption = None,
    device: Device = None,
) -> None:
    """Check that a model's hooks keep their promises, and that no shortcut changes a result."""
    from hooked_tabular import HookedTabularTransformer, custom

    print(custom.check(HookedTabularTransformer.from_pretrained(model, task, device)))  # type: ignore[arg-type]


def train(
    task: Annotated[
        str | None,
        typer.Argument(help="classification or regression, unless --config or --model says it."),
    ] = None,
    *,
    out: Annotated[Path, typer.Option(help="The folder for the model. A stopped run resumes.")],
    config: Annotated[
        str | None,
        typer.Option(
            help="The architecture: a JSON file, or the name or path of a model that has it.",
            show_default="mini-classifier's or mini-regressor's",
        ),
    ] = None,
    model: Annotated[
        str | None, typer.Option(help="The name or path of a model to fine-tune.")
    ] = None,
    table: Annotated[
        list[Path] | None,
        typer.Option(
            help="A file or folder whose context rows to train on. Repeatable.",
            show_default="synthetic tables",
            rich_help_panel="Tables",
        ),
    ] = None,
    reading: Reading,
    steps: Annotated[
        int | None,
        typer.Option(
            min=1, help="Batches.", show_default="10,000; 8,000 to regress; 200 to fine-tune"
        ),
    ] = None,
    learning_rate: Annotated[
        float | None, typer.Option(help="AdamW's peak.", show_default="0.002; 0.0001 to fine-tune")
    ] = None,
    layers: Annotated[int | None, typer.Option(min=1, show_default="6")] = None,
    width: Annotated[int | None, typer.Option(min=4, show_default="64")] = None,
    heads: Annotated[int | None, typer.Option(min=1, show_default="4")] = None,
    seed: Seed = 0,
    device: Device = None,
) -> None:
    """Train a model from scratch, or fine-tune one, on synthetic tables or on yours."""
    from hooked_tabular import HookedTabularTransformer, training
    from hooked_tabular.training.configs import read_config

    sizes = {"n_layers": layers, "d_model": width, "n_heads": heads}
    given = {name: size for name, size in sizes.items() if size is not None}
    if sum(map(bool, (config, model, given))) > 1:
        raise typer.BadParameter("Give one of --config, --model, and --layers, --width, --heads.")
    if not (task or config or model):
        raise typer.BadParameter("Give a task, --config or --model.")
    tables = _tables(table, reading, seed)
    start: Any
    if model:
        start = HookedTabularTransformer.from_pretrained(model, task, device)  # type: ignore[arg-type]
    else:
        start = read_config(config, task) if config else training.mini_config(task, **given)  # type: ignore[arg-type]
    training.train(start, steps, seed, out, device, tables=tables, learning_rate=learning_rate)
    print(f"Saved to {out.resolve()}")


def _tables(paths: list[Path] | None, reading: Reading, seed: int) -> "dict[str, Table] | None":
    from hooked_tabular.studies.tables import from_files

    if not paths:
        if reading.given():
            flag = min(reading.given()).replace("_", "-")
            raise typer.BadParameter(f"--{flag} describes files, and no --table was given.")
        return None
    tables = {}
    for name, table in from_files(paths, seed=seed, **reading.given()).items():
        if isinstance(table, Exception):
            with naming(name):
                raise table
        tables[name] = table
    return tables


COMMANDS = (models, verify, check, train)
