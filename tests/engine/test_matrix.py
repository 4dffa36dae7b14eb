"""`doctor`, `image`, `check`, `release` and `clean` on each kind of engine and builder that people have."""

import json
import re
import shutil
import tempfile
from pathlib import Path

import pytest

from builder.host.base import probe_base
from builder.host.connect import connect
from builder.registry.client import Registry
from builder.registry.reference import Reference
from builder.spec.fields import ARCHES
from builder.spec.target import host_arch
from tests.helpers.daemons import BUILDER_IMAGE, Sshd, import_builder_image, write_builder_image
from tests.helpers.machine import Machine
from tests.helpers.registry import closed_port

pytestmark = [pytest.mark.engine, pytest.mark.slow]

NATIVE = ("--arch", host_arch(), "--gpu", "none")
BY_DOCKERFILE = "--via=dockerfile"
SHA = "sha256:[0-9a-f]{64}"


@pytest.fixture
def machine(index, base):
    folder = Path(tempfile.mkdtemp(prefix="matrix-"))  # Short, for its sockets, and open to another user.
    made = Machine(folder, index, base)
    try:
        with made.stopping:
            yield made
    finally:
        shutil.rmtree(folder)


def doctor(machine, status=0):
    items = json.loads(machine.gpubake("doctor", "--offline", "--json", status=status).stdout)["items"]
    return {item["name"]: f"{item['status']}: {item['detail']}" for item in items}


def records(machine):
    """The description of each record in the build cache of the builder in use, by ID."""
    listed = re.split(r"^ID:\s*", machine.docker("buildx", "du", "--verbose"), flags=re.M)[1:]
    return {each.split()[0]: "".join(re.findall(r"Description:\s*(.*)", each)) for each in listed}


def images(machine):
    return sorted(
        machine.docker("images", "--no-trunc", "--format={{.ID}} {{.Repository}}:{{.Tag}}").split("\n")
    )


def users_own(machine):
    """Builds an image as the user would. Returns a function that checks that all of theirs is there."""
    (context := machine.home / "theirs").mkdir()
    (context / "Dockerfile").write_text("FROM scratch\nCOPY Dockerfile /theirs\n")
    machine.docker("buildx", "build", "--load", "--provenance=false", "--tag=theirs:1", context)
    cached, listed, volumes = records(machine), images(machine), machine.docker("volume", "ls", "--quiet")
    theirs = {name for name, text in cached.items() if "/theirs" in text}
    assert theirs

    def is_all_that_is_left():
        assert images(machine) == listed and theirs <= records(machine).keys()
        assert machine.docker("volume", "ls", "--quiet") == volumes

    return is_all_that_is_left


def build_and_check(machine, *flags):
    """Returns the finished `image` command, after running and checking what it printed."""
    built = machine.gpubake("image", *NATIVE, *flags)
    reference = built.stdout.strip()
    code = "import sglang; print(sglang.__version__)"
    run = ("run", "--rm", "--pull=never", "--network=none", "--entrypoint=python", reference, "-c", code)
    assert machine.docker(*run) == "0.5.22"
    assert "not tidied" not in built.stderr

    (model := machine.home / "model/weights").mkdir(parents=True)
    (model / "shard").write_bytes(bytes(3 * 2**20 + 1))
    config = model.with_name("config.json")
    config.write_text(json.dumps({"vocab_size": 7, "says": "from my folder"}))
    config.chmod(0o600)
    shutil.chown(config, machine.uid)
    (recipe := machine.home / "serve.sh").write_text(
        "python -m sglang.launch_server --model-path m\nabsent-tool\n"
    )
    flags = ("--only=serve", "--model", model.parent, "--recipe", recipe)
    said = machine.gpubake("check", reference, *flags, status=1).stdout
    assert "served the model on the CPU" in said and "from my folder" in said and "absent-tool" in said
    return built


def release(machine, registry, *flags):
    """Returns the finished command, after fetching what it printed from the registry."""
    done = machine.gpubake("release", "--repository", f"{registry.host}/sglang", *NATIVE, *flags)
    image = Registry().image(Reference.parse(done.stdout.strip()), host_arch())
    assert image.manifest.layers[-1].media_type.endswith("+gzip")
    return done


