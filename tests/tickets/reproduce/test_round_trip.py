"""From a broken image to a repaired one, on the real engine."""

import json

import pytest

from builder.engine import containers
from tests.helpers.stack import with_orphaned_runtime

pytestmark = pytest.mark.engine

TWO_RUNTIMES = {"nvidia-cuda-runtime", "nvidia-cuda-runtime-cu12"}


def collected(engine, stack, image):
    command = ["python", "-c", stack.run("collect").stdout]
    outcome = containers.run(
        engine, containers.ContainerConfig(image=image, arch=engine.arch, command=command, seconds=60)
    )
    assert outcome.status == 0, outcome.stderr
    return outcome.stdout


def packages(text):
    return {each["name"]: (each["version"], each["files"]) for each in json.loads(text)["packages"]}


def reproduce(stack, *arguments):
    result = stack.run("reproduce", "--json", *arguments)
    return result.exit_code, json.loads(result.stdout or pytest.fail(result.stderr))


def errors(answer):
    return [(f["check"], set(f["packages"])) for f in answer["findings"] if f["severity"] == "error"]


@pytest.fixture
def untag(engine):
    names = []
    yield names.append
    for name in names:
        engine.client.api.remove_image(name)


@pytest.mark.slow
def test_an_orphaned_runtime_is_collected_reproduced_and_fixed(engine, stack, tmp_path, untag):
    healthy = stack.build(engine, engine.arch, gpu="none").digest
    broken = with_orphaned_runtime(engine, stack, healthy)
    ticket = tmp_path / "environment.json"
    ticket.write_text(collected(engine, stack, broken))

    status, copy = reproduce(stack, ticket)
    untag(copy["reference"])
    assert (status, errors(copy)) == (1, [("cudart", TWO_RUNTIMES)])
    assert packages(collected(engine, stack, copy["reference"])) == packages(ticket.read_text())
    assert not copy["difference"]["gpu_stack"] + copy["difference"]["packages"]
    assert reproduce(stack, ticket, "--no-build")[1]["folder"] == copy["folder"]

    status, fixed = reproduce(stack, ticket, "--fix")
    untag(fixed["reference"])
    assert (status, errors(fixed)) == (0, [])
    assert fixed["fix"]["commands"] == ["python -m pip uninstall -y nvidia-cuda-runtime-cu12"]

    # From the image itself: its embedded lock, plus what was installed on top.
    status, direct = reproduce(stack, broken, "--no-build")
    assert (status, errors(direct)) == (1, [("cudart", TWO_RUNTIMES)])
    assert [p["sha256"] for p in direct["packages"]] == [p["sha256"] for p in copy["packages"]]
    difference = json.loads(stack.run("diff", healthy, broken, "--json").stdout)
    assert [(c["name"], c["kind"]) for c in difference["gpu_stack"]] == [
        ("nvidia-cuda-runtime-cu12", "added")
    ]
    assert [c["name"] for c in difference["environment"]] == ["LD_LIBRARY_PATH"]

    stack.index.requests.clear()
    status, same = reproduce(stack, healthy, "--no-build")
    assert (status, stack.index.requests) == (0, [])
    assert [p["sha256"] for p in same["packages"]] == [p["sha256"] for p in fixed["packages"]]
