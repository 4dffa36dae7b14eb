import signal
import uuid

import pytest
from testcontainers.core.config import testcontainers_config
from testcontainers.core.docker_client import DockerClient

from builder.engine import containers
from builder.engine.containers import ContainerConfig
from builder.errors import BadInput
from tests.helpers.runs import spawn, wait_until

pytestmark = pytest.mark.engine

EXPIRES = "gpubake.expires"


def with_command(engine, mark):
    return [each for each in engine.client.api.containers(all=True) if mark in each["Command"]]


def start_sleeper(engine, image, mark):
    job = (
        f"ContainerConfig(image={image!r}, arch={engine.arch!r}, command=['sh', "
        f"'-c', 'sleep 600', {mark!r}], seconds=600"
    )
    run = spawn(
        "from builder.host.connect import connect\nfrom builder.engine.containers import *\n"
        f"with volume(connect(), 600) as name: run(connect(), {job}, volumes={{'/data': name}}))"
    )
    running = wait_until(lambda: [each for each in with_command(engine, mark) if each["State"] == "running"])
    return run, running[0]


def volumes(engine):
    return [volume.name for volume in engine.client.volumes.list()]


def test_output_status_and_no_network(engine, pulled):
    script = "cat /sys/class/net/*/operstate | grep -c '^up'; echo problem >&2; exit 7"
    job = ContainerConfig(image=pulled, arch=engine.arch, command=["sh", "-c", script], seconds=60)
    assert containers.run(engine, job) == containers.CompletedContainer(7, "0\n", "problem\n")


def test_a_container_past_its_deadline_is_removed(engine, pulled):
    mark = uuid.uuid4().hex
    job = ContainerConfig(image=pulled, arch=engine.arch, command=["sh", "-c", "sleep 600", mark], seconds=1)
    assert containers.run(engine, job).status is None
    assert not with_command(engine, mark)


def test_an_absent_image_is_not_pulled(engine, registry):
    with pytest.raises(BadInput, match="has no image"):
        containers.run(
            engine,
            ContainerConfig(image=f"{registry.host}/absent", arch="amd64", command=["true"], seconds=1),
        )
    assert "absent" not in registry.log.read_text()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.slow
def test_an_interrupted_run_leaves_no_container_or_volume(engine, pulled, number):
    mark = uuid.uuid4().hex
    run, container = start_sleeper(engine, pulled, mark)
    run.send_signal(number)
    assert "Traceback" not in run.communicate()[1]
    assert run.returncode == 128 + number
    assert not with_command(engine, mark)
    assert container["Mounts"][0]["Name"] not in volumes(engine)


def test_a_killed_run_leaves_no_container_or_volume(engine, pulled):
    mark = uuid.uuid4().hex
    run, container = start_sleeper(engine, pulled, mark)
    run.kill()
    run.communicate()
    wait_until(lambda: container["Mounts"][0]["Name"] not in volumes(engine))
    assert not with_command(engine, mark)


def test_what_outlives_its_run_goes_once_its_deadline_has_passed(engine, pulled):
    names = {f"gpubake-{uuid.uuid4().hex}": expires for expires in ("1000", "3000")}
    for name, expires in names.items():
        engine.client.api.create_container(pulled, ["true", name], name=name, labels={EXPIRES: expires})
        engine.client.volumes.create(name, labels={EXPIRES: expires})
    for now, left in ((999, [True, True]), (2000, [False, True]), (4000, [False, False])):
        assert containers.remove_expired(engine, now=now) == (0 if all(left) else 2)
        assert [bool(with_command(engine, name)) for name in names] == left
        assert [name in volumes(engine) for name in names] == left


def test_testcontainers_settings_do_not_reach_the_container(engine, pulled, monkeypatch):
    monkeypatch.setattr(testcontainers_config, "hub_image_name_prefix", "localhost/mirror/")
    monkeypatch.setattr(DockerClient, "find_host_network", lambda _: "host")
    config = ContainerConfig(image=pulled, arch=engine.arch, command=["true"], seconds=60)
    with containers.started(engine, config) as (container, wait):
        ended = wait()
        assert (ended.status, container.attrs["HostConfig"]["NetworkMode"]) == (0, "none")
        assert container.labels["org.testcontainers"] == "true"
