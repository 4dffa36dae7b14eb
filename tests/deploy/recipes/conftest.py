import pytest

from builder.deploy.reader.formats import read_recipe
from builder.spec.load import load_spec, packaged_constraints


@pytest.fixture(scope="session")
def shipped():
    return load_spec(packaged_constraints())


@pytest.fixture
def read(tmp_path, shipped, monkeypatch):
    """Writes a recipe, in which SERVE stands for the server's command, and reads it."""
    monkeypatch.chdir(tmp_path)

    def run(text, name="run.sh", beside=None):
        for path, content in {name: text, **(beside or {})}.items():
            (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / path).write_text(content.replace("SERVE", "python3 -m sglang.launch_server"))
        return read_recipe(
            (tmp_path / name).relative_to(tmp_path), shipped.support.recipe, shipped.publish.image_keys
        )

    return run
