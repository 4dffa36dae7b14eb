import codecs
import json

import pytest

from tests.helpers.cli import gpubake
from tests.helpers.registries import Front, put_image


@pytest.fixture
def app(registry, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return f"{registry.host}/{tmp_path.name.lower().replace('_', '')}/app"


def saved(path, text):
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return path


def test_pins_a_windows_file_and_then_leaves_it(app, tmp_path):
    digest = put_image(f"{app}:1")
    hashed = app.replace("/", "#", 1)
    text = f"# é\r\nimage: '{app}:1{{0}}'  # note\r\nmodel:\r\n  container: {hashed}:1{{0}}"
    recipe = saved(tmp_path / "recipe.yaml", codecs.BOM_UTF8 + text.format("").encode())
    recipe.chmod(0o640)
    link = tmp_path / "link.yaml"
    link.symlink_to(recipe)
    assert gpubake("pin", "--dry-run", link).stdout.splitlines() == [
        f"{link}:2: {app}:1@{digest}",
        f"{link}:4: {hashed}:1@{digest}",
    ]
    assert digest not in recipe.read_text()
    assert gpubake("pin", link, recipe).exit_code == 0
    assert recipe.read_bytes() == codecs.BOM_UTF8 + text.format(f"@{digest}").encode()
    assert link.is_symlink()
    assert recipe.stat().st_mode & 0o777 == 0o640

    moved = put_image(f"{app}:1", content=b"new")
    assert gpubake("pin", recipe).stdout == ""
    assert gpubake("pin", "--update", recipe).exit_code == 0
    assert recipe.read_text().count(moved) == 2


def test_one_missing_tag_changes_no_file(app, tmp_path):
    put_image(f"{app}:1")
    first = saved(tmp_path / "Dockerfile", f"FROM {app}:1\n")
    second = saved(tmp_path / "b.yaml", f"\nimage: {app}:gone\n")
    result = gpubake("pin", first, second)
    assert result.exit_code == 2
    assert f"b.yaml:2: {app}:gone is not in the registry" in result.stderr
    assert first.read_text() == f"FROM {app}:1\n"


def test_to_bumps_every_mention_of_one_image(app, tmp_path):
    old, new = put_image(f"{app}:1"), put_image(f"{app}:2", content=b"2")
    others = f"side: {{image: {app}-side:1}}\nbaseline: {app}:1\n"
    recipe = saved(tmp_path / "r.yaml", f"image: {app}:1@{old}\nmodel: {{container: '{app}:0'}}\n{others}")
    dockerfile = saved(tmp_path / "Dockerfile", f"FROM {app}\n")
    result = gpubake("pin", "--to", f"{app}:2", recipe, dockerfile)
    assert recipe.read_text() == f"image: {app}:2@{new}\nmodel: {{container: '{app}:2@{new}'}}\n{others}"
    assert dockerfile.read_text() == f"FROM {app}:2@{new}\n"
    assert "r.yaml:4:" in result.stderr
    assert "still mentioned" in " ".join(result.stderr.split())

    put_image(f"{app}-own:3", content=b"2")
    assert "--from" in gpubake("pin", "--to", f"{app}-own:3", dockerfile).stderr
    assert gpubake("pin", "--to", f"{app}-own:3", "--from", app, dockerfile).exit_code == 0
    assert dockerfile.read_text() == f"FROM {app}-own:3@{new}\n"


def test_an_implied_latest_is_written_out_and_enroot_changes_nothing(app, tmp_path):
    digest = put_image(f"{app}:latest")
    compose = saved(tmp_path / "compose.yaml", f"image: {app}\n")
    assert gpubake("pin", "--enroot", compose).stdout == f"docker://{app.replace('/', '#', 1)}:{digest}\n"
    assert compose.read_text() == f"image: {app}\n"
    gpubake("pin", compose)
    assert compose.read_text() == f"image: {app}:latest@{digest}\n"


def errors(tmp_path, text, *flags):
    result = gpubake("pin", "--check", "--json", *flags, saved(tmp_path / "file.yaml", text))
    found = [each["message"] for each in json.loads(result.stdout)["findings"] if each["severity"] == "error"]
    assert result.exit_code == bool(found)
    assert (tmp_path / "file.yaml").read_text() == text
    return " ".join(found)


def test_check(app, tmp_path):
    digest = put_image(f"{app}:1")
    assert not errors(tmp_path, f"image: {app}:1@{digest}")
    assert not errors(tmp_path, f"image: {app}@{digest}")
    assert "is not pinned" in errors(tmp_path, f"image: {app}:1")
    assert "has vanished; the pinned digest can still" in errors(tmp_path, f"image: {app}:2@{digest}")
    assert "has vanished" in errors(tmp_path, f"image: {app}@sha256:{'0' * 64}")
    moved = put_image(f"{app}:1", content=b"new")
    assert f"has moved to {moved}" in errors(tmp_path, f"image: {app}:1@{digest}")


@pytest.mark.parametrize("index", [True, False])
def test_check_wants_the_architectures_that_are_needed(app, tmp_path, index):
    digest = put_image(f"{app}:1", ["arm64"], index=index)
    put_image(f"{app}:1-gb200", ["arm64"], index=index)
    line = f"image: {app}:1@{digest}\n"
    assert "no image for amd64; it has arm64" in errors(tmp_path, line)
    assert not errors(tmp_path, line, "--arch", "aarch64")
    assert not errors(tmp_path, f"{line}platform: linux/arm64/v8")
    assert "no image for amd64" in errors(tmp_path, f"{line}platform: linux/amd64", "--arch", "arm64")
    assert not errors(tmp_path, f"image: {app}:1-gb200@{digest}")


def test_check_sees_an_index_whose_images_were_cleaned_away(registry, tmp_path):
    digest = put_image(f"{registry.host}/cleaned:1")
    with Front(registry.host) as front:
        front.intercept = lambda r: "sha256:" in r.path and digest not in r.path and r.answer(404)
        assert "it has none" in errors(tmp_path, f"image: {front.host}/cleaned:1@{digest}")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a: 1\n b: 2\n", "file.yaml:2: this is neither YAML nor a Dockerfile"),
        ("\nimage: Two Words\n", "file.yaml:2: 'Two Words' is not an image reference"),
        ("a: 1\nimage:\xa0a:1\nb: 2\n", "replace the no-break space"),
        ("image: a".encode("utf-16-le"), "save it as UTF-8"),
        (b"#" * (2**24 + 1), "limit of 16 MiB"),
    ],
    ids=["syntax", "reference", "no-break-space", "utf-16", "huge"],
)
def test_bad_files(tmp_path, content, message):
    result = gpubake("pin", saved(tmp_path / "file.yaml", content))
    assert result.exit_code == 2
    assert message in result.stderr


