"""The programs that are fetched from the Debian mirror."""

from builder.cache import store
from builder.host import programs


def test_a_folder_that_lacks_a_program_does_not_count_as_fetched(tmp_path, monkeypatch):
    monkeypatch.setenv("GPUBAKE_CACHE_DIR", str(tmp_path))
    folder = store() / "programs/docker"
    folder.mkdir(parents=True)
    for name in (name for names in programs._DOCKER.values() for name in names):
        assert not programs.has_docker_programs()
        (folder / name).touch()
    assert programs.has_docker_programs()