def clean(machine, is_all_that_is_left):
    assert "of gpubake's images" in machine.gpubake("clean").stdout
    is_all_that_is_left()
    assert not [text for text in records(machine).values() if 'id "/gpubake-' in text]
    assert not list(Path(machine.env["GPUBAKE_CACHE_DIR"]).iterdir())


def add_builder_image(machine):
    write_builder_image(machine.folder / "builder.tar", machine.programs)
    machine.docker(*import_builder_image(machine.folder / "builder.tar"))


def add_step(machine):
    """From now on BuildKit has work to do above the written layers. Returns a check of an image."""
    machine.stack.set("image.toml", "image", "steps", [{"run": "python -c 'import sglang' && touch /ran"}])
    run = ("run", "--rm", "--pull=never", "--network=none", "--entrypoint=ls")
    return lambda image: machine.docker(*run, image.strip(), "/ran") == "/ran"


def keep_base_in_the_engine(machine, base):
    only_here = f"127.0.0.1:{closed_port()}/only-here:12"
    machine.docker("pull", base)
    machine.docker("tag", base, only_here)
    machine.stack.set("bases.toml", "bases", "debian12", "reference", only_here)


def test_the_classic_image_store(machine, registry):
    machine.start_engine(classic=True)
    theirs = users_own(machine)
    found = doctor(machine)
    assert "an ID and no digest" in found["store"] and "cannot export a build cache" in found["builder"]
    refused = machine.gpubake("image", *NATIVE, "--cache-to", f"{registry.host}/cache", status=3).stderr
    assert "docker buildx create" in refused and "Building" not in refused

    built = build_and_check(machine)
    assert re.fullmatch(f"{SHA}\n", built.stdout) and f"image ID: {built.stdout.strip()}" in built.stderr
    assert json.loads(machine.gpubake("image", *NATIVE, "--json").stdout)["digest_of"] == "config"

    # The store gets only the layers above those that it has.
    machine.stack.add_sglang(body="print('second')")
    shutil.rmtree(machine.stack.constraints / "locks")
    second = machine.gpubake("image", *NATIVE)
    assert "every layer is sent" not in second.stderr and "layer-torch" not in second.stderr
    run = ("run", "--rm", "--network=none", "--entrypoint=python", second.stdout.strip(), "-cimport sglang")
    assert machine.docker(*run) == "second"

    has_run = add_step(machine)
    assert has_run(machine.gpubake("image", *NATIVE).stdout)
    released = release(machine, registry).stdout.strip()
    assert machine.gpubake("release", "--verify", released).stdout.endswith("is reproduced\n")
    clean(machine, theirs)


def test_the_classic_image_store_holds_both_architectures(machine, engine, base, monkeypatch):
    """`engine` has set up emulation, which the kernel gives to every engine."""
    machine.start_engine(classic=True)
    for name in ("DOCKER_HOST", "DOCKER_CONFIG", "GPUBAKE_ENGINE", "GPUBAKE_CACHE_DIR", "PATH"):
        monkeypatch.setenv(name, machine.env[name])
    classic = connect()
    assert [probe_base(classic, base, arch).python for arch in ARCHES] == ["3.11", "3.11"]
    foreign = next(arch for arch in ARCHES if arch != host_arch())
    built = machine.gpubake("image", "--arch", foreign).stdout.strip()
    assert machine.docker("inspect", "--format={{.Architecture}}", built) == foreign