def test_every_slip_near_the_fault_is_named(tmp_path):
    said = gpubake("pin", saved(tmp_path / "file.yaml", "image: a\n\tb:\xa0c: [\n")).stderr
    assert "replace the no-break space" in said and "indent with spaces" in said


def test_a_file_with_nothing_to_pin_says_so(tmp_path):
    assert "names no image" in gpubake("pin", saved(tmp_path / "a.yaml", "picture: x:1")).stderr
    assert (
        "left alone" in gpubake("pin", "--key", "picture", saved(tmp_path / "a.yaml", "picture: $X")).stderr
    )


def test_an_image_that_cannot_be_pinned_fails_only_the_check(tmp_path):
    assert "put together from variables" in errors(tmp_path, "image: app:${TAG}")
    assert gpubake("pin", tmp_path / "file.yaml").exit_code == 0
    assert not errors(tmp_path, "container: /images/app.sqsh")


def test_a_slurm_script_is_pinned_for_the_enroot_that_reads_it(app, tmp_path):
    digest, hashed = put_image(f"{app}:1"), app.replace("/", "#", 1)
    job = saved(tmp_path / "job", f"#SBATCH --container-image={hashed}:1\ndocker pull {app}:1\n")
    assert "needs enroot 4" in gpubake("pin", job).stderr
    assert job.read_text() == f"#SBATCH --container-image={hashed}:1@{digest}\ndocker pull {app}:1@{digest}\n"
    assert gpubake("pin", "--enroot-version", 3, job).exit_code == 0
    assert job.read_text() == f"#SBATCH --container-image={hashed}:{digest}\ndocker pull {app}:1@{digest}\n"
    assert gpubake("pin", "--check", job).exit_code == 0
