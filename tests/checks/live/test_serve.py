"""The small stack's server is a real HTTP server, started with the shipped command."""

import json
import os

import pytest

from builder.checks.options import model_files
from builder.engine import containers
from builder.spec.smoke import CpuOptions, KnownFailure
from tests.helpers.live import only
from tests.helpers.stack import SERVER

pytestmark = pytest.mark.engine


def serving(sample, more):
    return sample.changed(files={"sglang/launch_server.py": SERVER.replace("# MORE", more)})


def test_a_dummy_model_is_served_on_the_cpu_by_an_ordinary_user_with_no_network(sample):
    confined = """
import os, socket
assert os.getuid() != 0 and os.statvfs("/").f_flag & os.ST_RDONLY
assert [name for _, name in socket.if_nameindex() if name.startswith("e")] == []
assert os.environ["FLASHINFER_WORKSPACE_BASE"].startswith(os.environ["HOME"] + "/.cache/")
assert not os.access("/root/.cache", os.W_OK) and "cuda" not in os.environ["LD_LIBRARY_PATH"]
assert "nvidia/cu13" not in os.environ["LD_LIBRARY_PATH"] and "triton" not in rest
import mooncake.engine
assert {"cpu", "dummy"} <= set(rest) and os.environ["SGLANG_USE_CPU_ENGINE"] == os.environ["HF_HUB_OFFLINE"]
"""
    (finding,) = serving(sample, confined).check("serve")
    assert finding.severity == "note"
    assert finding.message == "served a dummy model on the CPU: /generate gave 8 tokens"


@pytest.mark.slow
def test_real_weights_as_a_hub_cache_holds_them(sample, tmp_path):
    blob, snapshot = tmp_path / "blobs/1a2b", tmp_path / "snapshots/main"
    for folder in (blob.parent, snapshot):
        folder.mkdir(parents=True)
    blob.write_text(json.dumps({"vocab_size": 9, "says": " Paris."}))
    blob.chmod(0o600)
    (snapshot / "config.json").symlink_to(os.path.relpath(blob, snapshot))
    (finding,) = serving(sample, "assert 'dummy' not in rest").check("serve", model=model_files(snapshot))
    assert finding.message.startswith("served the model on the CPU")
    assert finding.message.endswith("8 tokens: ' Paris.'")


@pytest.mark.slow
def test_with_gpus_it_is_not_held_to_the_cpu(sample, monkeypatch):
    monkeypatch.setattr(containers, "gpu_requests", lambda gpus: None)
    no_stub = "import os; assert 'cpu' not in rest and not os.path.exists('/.gpubake/driver')"
    no_download = "assert rest[rest.index('--attention-backend') + 1] == 'triton'"
    finding = only(serving(sample, f"{no_stub}; {no_download}").check("serve", gpus="all"), "note")
    assert finding.message.startswith("served a dummy model on the GPU with --attention-backend triton:")


@pytest.mark.parametrize(
    ("more", "said"),
    [
        ("import absent", "ended with status 1: ModuleNotFoundError: No module named 'absent'"),
        ("parser.error('no such backend')", "status 2: launch_server.py: error: no such backend"),
        ("import os; os.kill(os.getpid(), 11)", "crashed (Segmentation fault)"),
        ("answer = lambda asked: {'output_ids': []}", 'no tokens (status 200: {"output_ids": []})'),
        ("open('/var/tmp/pid', 'w')", "OSError: [Errno 30] Read-only file system"),
        ("print('loading', flush=True); import time; time.sleep(99)", "was not healthy within 3 s"),
        ("import time; answer = lambda asked: time.sleep(99)", "did not answer /generate within 3 s"),
    ],
)
@pytest.mark.slow
def test_a_failure_shows_the_servers_own_cause_and_leaves_no_container(sample, more, said):
    broken = serving(sample, more)
    finding = only(broken.check("serve", smoke={"seconds": 3} if "sleep" in more else None))
    assert said in finding.message
    assert ("loading" in finding.why) == ("loading" in more)
    assert not sample.engine.client.containers.list(all=True, filters={"ancestor": broken.image})


