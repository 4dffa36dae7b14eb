import functools
import gc
import importlib
import pickle
import pkgutil
import signal
import tomllib

import pytest
from hypothesis import settings

import builder
from builder import http
from builder.cli.main import collect_garbage_rarely
from tests.helpers.index import LocalIndex
from tests.helpers.project import PaperProject

pytest_plugins = ["tests.helpers.engine", "tests.helpers.host", "tests.helpers.stack"]

# A background job ignores Ctrl-C, and so would the commands that tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_collection_finish(session):
    """Hypothesis draws constants from imported modules, so a property test must always find the same ones."""
    if any(item.get_closest_marker("hypothesis") for item in session.items):
        for module in pkgutil.walk_packages(builder.__path__, "builder."):
            if module.name != "builder.__main__":
                importlib.import_module(module.name)
    gc.freeze()  # The modules and the tests live to the end, and every collection would walk them again.
    collect_garbage_rarely()


@pytest.fixture(scope="session", autouse=True)
def _parse_each_text_once():
    """Most commands read the shipped constraints. Each caller gets a copy of its own."""
    loads = tomllib.loads
    parsed = functools.lru_cache(512)(lambda text, **options: pickle.dumps(loads(text, **options)))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tomllib, "loads", lambda text, **options: pickle.loads(parsed(text, **options)))
        yield


@pytest.fixture(autouse=True)
def _retry_without_pauses(monkeypatch):
    monkeypatch.setattr(http.RETRY, "backoff_factor", 0)


@pytest.fixture
def index(tmp_path, monkeypatch):
    """An empty local index that stands in for the main one, with an empty cache of what it said."""
    with LocalIndex(tmp_path / "index") as served:
        monkeypatch.setenv("GPUBAKE_INDEX_PYPI", served.url)
        monkeypatch.setenv("GPUBAKE_INDEX_CACHE_DIR", str(tmp_path / "index-cache"))
        yield served


@pytest.fixture
def project(tmp_path, index):
    """A project that requires `app` from that index."""
    return PaperProject(tmp_path / "project")