def test_a_docker_container_builder_as_the_default(machine, registry, base):
    machine.start_engine(classic=True)
    add_builder_image(machine)
    options = f"image={BUILDER_IMAGE},network=host,cgroup-parent={machine.daemon.cgroup}"
    create = (
        "buildx",
        "create",
        "--use",
        "--name=ci",
        "--driver=docker-container",
        f"--driver-opt={options}",
    )
    machine.docker(*create)
    assert "ci starts with the first build" in doctor(machine)["buildkit"]
    keep_base_in_the_engine(machine, base)
    theirs = users_own(machine)
    found = doctor(machine)
    assert "`docker-container` builder ci" in found["buildkit"] and "loopback" not in found

    assert re.fullmatch(f"{SHA}\n", build_and_check(machine, BY_DOCKERFILE).stdout)
    cache = f"{registry.host}/cache"
    first = release(machine, registry, BY_DOCKERFILE, "--cache-to", cache)
    clean(machine, theirs)

    # The next CI job has a new builder and an empty cache folder.
    machine.docker("buildx", "rm", "ci")
    machine.docker(*create)
    machine.stack.index.requests.clear()
    again = release(machine, registry, BY_DOCKERFILE, "--cache-from", cache, "--tag=again", "--output=again")
    assert "Building sglang" in again.stderr and again.stdout.split("@")[1] == first.stdout.split("@")[1]
    assert not [path for path in machine.stack.index.requests if path.endswith(".whl")]


def test_a_remote_builder_with_no_route_here_as_the_default(machine, registry, base):
    machine.start_engine()
    keep_base_in_the_engine(machine, base)
    add_builder_image(machine)
    apart = ("--privileged", "--network=none", "--volume=/var/lib/buildkit")
    machine.docker("run", "--detach", "--name=buildkitd", *apart, BUILDER_IMAGE)
    machine.docker(
        "buildx", "create", "--use", "--name=far", "--driver=remote", "docker-container://buildkitd"
    )
    theirs = users_own(machine)
    found = doctor(machine)
    assert "`remote` builder far" in found["buildkit"] and found["loopback"].startswith("warning")
    refused = machine.gpubake("image", *NATIVE, "--cache-to", f"{registry.host}/cache", status=2).stderr
    assert "cannot reach the build cache" in refused and "Building" not in refused

    has_run = add_step(machine)
    built = build_and_check(machine).stdout
    assert re.fullmatch(f"sglang@{SHA}\n", built) and has_run(built)
    release(machine, registry, f"--cache-to=type=local,dest={machine.home}/cache")
    assert (machine.home / "cache/index.json").exists()
    clean(machine, theirs)
    machine.docker("kill", "buildkitd")
    assert doctor(machine, status=3)["buildkit"].startswith("error")


def test_an_engine_over_ssh(machine, registry):
    sshd = machine.started(Sshd(machine.folder / "ssh", machine.start_engine(far=machine.home)))
    machine.env |= {"DOCKER_HOST": sshd.host, "PATH": f"{sshd.folder}/bin:{machine.env['PATH']}"}
    theirs = users_own(machine)
    found = doctor(machine)
    assert "--model is copied" in found["engine"] and "loopback" in found and "skipped" in found["disk"]
    has_run = add_step(machine)
    assert has_run(build_and_check(machine).stdout)
    release(machine, registry)
    clean(machine, theirs)

    sshd.stop()
    assert "no Docker engine answers at ssh://" in machine.gpubake("image", *NATIVE, status=3).stderr
    assert "left gpubake's images" in machine.gpubake("clean").stdout


def test_a_docker_context_whose_socket_leads_elsewhere(machine, registry):
    machine.start_engine(classic=True, far=machine.home)
    machine.docker("context", "create", "vm", "--docker", f"host={machine.env.pop('DOCKER_HOST')}")
    machine.docker("context", "use", "vm")
    theirs = users_own(machine)
    found = doctor(machine)
    assert "context vm" in found["engine"] and "--model is copied" in found["engine"]
    build_and_check(machine)
    release(machine, registry, "--context=vm")
    clean(machine, theirs)


@pytest.mark.parametrize("rootless", [False, True], ids=["in-the-group", "rootless"])
def test_an_ordinary_user(machine, registry, rootless):
    machine.start_engine(rootless=rootless)
    machine.become_ordinary_user()
    theirs = users_own(machine)
    found = doctor(machine)
    assert ("rootless" in found["engine"].split(", ")) == ("loopback" in found) == rootless
    build_and_check(machine)
    release(machine, registry)
    clean(machine, theirs)
