"""A study's output folder: which run it holds, what produced its numbers, and its earlier ones."""

import hashlib
import json
import shutil
import warnings
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

from hooked_tabular.errors import InputError
from hooked_tabular.studies import provenance
from hooked_tabular.studies.jobs import Job
from hooked_tabular.studies.pool import Pool
from hooked_tabular.studies.provenance import Record
from hooked_tabular.studies.results import REPORT, Files
from hooked_tabular.studies.subjects import Subject
from hooked_tabular.system.formats import Format
from hooked_tabular.system.storage import replacing, writing

FORMAT = Format("hooked_tabular.study", 2, "a study's record")
RECORD, PIECES, EARLIER = "run.json", "pieces", "earlier"
SOMETIMES_WRITTEN = ("fits.png", "regions.png")
"""Version 1 does not list its files. It has those that a new run writes, and perhaps these."""


def open_run(
    out: str | Path,
    study: str,
    subject: Subject,
    settings: Mapping[str, Any],
    pool: Pool | None = None,
) -> "OutputFolder":
    """Claim a folder for one model's run."""
    identity = {"study": study, "model": subject.record, "settings": settings}
    notes = {
        "model_name": subject.name,
        "checkpoint": subject.checkpoint,
        "modules": subject.modules,
    }
    encoded = {} if pool is None else {"encoded_tables": pool.encoded[subject.key]}
    return OutputFolder(Path(out), identity, notes | encoded, pool)


class OutputFolder:
    """A folder that holds one run. It is refused if it holds anything else.

    Its results and their record stay as they are until `publish` has new ones for their place.
    """

    def __init__(self, path: Path, identity: Record, notes: Record, pool: Pool | None) -> None:
        """`identity` is what makes it this run; `notes` is recorded beside it."""
        self.path, self.pieces, self.model_name = path, path / PIECES, notes["model_name"]
        self._identity = json.loads(json.dumps(identity))
        self._record = self._identity | notes | provenance.software()
        if pool is not None:
            self._record |= {"tables": pool.hashes, "donors": pool.donors}
            self._record |= {"left_out": pool.left_out}
        with writing(path):
            self._earlier = self._read_earlier()
        self._listed = self._earlier.get("files", dict.fromkeys(SOMETIMES_WRITTEN))
        if self._earlier:
            self._check_same_run()
        else:
            FORMAT.write_json(path / RECORD, self._record | {"files": {}}, indent=2)

    def deciding(self, *particular: object) -> object:
        """What decides a result of this run, together with the environment that computes it."""
        return [self._identity, self._record["modules"], particular]

    def table_jobs(
        self, subject: Subject, pool: Pool, work: Callable[..., Any], *deciding: object
    ) -> list[Job]:
        """A job for each table, which calls `work(model, table=, donors=)`.

        `deciding` stands for whatever else `work` was given that is not in the settings.
        """
        encoded = pool.encoded[subject.key]
        return [
            Job(
                name,
                self.pieces,
                self.deciding(encoded[name], [(d, encoded[d]) for d in donors], *deciding),
                subject,
                partial(work, table=pool.tables[name], donors={d: pool.tables[d] for d in donors}),
                pool.cost(name),
            )
            for name, donors in pool.donors.items()
        ]

    def publish(self, files: Files, producers: Mapping[str, Record], **notes: Any) -> Path:
        """Put the results and their record in place, all or none. Returns the report's path.

        `producers` has the environment and machine behind each piece, by the piece's name.
        """
        sums = {name: _sha256(content) for name, content in files.items()}
        record = self._record | notes | {"produced_by": _grouped(producers), "files": sums}
        with writing(self.path):
            with ExitStack() as stack:
                for name, content in files.items():
                    stack.enter_context(replacing(self.path / name)).write_bytes(content)
                self._keep_earlier(sums)
                FORMAT.write_json(self.path / RECORD, record, indent=2)
            for name in self._listed.keys() - sums.keys():
                (self.path / Path(name).name).unlink(missing_ok=True)
        return self.path / REPORT

    def _read_earlier(self) -> Record:
        """The folder's record, which is empty if it has none and may be used."""
        path = self.path / RECORD
        if not path.exists():
            piece = f"{PIECES}/{'[0-9a-f]' * 32}.json"
            ours = any(self.path.glob(piece)) or any(self.path.glob(f"model-*/{piece}"))
            if any(self.path.glob("[!.]*")) and not ours:
                raise InputError(f"{self.path} holds other files. Choose an empty folder.")
            return {}
        try:
            return _first_version(path) or FORMAT.read_json(path)
        except InputError as error:
            raise InputError(
                f"{error} Choose an empty folder. If this one is a study's, you may instead "
                f"delete its {RECORD}: the pieces are kept."
            ) from None

    def _check_same_run(self) -> None:
        earlier, now = self._earlier, self._record
        differing = [key for key in self._identity if not _still(earlier.get(key), now[key])]
        if not _same_tables(earlier, now):
            differing.append("tables")
        if differing:
            reasons = "".join(f"\n{name}: {why}" for name, why in now.get("left_out", {}).items())
            raise InputError(
                f"{self.path} holds a run that differs in its {', '.join(differing)}. "
                f"Choose another folder, or delete this one.{reasons}"
            )
        if not _same_software(earlier, now):
            warnings.warn(
                f"{self.path} was written by other code or library versions, whose pieces are not "
                f"reused. Results that change are first copied to {self.path / EARLIER}.",
                stacklevel=5,
            )

    def _keep_earlier(self, sums: Mapping[str, str]) -> None:
        """Copy the present results aside if numbers would change, or if any was edited."""
        present = {
            path.name: _sha256(path.read_bytes())
            for path in self.path.iterdir()
            if path.name in {*self._listed, *sums} and path.is_file()
        }
        if not any(
            digest != sums.get(name) and (name.endswith(".csv") or digest != self._listed.get(name))
            for name, digest in present.items()
        ):
            return
        folder = next(f for n in count(1) if not (f := self.path / EARLIER / str(n)).exists())
        with ExitStack() as stack:
            for name in [*present, RECORD] if self._earlier else present:
                shutil.copyfile(self.path / name, stack.enter_context(replacing(folder / name)))


