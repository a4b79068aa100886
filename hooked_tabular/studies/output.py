"""A study's output folder: its record of the run, result files, figures and report."""

import base64
import hashlib
import io
import json
import platform
from collections.abc import Callable, Mapping
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import jinja2
import pandas as pd
from matplotlib.figure import Figure

import hooked_tabular
from hooked_tabular.errors import InputError
from hooked_tabular.studies.jobs import Job
from hooked_tabular.studies.pool import Pool
from hooked_tabular.studies.subjects import Subject
from hooked_tabular.system.storage import replacing, writing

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
    subject: Subject,
    settings: Mapping[str, Any],
    pool: Pool | None = None,
) -> "OutputFolder":
    """Claim a folder for one model's run, and record in it what the run is."""
    identity = {"study": study, "model": subject.record, "settings": settings}
    notes = {"model_name": subject.name, "checkpoint": subject.checkpoint}
    return OutputFolder(Path(out), identity, notes, pool)


class OutputFolder:
    """A folder that holds one run. It is refused if it holds anything else."""

    def __init__(
        self, path: Path, identity: Mapping[str, Any], notes: Mapping[str, Any], pool: Pool | None
    ) -> None:
        """`identity` is what decides the results; `notes` is recorded beside it."""
        self.path, self.model_name = path, notes["model_name"]
        self._identity = json.loads(json.dumps({"format_version": FORMAT_VERSION, **identity}))
        record = {**self._identity, **notes, "versions": _versions()}
        if pool is not None:
            record |= {"tables": pool.hashes, "donors": pool.donors, "left_out": pool.left_out}
        with writing(path):
            self._check(record)
        self._write("run.json", json.dumps(record, indent=2).encode())

    def _check(self, record: Mapping[str, Any]) -> None:
        if not self.path.exists() or all(f.name.startswith(".") for f in self.path.iterdir()):
            return
        try:
            earlier = dict(json.loads((self.path / "run.json").read_bytes()))
        except (FileNotFoundError, TypeError, ValueError):
            raise InputError(f"{self.path} holds other files. Choose an empty folder.") from None
        differing = [key for key, value in self._identity.items() if earlier.get(key) != value]
        if not _same_tables(earlier, record):
            differing.append("tables")
        if differing:
            reasons = "".join(
                f"\n{name}: {why}" for name, why in record.get("left_out", {}).items()
            )
            raise InputError(
                f"{self.path} holds a run that differs in its {', '.join(differing)}. "
                f"Choose another folder, or delete this one.{reasons}"
            )

    def piece(self, *deciding: object) -> Path:
        """The file for a result that follows from this run's identity and from `deciding`."""
        described = json.dumps([hooked_tabular.__version__, self._identity, deciding])
        return self.path / "pieces" / f"{hashlib.sha256(described.encode()).hexdigest()[:32]}.json"

    def table_jobs(
        self, subject: Subject, pool: Pool, work: Callable[..., Any], **fixed: Any
    ) -> list[Job]:
        """A job for each table, which calls `work(model, table=, donors=, **fixed)`."""
        return [
            Job(
                name,
                self.piece(pool.hashes[name], [(donor, pool.hashes[donor]) for donor in donors]),
                subject,
                partial(
                    work,
                    table=pool.tables[name],
                    donors={donor: pool.tables[donor] for donor in donors},
                    **fixed,
                ),
                pool.cost(name),
            )
            for name, donors in pool.donors.items()
        ]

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


def _same_tables(earlier: Mapping[str, Any], now: Mapping[str, Any]) -> bool:
    """A table that was left out may have been mended since. Nothing else may have changed."""
    before, after = (
        {name: record["tables"][name] for name in record.get("donors", ())}
        for record in (earlier, now)
    )
    mended = earlier.get("left_out", {})
    return before == {name: digest for name, digest in after.items() if name not in mended}


def _versions() -> dict[str, str]:
    versions = {name: version(name) for name in ("torch", "numpy", "pandas", "scikit-learn")}
    return versions | {
        "hooked_tabular": hooked_tabular.__version__,
        "python": platform.python_version(),
    }
