import codecs
import json
import os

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


@pytest.mark.parametrize(
    ("to", "moves"),
    [
        (
            "v0.5.23-cu130",
            {
                "v0.5.22-cu130": "v0.5.23-cu130",
                "v0.5.22-cu130-gb200": "v0.5.23-cu130-gb200",
                "v0.5.22-cu129": "v0.5.23-cu129",
            },
        ),
        ("v0.5.23-cu130", {"v0.5.22-cu130-gb200": "v0.5.23-cu130-gb200"}),
        ("v0.5.23-cu130-gb200", {"v0.5.22-cu130-gb200": "v0.5.23-cu130-gb200", "v0.5.22": "v0.5.23"}),
        (
            "v0.5.4",
            {"v0.4.9.post2-cu128-b200": "v0.5.4-cu128-b200", "v0.5.3rc0": "v0.5.4", "latest": "v0.5.4"},
        ),
        ("v0.12.0", {"v0.11.0-x86_64-cu130": "v0.12.0-x86_64-cu130", "v0.11.0-aarch64": "v0.12.0-aarch64"}),
        ("nightly-9f8e7d6c5b", {"cu130-nightly-1a2b3c4d5e": "cu130-nightly-9f8e7d6c5b"}),
        (
            "nightly-dev-cu13-20260102-9f8e7d6c",
            {"nightly-dev-cu13-20260101-1a2b3c4d-gb200": "nightly-dev-cu13-20260102-9f8e7d6c-gb200"},
        ),
        ("v0.5.23", {"nightly-dev-cu13-20260101-1a2b3c4d": "v0.5.23-cu13", "gb200": "v0.5.23-gb200"}),
        ("13.1.0-devel-ubuntu24.04", {"13.0.1-devel-ubuntu22.04": None}),
        ("2.0-cuda-13.0", {"1.0-1-cuda-13.0": "2.0-cuda-13.0", "1.0-cuda-12.9": "2.0-cuda-12.9"}),
        ("v0.5.23-cu130", {"v0.5.22-cu129": None}),
        ("v0.5.23-cu130", {"v0.5.22": "v0.5.23-cu130"}),
        ("nightly-dev-cu13-20260102-9f8e7d6c", {"v0.5.22-cu130": None, "v0.5.22-cu130-gb200": None}),
    ],
)
def test_to_keeps_each_mentions_variant_or_refuses(app, tmp_path, to, moves):
    digests = {
        tag: put_image(f"{app}:{tag}", ["arm64"], content=tag.encode())
        for tag in {to, *moves.values()} - {None}
    }
    text = "".join(f"- image: {app}:{old}\n" for old in moves)
    recipe = saved(tmp_path / "r.yaml", text)
    result = gpubake("pin", "--to", f"{app}:{to}", recipe)
    if None in moves.values():
        assert (result.exit_code, recipe.read_text()) == (2, text)
        assert f"--from {app}:{next(iter(moves))} --to {app}:{to}" in result.stderr
        return
    assert recipe.read_text() == "".join(f"- image: {app}:{new}@{digests[new]}\n" for new in moves.values())
    assert result.stdout.splitlines() == [
        f"{recipe}:{line}: {app}:{old} -> {app}:{new}@{digests[new]}"
        for line, (old, new) in enumerate(moves.items(), 1)
    ]


def test_a_variant_that_was_not_released_stops_the_bump_until_it_is_named(app, tmp_path):
    new = put_image(f"{app}:v2-cu130")
    text = f"- image: {app}:v1-cu130\n- image: {app}:v1-cu129\n"
    recipe = saved(tmp_path / "r.yaml", text)
    result = gpubake("pin", "--to", f"{app}:v2-cu130@{new}", recipe)
    assert (result.exit_code, recipe.read_text()) == (2, text)
    assert f"r.yaml:2: {app}:v2-cu129 is not in the registry" in result.stderr
    assert gpubake("pin", "--to", f"{app}@{new}", recipe).exit_code == 2
    assert gpubake("pin", "--from", f"{app}:v1-cu129", "--to", f"{app}:v2-cu130", recipe).exit_code == 0
    assert recipe.read_text() == f"- image: {app}:v1-cu130\n- image: {app}:v2-cu130@{new}\n"


def test_the_variant_of_a_bare_digest_is_found_by_its_tag(app, tmp_path):
    old, _, new = (put_image(f"{app}:{tag}", content=tag.encode()) for tag in ("v1-gb200", "v2", "v2-gb200"))
    job = saved(tmp_path / "job.sh", f"apptainer run docker://{app}@{old}\n")
    assert gpubake("pin", "--to", f"{app}:v2", job).exit_code == 0
    assert job.read_text() == f"apptainer run docker://{app}@{new}\n"
    put_image(f"{app}:v2-gb200", content=b"moved")
    assert f"--from {app}@{new}" in gpubake("pin", "--to", f"{app}:v2", job).stderr
    assert new in job.read_text()
    assert gpubake("pin", "--from", f"{app}@{new}", "--to", f"{app}:v2", job).exit_code == 0
    assert new not in job.read_text()


@pytest.mark.parametrize("edits", [1, 3])
def test_an_edit_that_is_saved_while_the_registry_answers_is_kept(registry, tmp_path, edits):
    digest = {put_image(f"{registry.host}/waiting:{tag}", ["arm64"]) for tag in range(4)}.pop()
    with Front(registry.host) as front:
        lines = [f"- image: {front.host}/waiting:{tag}" for tag in range(edits + 1)]
        recipe = saved(tmp_path / "r.yaml", lines[0])

        def save_one_more_line(request):
            if "/manifests/" in request.path:
                recipe.write_text("\n".join(lines[: int(request.path[-1]) + 2]))

        front.intercept = save_one_more_line
        result = gpubake("pin", recipe)
    if edits == 1:
        assert recipe.read_text().splitlines() == [f"{line}@{digest}" for line in lines]
    else:
        assert (result.exit_code, recipe.read_text().splitlines()) == (1, lines)
        assert "keeps changing" in result.stderr


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")
def test_root_keeps_a_files_owner(app, tmp_path):
    digest = put_image(f"{app}:1")
    recipe = saved(tmp_path / "r.yaml", f"image: {app}:1")
    os.chown(recipe, 1234, 5678)
    gpubake("pin", recipe)
    assert digest in recipe.read_text()
    assert (recipe.stat().st_uid, recipe.stat().st_gid) == (1234, 5678)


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
