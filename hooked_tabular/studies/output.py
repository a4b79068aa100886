"""A study's output folder: its record of the run, result files, figures and report."""

import base64
import hashlib
import io
import json
import platform
from collections.abc import Mapping
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import Any

import jinja2
import pandas as pd
from matplotlib.figure import Figure

import hooked_tabular
from hooked_tabular.errors import InputError
from hooked_tabular.model import HookedTabularTransformer
from hooked_tabular.storage import replacing
from hooked_tabular.studies.tables import Pool

FORMAT_VERSION = 1
FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")

TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("hooked_tabular.studies"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
TEMPLATES.filters["number"] = lambda x, spec=".2f": (
    "–" if pd.isna(x) else format(x, spec.replace(".", "z."))
)


def open_run(
    out: str | Path,
    study: str,
    model: HookedTabularTransformer,
    model_name: str | None,
    settings: Mapping[str, Any],
    pool: Pool | None = None,
) -> "OutputFolder":
    """Claim a folder for a run, and record in it what the run is."""
    if model.hooked:
        raise InputError("The model has hooks attached, which a study's record could not describe.")
    described = {
        "family": model.cfg.family,
        "config": asdict(model.cfg),
        "dtype": str(model.dtype),
        "weights_sha256": model.weights_hash(),
    }
    identity = {"study": study, "model": described, "settings": settings}
    notes = {"model_name": model_name or model.cfg.family, **_environment(model)}
    if pool is not None:
        identity["tables"], notes["donors"] = pool.hashes, pool.donors
    return OutputFolder(Path(out), identity, notes)


def _environment(model: HookedTabularTransformer) -> dict[str, Any]:
    versions = {name: version(name) for name in ("torch", "numpy", "pandas", "scikit-learn")}
    versions |= {"hooked_tabular": hooked_tabular.__version__, "python": platform.python_version()}
    checkpoint = None
    if model.checkpoint is not None and model.checkpoint.exists():
        with model.checkpoint.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
        checkpoint = {"file": model.checkpoint.name, "sha256": digest}
    return {"checkpoint": checkpoint, "device": str(model.device), "versions": versions}


class OutputFolder:
    """A folder that holds one run. It is refused if it holds anything else."""

    def __init__(self, path: Path, identity: Mapping[str, Any], notes: Mapping[str, Any]) -> None:
        """`identity` is what decides the results; `notes` is recorded beside it."""
        self.path, self.model_name = path, notes["model_name"]
        identity = json.loads(json.dumps({"format_version": FORMAT_VERSION, **identity}))
        try:
            self._check(identity)
            self._write("run.json", json.dumps({**identity, **notes}, indent=2).encode())
        except OSError as error:
            raise InputError(f"Cannot write to {path}: {error.strerror}.") from None

    def _check(self, identity: Mapping[str, Any]) -> None:
        if not self.path.exists() or all(f.name.startswith(".") for f in self.path.iterdir()):
            return
        try:
            earlier = dict(json.loads((self.path / "run.json").read_bytes()))
        except (FileNotFoundError, TypeError, ValueError):
            raise InputError(f"{self.path} holds other files. Choose an empty folder.") from None
        if differing := [key for key, value in identity.items() if earlier.get(key) != value]:
            raise InputError(
                f"{self.path} holds a run that differs in its {', '.join(differing)}. "
                "Choose another folder, or delete this one."
            )

    def write_csv(self, name: str, frame: pd.DataFrame) -> None:
        """Text that a spreadsheet would run as a formula gets an apostrophe in front."""
        safe = frame.map(
            lambda x: f"'{x}" if isinstance(x, str) and x.startswith(FORMULA_STARTS) else x
        )
        self._write(name, safe.to_csv(index=False).encode())

    def write_figure(self, name: str, figure: Figure) -> str:
        """Returns the image as a data address, for a page that needs no other file."""
        buffer = io.BytesIO()
        figure.savefig(buffer, format="png", dpi=130)
        self._write(name, buffer.getvalue())
        return "data:image/png;base64," + base64.b64encode(buffer.getvalue()).decode()

    def write_report(self, template: str, **values: Any) -> Path:
        page = TEMPLATES.get_template(template).render(values, model_name=self.model_name)
        return self._write("report.html", page.encode())

    def _write(self, name: str, content: bytes) -> Path:
        with replacing(self.path / name) as path:
            path.write_bytes(content)
        return self.path / name
