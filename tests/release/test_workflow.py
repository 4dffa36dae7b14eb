import re
import subprocess
from pathlib import Path

import yaml

from tests.helpers.programs import program

WORKFLOW = Path(__file__).parents[2] / ".github/workflows/release.yml"


def actionlint(text):
    return subprocess.run([program("actionlint"), "-"], input=text, capture_output=True, text=True)


def test_no_action_is_of_a_version_for_a_retired_node():
    first_on_node_24 = {"checkout": 5, "upload-artifact": 6, "download-artifact": 7}
    used = re.findall(r"uses: actions/(\S+)@v(\d+)", WORKFLOW.read_text())
    assert {name for name, _ in used} == first_on_node_24.keys()
    assert [name for name, major in used if int(major) < first_on_node_24[name]] == []


def test_the_job_that_tags_also_signs():
    join = yaml.safe_load(WORKFLOW.read_text())["jobs"]["join"]
    assert join["permissions"]["id-token"] == "write"
    assert any("--join parts --sign" in step.get("run", "") for step in join["steps"])


def test_the_workflow_passes_actionlint():
    done = actionlint(WORKFLOW.read_text())
    assert done.returncode == 0, done.stdout + done.stderr
    assert 'property "cpu"' in actionlint(WORKFLOW.read_text().replace("matrix.arch", "matrix.cpu")).stdout
