"""The built API reference shows every public name. One without a docstring is not shown."""

import re
from functools import cached_property
from importlib import import_module
from inspect import get_annotations, isclass, isfunction, ismodule
from pathlib import Path
from pkgutil import resolve_name

import pytest
from mkdocs.commands.build import build
from mkdocs.config import load_config

import hooked_tabular

ROOT = Path(__file__).parents[2]
STUDIES = ["self_repair", "layer_dynamics", "looking_glass", "tables"]
MODULES = [*hooked_tabular._MODULES, "inspection", *(f"studies.{name}" for name in STUDIES)]


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """The text under each heading by its dotted name, and a pattern for the internal members."""
    config = load_config(str(ROOT / "mkdocs.yml"), site_dir=str(tmp_path_factory.mktemp("site")))
    filters = config.plugins["mkdocstrings"].config.handlers["python"]["options"]["filters"]
    build(config)
    pages = "".join(p.read_text(encoding="utf-8") for p in Path(config.site_dir).glob("api/*.html"))
    parts = re.split(r'<h\d id="(hooked_tabular[\w.]*)"', re.sub(r"</?(a|span)\b[^>]*>", "", pages))
    internal = re.compile("|".join(one.removeprefix("!") for one in filters))
    return dict(zip(parts[1::2], parts[2::2], strict=True)), internal


def public_names(module, path):
    """A module's `__all__`, or without one, the functions and classes that it defines."""
    names = getattr(module, "__all__", None) or [
        name
        for name, value in vars(module).items()
        if name[0] != "_" and getattr(value, "__module__", None) == module.__name__
    ]
    for name in names:
        yield f"{path}.{name}"
        if ismodule(value := getattr(module, name)):
            yield from public_names(value, f"{path}.{name}")


def members(cls):
    """The names of its methods, properties and fields, without those of other libraries."""
    kinds = property, cached_property, classmethod
    for base in cls.__mro__:
        if base.__module__.startswith("hooked_tabular"):
            yield from (n for n, x in vars(base).items() if isfunction(x) or type(x) in kinds)
            yield from get_annotations(base)


def missing(sections, internal):
    shown = {path: resolve_name(path) for path in sections if not is_member(path, sections)}
    modules = ["hooked_tabular", *(f"hooked_tabular.{name}" for name in MODULES)]
    for module in modules:
        for path in public_names(import_module(module), module):
            if path not in shown and not any(resolve_name(path) is x for x in shown.values()):
                yield path
    classes = {value: path for path, value in shown.items() if isclass(value)}
    for cls, path in classes.items():
        if cls.__module__.startswith("hooked_tabular.components"):
            continue  # users only construct these, and the reference lists what they override
        places = [classes[base] for base in cls.__mro__ if base in classes]
        for name in set(members(cls)):
            if not internal.search(name) and not any(
                f"{place}.{name}" in sections or f"<code>{name}</code>" in sections[place]
                for place in places
            ):
                yield f"{path}.{name}"


def is_member(path, sections):
    owner = path.rpartition(".")[0]
    return owner in sections and isclass(resolve_name(owner))


def test_every_public_name_is_shown(site):
    absent = sorted(missing(*site))
    assert not absent, f"Not in the reference, or without a docstring: {', '.join(absent)}"


@pytest.mark.parametrize(
    "name", ["training.train", "HookedTabularTransformer.W_out", "Layout.n_cls", "errors.HookError"]
)
def test_a_name_that_is_not_shown_is_noticed(site, name):
    sections, internal = site
    others = {path: text for path, text in sections.items() if path != f"hooked_tabular.{name}"}
    assert f"hooked_tabular.{name}" in missing(others, internal)
