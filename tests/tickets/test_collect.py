import json
import shutil
import subprocess
import sys

import pytest

from builder.errors import BadInput
from builder.inventory.diff import Change, compare
from builder.tickets.paste.read import read_paste
from tests.helpers import pastes
from tests.helpers.cli import gpubake
from tests.helpers.wheels import make_wheel, shared_library


@pytest.fixture(scope="module")
def output(tmp_path_factory):
    """What the script prints on a Python that has nothing but the standard library and three packages."""
    home = tmp_path_factory.mktemp("someone")
    site = home / "site"
    direct = "own @ https://me:hunter2@example.com/hunter2/own.zip ; python_version < '3'"
    wheels = [
        make_wheel(home, "nvidia-cuda-runtime", "13.0.96"),
        make_wheel(
            home, "sgl-kernel", "0.3.20", files={"k/ops.so": shared_library(needed=("libcudart.so.12",))}
        ),
        make_wheel(home, "app", "1.0", requires=["sgl-kernel", "absent>=1", "docs; extra == 'docs'", direct]),
    ]
    for wheel in wheels:
        shutil.unpack_archive(wheel, site, "zip")
    shutil.unpack_archive(make_wheel(home, "gone", "1.0"), site, "zip")
    (site / "gone-1.0.dist-info").rename(site / "~one-1.0.dist-info")
    origin = {"url": "https://bot:hunter2@example.com/hunter2/app-1.0-py3-none-any.whl?signature=hunter2"}
    (site / "app-1.0.dist-info" / "direct_url.json").write_text(json.dumps(origin))
    env = {
        "HOME": str(home),
        "PYTHONPATH": f"{site}:/home/colleague/lib",
        "HF_TOKEN": "hunter2",
        "SGLANG_API_KEY": "hunter2",
        "SGLANG_STORE": '{"password": "hunter2"}',
        "NCCL_PROXY": "http://me:hunter2@proxy",
        "SGLANG_MAX_TOKENS": "128",
        "SGLANG_API_KEYS": "hunter2,hunter3",
        "SGLANG_ALERTS": "https://hooks.example/services/T0/B0/hunter2",
        "SGLANG_HOOK_PATH": "/services/T0/B0/hunter2",
        "NCCL_LICENCE": "73917391",
        "NCCL_BUFFSIZE": "4194304",
        "NCCL_IB_HCA": "=mlx5_0:1,mlx5_1:1",
    }
    script = gpubake("-C", home, "collect").stdout
    command = [sys.executable, "-S", "-"]
    return subprocess.run(
        command, input=script, env=env, cwd=home, capture_output=True, text=True, check=True
    ).stdout


def test_secrets_and_home_folders_are_left_out(output):
    assert not any(word in output for word in ("hunter2", "someone", "colleague"))
    env = json.loads(output)["env"]
    assert (env["PYTHONPATH"], env["SGLANG_MAX_TOKENS"]) == ("~/site:~/lib", "128")
    assert (env["NCCL_BUFFSIZE"], env["NCCL_IB_HCA"]) == ("4194304", "=mlx5_0:1,mlx5_1:1")
    assert env["SGLANG_API_KEYS"] == env["NCCL_LICENCE"] == "(hidden)"


@pytest.mark.parametrize(("keys", "rows"), [("hunter2,hunter3", []), ("hunter4", ["SGLANG_API_KEYS"])])
def test_a_hidden_value_is_still_compared(output, spec, keys, rows):
    ours, theirs = (
        read_paste(t, "ticket", spec).inventory for t in (output, f"a==1\nSGLANG_API_KEYS={keys}")
    )
    assert [c.name for c in compare(ours, theirs, spec).environment if c.kind == "changed"] == rows


def test_an_earlier_scripts_output_is_hidden_when_it_is_read(output, spec):
    earlier = json.loads(output) | {"env": {"SGLANG_A": "hunter2", "SGLANG_B": "(hidden)"}, "hidden": {}}
    ours, theirs = (
        read_paste(text, "ticket", spec).inventory for text in (json.dumps(earlier), "a==1\nSGLANG_B=word")
    )
    assert compare(ours, theirs, spec).environment == (
        Change("SGLANG_A", "(hidden)", None, "removed"),
        Change("SGLANG_B", "(hidden)", "(hidden)", "not-shown"),
    )


def test_what_an_interrupted_uninstall_left_is_no_package(output):
    assert [each["name"] for each in json.loads(output)["packages"]] == [
        "app",
        "nvidia-cuda-runtime",
        "sgl-kernel",
    ]


def test_it_turns_what_was_likely_into_certain(output, index, tmp_path):
    answer = json.loads(gpubake("-C", tmp_path, "diagnose", "-", "--json", input=output).stdout)
    found = [(f["severity"], f["check"], *f["packages"]) for f in answer["findings"] if f["packages"]]
    assert found == [("error", "linkage", "sgl-kernel"), ("error", "rules", "absent", "app")]
    assert (answer["ask"], index.requests) == (None, [])


@pytest.mark.parametrize("journey", ["crlf", "fence", "quoted", "actions log", "title", "one line"])
def test_it_survives_being_pasted(output, spec, journey):
    clean = read_paste(output, "ticket", spec)
    travelled = read_paste(pastes.JOURNEYS[journey](output), "ticket", spec)
    assert (travelled.inventory, travelled.fingerprints) == (clean.inventory, clean.fingerprints)
    assert clean.inventory.complete


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text[: len(text) * 2 // 3], "cut short"),
        (lambda text: text.replace('collect": 1', 'collect": 2'), "upgrade gpubake"),
        (lambda text: text.replace('"version": "1.0"', '"version": []'), "damaged at packages.0.version"),
        (lambda text: text + text, "two outputs"),
    ],
)
def test_damaged_output_is_refused(output, spec, damage, message):
    with pytest.raises(BadInput, match=message):
        read_paste(damage(output), "ticket", spec)
