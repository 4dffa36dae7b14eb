import pytest

from builder.index.settings import index_variable
from builder.spec.load import load_spec, packaged_constraints


@pytest.fixture(scope="session")
def spec():
    return load_spec(packaged_constraints())


@pytest.fixture(autouse=True)
def no_public_index(spec, index, tmp_path, monkeypatch):
    """Every shipped index is an empty folder, and the main one is local."""
    (tmp_path / "empty-index").mkdir()
    for name in spec.indexes:
        monkeypatch.setenv(index_variable(name), str(tmp_path / "empty-index"))
