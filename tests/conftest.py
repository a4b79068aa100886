import os
import shutil
import sys
from functools import cache

import pytest
import torch
from helpers import make_table
from hypothesis import HealthCheck, settings
from playwright.sync_api import sync_playwright
from standins import FAMILIES_AND_TASKS, STAND_INS

from hooked_tabular import HookedTabularTransformer, cli

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=15,
    report_multiple_bugs=False,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("seeded")
torch.set_num_threads(1)  # the tensors are tiny, and threads only wait for each other


@pytest.fixture(scope="session")
def tiny_path(tmp_path_factory):
    @cache
    def path(family="tabpfn-v2", task="classification"):
        return STAND_INS[family](tmp_path_factory.mktemp(family), task)

    return path


@pytest.fixture
def tiny(tiny_path):
    """A fresh tiny model of a family, with every weight random."""

    def load(family="tabpfn-v2", task="classification", device="cpu", **options):
        path = tiny_path(family, task)
        return HookedTabularTransformer.from_pretrained(path, task, device, **options)

    return load


@pytest.fixture(params=STAND_INS)
def family(request):
    return request.param


@pytest.fixture
def model(tiny, family):
    return tiny(family)


@pytest.fixture(params=[family for family, task in FAMILIES_AND_TASKS if task == "regression"])
def regressor(tiny, request):
    return tiny(request.param, "regression")


@pytest.fixture
def table():
    return make_table()


@pytest.fixture
def command(monkeypatch):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["hooked-tabular", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            cli.main()
        return stop.value.code

    return run


@pytest.fixture
def no_drawing(monkeypatch):
    """Figures are built but not rasterised, which is most of a tiny study's time."""
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda *args, **options: None)


@pytest.fixture
def all_pooled(monkeypatch):
    """A model with random weights is at chance on every table, which would leave none to pool."""
    monkeypatch.setattr("hooked_tabular.studies.chance.not_pooled", lambda *args: {})


@pytest.fixture(scope="module")
def browser():
    path = shutil.which("chromium")
    if path is None:
        pytest.skip("Chromium is not installed")
    quiet = "gpu", "quic", "background-networking", "component-update", "sync"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=path,
            args=[f"--disable-{part}" for part in quiet],
            chromium_sandbox=os.getuid() != 0,
        )


@pytest.fixture
def tab(browser):
    """It fails the test on a script's error, or a request for anything but the page."""
    page, faults = browser.new_page(viewport={"width": 1300, "height": 1000}), []
    page.on("pageerror", faults.append)
    page.on("console", lambda message: message.type == "error" and faults.append(message.text))
    page.on("request", lambda r: r.url.startswith(("file:", "data:")) or faults.append(r.url))
    yield page
    page.close()
    assert not faults