@pytest.mark.slow
def test_only_our_own_images_must_serve_for_any_uid(sample):
    foreign = serving(sample, "open('/var/tmp/pid', 'w')").changed('LABEL gpubake.venv=""')
    (finding,) = foreign.check("serve")
    assert finding.severity == "warning"
    assert "gave 8 tokens; but only as the image's own user" in finding.message


@pytest.mark.slow
def test_a_release_that_is_not_known_to_serve_on_a_cpu_is_not_refused(sample):
    (finding,) = serving(sample, "import absent").check("serve", smoke={"tried": {"release": ">=9"}})
    assert (finding.severity, "No module named 'absent'" in finding.message) == ("warning", True)
    assert finding.why.startswith(f"{sample.lock.target} is not known to do this with no GPU")


@pytest.mark.slow
def test_a_known_obstacle_is_skipped_and_any_other_failure_is_not(sample):
    obstacle = KnownFailure(arch=sample.arch, error="no CPU operator", reason="its wheel has none")
    smoke = with_serve(sample, obstacles=(obstacle,))
    (finding,) = serving(sample, "raise AttributeError('no CPU operator')").check("serve", smoke=smoke)
    assert (finding.severity, finding.message.endswith("CPU: its wheel has none")) == ("skipped", True)
    assert only(serving(sample, "raise AttributeError('other')").check("serve", smoke=smoke))


def with_serve(sample, **changes):
    return {"serve": sample.stack.project.spec.smoke.serve.model_copy(update=changes)}


def test_tokens_are_found_wherever_the_stack_says_that_its_answer_has_them(sample):
    nested = serving(sample, "answer = lambda asked: {'choices': [{'ids': [4, 5], 'text': 'Paris'}]}")
    smoke = with_serve(sample, tokens="choices.0.ids", text="choices.0.text")
    assert only(nested.check("serve", smoke=smoke), "note").message.endswith("gave 2 tokens: 'Paris'")
    assert (
        "no tokens" in only(nested.check("serve", smoke=with_serve(sample, tokens="choices.1.ids"))).message
    )


def test_a_launcher_starts_the_server_on_the_cpu_alone_and_what_it_leaves_out_is_skipped(sample, monkeypatch):
    launcher = "import os, sys; os.execve(sys.argv[1], sys.argv[1:], {**os.environ, 'LAUNCHED': 'yes'})"
    smoke = with_serve(sample, cpu=CpuOptions(launcher=launcher, leaves_out="the GPU worker"))
    telling = serving(sample, "import os; config['says'] = os.environ.get('LAUNCHED', 'no')")
    served, left_out = telling.check("serve", smoke=smoke)
    assert served.message.endswith("8 tokens: 'yes'")
    assert (left_out.severity, left_out.expected) == ("skipped", True)
    assert left_out.message == "not run on the CPU: the GPU worker"

    monkeypatch.setattr(containers, "gpu_requests", lambda gpus: None)
    (on_gpu,) = [each for each in telling.check("serve", smoke=smoke, gpus="all") if each.check == "serve"]
    assert on_gpu.message.endswith("8 tokens: 'no'")


@pytest.mark.slow
def test_an_exception_is_found_behind_a_loggers_prefix(sample):
    lines = [
        "(Core pid=7) ERROR [core.py:9]     raise OSError(why)",
        "(Core pid=7) ERROR [core.py:9] OSError: full",
    ]
    finding = only(serving(sample, f"print(*{lines}, sep=chr(10)); raise SystemExit(1)").check("serve"))
    assert finding.message.endswith("ended with status 1: OSError: full")


def test_a_stack_with_no_server_is_skipped(sample):
    assert [f.severity for f in sample.check("serve", smoke={"serve": None})] == ["skipped"]


@pytest.mark.slow
def test_the_servers_output_shows_only_harmless_settings(sample):
    finding = only(serving(sample, "print('Args(tp=8, keys=hunter2)'); import absent").check("serve"))
    assert "Args(tp=8, keys=(hidden))" in finding.why