def _first_version(path: Path) -> Record | None:
    """Version 1 has no format name and no checksum, so its shape is checked."""
    try:
        record = dict(json.loads(path.read_bytes()))
    except (TypeError, ValueError):
        return None
    parts = (record.get(key, {}) for key in ("tables", "donors", "left_out"))
    shaped = "study" in record and all(isinstance(part, dict) for part in parts)
    return (
        record if shaped and "format" not in record and record.get("format_version") == 1 else None
    )


def _still(earlier: object, now: object) -> bool:
    """Equal, but for the fields that a later release has added to a config or to settings."""
    if isinstance(earlier, dict) and isinstance(now, dict):
        return all(key in now and _still(value, now[key]) for key, value in earlier.items())
    return earlier == now


def _same_software(earlier: Record, now: Record) -> bool:
    return all(earlier.get(key) == now.get(key) for key in ("code", "versions", "modules"))


def _same_tables(earlier: Record, now: Record) -> bool:
    """A table that was left out may have been mended since. Nothing else may have changed.

    Other software may read and encode the same file differently, so then only names are compared.
    """
    kinds = ("tables", "encoded_tables") if _same_software(earlier, now) else ()
    before, after = (
        {name: [one.get(kind, {}).get(name) for kind in kinds] for name in one.get("donors", ())}
        for one in (earlier, now)
    )
    mended = earlier.get("left_out", {}).keys() - before.keys()
    return before == {name: hashes for name, hashes in after.items() if name not in mended}


def _grouped(producers: Mapping[str, Record]) -> list[Record]:
    groups: dict[str, Record] = {}
    for name, producer in producers.items():
        groups.setdefault(json.dumps(producer), producer | {"pieces": []})["pieces"].append(name)
    return list(groups.values())


def _sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
