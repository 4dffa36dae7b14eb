import pytest

from builder.errors import BadInput


def flags(recipe):
    return [f"{flag.place.line} {flag}" for flag in recipe.flags]


def needs(recipe):
    names = dict.fromkeys(need.name for need in recipe.needs)
    return [name for name in names if name not in ("python3", "sh", "bash", "sglang.launch_server")]


def test_compose(read):
    recipe = read(
        """\
services:
  server:
    image: ${IMAGE}
    volumes: ["./t:/usr/share/t:ro"]
    environment: [SGLANG_A=1]
    entrypoint: SERVE
    command: >
      --a ${A:-1}
        --b "x y"
      --c /usr/share/t/c --d ${D}
    healthcheck:
      test: ["CMD-SHELL", "curl -f localhost || exit 1"]
  cache:
    image: redis
    command: redis-server --save
    healthcheck: {test: [CMD, redis-cli]}
""",
        "compose.yaml",
    )
    assert flags(recipe) == ["8 --a 1", "9 --b x y", "10 --c /usr/share/t/c", "10 --d ${D}"]
    assert (needs(recipe), list(recipe.variables)) == (["curl"], ["SGLANG_A"])


def test_kubernetes(read):
    recipe = read(
        """\
kind: ConfigMap
data:
  start.sh: |
    SERVE --a
---
containers:
  - image: mine
    env: [{name: N, value: "2"}, {name: MORE, value: --c}]
    command: [bash, -c]
    args:
      - |
        ip link
        exec SERVE --b $(N) \\
          $MORE
    readinessProbe: {exec: {command: [wget, localhost]}}
  - {image: me/sglang, args: [--d=1, --e, $(OTHER)]}
  - {image: proxy, command: [envoy], args: [--f]}
""",
        "pod.yaml",
    )
    assert flags(recipe) == ["4 --a", "13 --b 2", "8 --c", "16 --d 1", "16 --e $(OTHER)"]
    assert needs(recipe) == ["ip", "wget"]


def test_a_helm_template(read):
    recipe = read(
        """\
{{- /* A comment
of two lines. */}}
metadata:
  labels:
    {{- include "labels" . | nindent 4 }}
containers:
  - image: "{{ .Values.image }}:{{ .Values.tag }}"
    command: [python3, -m, sglang.launch_server]
    args:
      - --a
      - {{ .Values.a | quote }}
      {{- if .Values.b }}
      - --b
      {{- else }}
      - --c={{ .Values.c }}
      {{- end }}
      {{- toYaml .Values.more | nindent 6 }}
""",
        "deployment.yaml",
    )
    assert flags(recipe) == ["10 --a {{ .Values.a | quote }}", "13 --b", "15 --c {{ .Values.c }}"]
    assert [(each.place.line, "toYaml .Values.more" in each.message) for each in recipe.unread] == [
        (17, True)
    ]


def test_a_script_in_a_helm_template_goes_on_past_a_condition(read):
    template = "command:\n- sh\n- -c\n- |\n  SERVE \\\n  {{- if .Values.a }}\n  --a \\\n  {{- end }}\n  --b\n"
    assert flags(read(template, "t.yaml")) == ["7 --a", "9 --b"]


def test_json_with_tabs(read):
    recipe = read('{\n\t"start": ["sglang", "serve", "m",\n\t\t"--a", 1]\n}', "task.json")
    assert flags(recipe) == ["3 --a 1"]


def test_flags_as_keys(read):
    recipe = read(
        """\
base:
  sglang_config:
    prefill: &both
      a_b: [1, 2]
      c: true
    decode: {<<: *both, c: false}
zip_override_x:
  sglang_config: {decode: {d: [1, 2]}}
frontend: {args: {policy: x}}
""",
        "recipe.yaml",
    )
    assert flags(recipe) == ["4 --a-b 1 2", "5 --c", "6 --c", "8 --d 1", "8 --d 2"]
    assert [flag.place.line for flag in recipe.flags if flag.off] == [6]


def test_a_dockerfile(read):
    recipe = read(
        """\
FROM golang AS tools
RUN go build
FROM mine
ENV SGLANG_A=1 \\
    # A comment.
    MORE="--b 2"
RUN <<END
git clone x
END
COPY t.jinja /usr/share/
HEALTHCHECK --interval=5s CMD curl localhost
CMD ["SERVE", "--overridden"]
CMD SERVE --a /usr/share/t.jinja $MORE
""",
        "Dockerfile",
    )
    assert flags(recipe) == ["13 --a /usr/share/t.jinja", "6 --b 2"]
    assert (needs(recipe), list(recipe.variables)) == (["git", "curl"], ["SGLANG_A"])


def test_a_dockerfiles_cmd_follows_its_entrypoint(read):
    assert flags(read('FROM x\nENTRYPOINT ["sglang", "serve"]\nCMD ["--a", \\\n "--b"]', "x.txt")) == [
        "3 --a",
        "4 --b",
    ]


def test_python(read):
    recipe = read(
        '''\
"""Runs SERVE --no."""
import subprocess, sys, yaml
common = ["--a", str(1)]
def main(args):
    cmd = [sys.executable, "-m", "sglang.launch_server", *common, f"--b={args.b}"]
    if args.c:
        cmd += ["--c"]
    cmd.append("--d")
    cmd.append("4")
    cmd.extend(args.more)
    subprocess.Popen(cmd, env={"SGLANG_A": "1"})
    subprocess.run(["curl", "--fail"])
    launch(f"SERVE --e {args.e} "
           "--f")
''',
        "launch.py",
    )
    assert flags(recipe) == ["3 --a 1", "5 --b args.b", "7 --c", "8 --d 4", "13 --e args.e", "14 --f"]
    assert [each.place.line for each in recipe.unread] == [10]
    assert (needs(recipe), list(recipe.variables)) == (["subprocess", "sys", "yaml", "curl"], ["SGLANG_A"])


def test_broken_yaml_names_its_line(read):
    with pytest.raises(BadInput, match=r"r\.yaml:2: this is neither YAML"):
        read("a: 1\nb: c: d\n", "r.yaml")


def test_aliases_are_read_once(read):
    levels = "".join(f"l{n + 1}: &l{n + 1} [*l{n}, *l{n}]\n" for n in range(60))
    assert flags(read(f"l0: &l0 [sglang, serve, --a]\n{levels}", "r.yaml")) == ["1 --a"]


@pytest.mark.parametrize(
    ("name", "text", "found"),
    [
        ("ci.yml", "steps:\n- run: SERVE --a ${{ matrix.a }} --b", ["2 --a ${{ matrix.a }}", "2 --b"]),
        ("ci.yml", "script:\n- export A=--a\n- SERVE $A", ["2 --a"]),
        ("job.yml", "command:\n- cd x\n- SERVE --a", ["3 --a"]),
        ("l.py", "def f():\n  return ['sglang', 'serve', '--a']\nc = f()\nc += ['--b']", ["2 --a", "4 --b"]),
        ("l.py", "c = '''SERVE\n --a\n --b'''\nrun(c.split())", ["2 --a", "3 --b"]),
    ],
)
def test_other_ways_to_write_a_command(read, name, text, found):
    recipe = read(text, name)
    assert (flags(recipe), recipe.unread) == (found, [])


def test_prose_is_no_command(read):
    recipe = read("description: starts sglang serve on a node", "r.yaml")
    assert (recipe.servers, recipe.needs) == ([], [])


def test_prose_that_looks_like_yaml_does_not_refuse_the_file_around_it(read):
    recipe = read("prompt: |\n  REPO: a\n  Run SERVE --a\n  and see\nrun: SERVE --b\n", "ci.yaml")
    assert [flag.name for flag in recipe.flags] == ["--b"]
    assert "cannot be parsed as YAML" in recipe.unread[0].message


def test_a_space_may_come_before_the_name_of_a_heredoc(read):
    recipe = read("FROM a\nRUN << EOF\nset -e\nSERVE --a\nEOF\nCMD SERVE --b\n", "Dockerfile")
    assert [(flag.name, flag.place.line) for flag in recipe.flags] == [("--a", 4), ("--b", 6)]


ROLES = """\
base:
  model: {container: team/server:1}
  dynamo: {source: {wheel: 1.2.3}}
  engine: ENGINE
  services: [{type: store, args: [--port, "1"]}]
  frontend: {args: {policy: kv}}
  roles:
    prefill:
      env: {SGLANG_A: "0"}
      args: {a_b: 2, extra: {k: v}, gone: null}
override_x:
  roles: {decode: {args: [--c, "3"]}}
"""


@pytest.mark.parametrize("engine", ["sglang", "{type: sglang}"])
def test_flags_under_roles(read, engine):
    text = ROLES.replace("ENGINE", engine)
    recipe = read(text, "r.yaml")
    assert flags(recipe) == ["10 --a-b 2", "10 --extra {...}", "10 --gone", "12 --c 3"]
    assert (*recipe.versions, recipe.servers[0].image) == (("ai-dynamo", "1.2.3"), "team/server:1")
    [setting] = recipe.assignments
    assert [text[slice(*each.span)] for each in (setting.name, setting.value)] == ["SGLANG_A", "0"]


def test_the_roles_of_another_engine_are_not_the_servers(read):
    text = ROLES.replace("ENGINE", "{type: other}")
    assert read(text, "r.yaml").servers == []
    assert flags(read(f"{text}  engine: sglang\n", "r.yaml")) == ["12 --c 3"]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("run.sh", "I=team/a\ndocker run $OPTIONS $I:1 SERVE"),
        ("job.sbatch", "#SBATCH --container-image=team/a:1\nsrun SERVE"),
        ("Dockerfile", "ARG V=1\nFROM team/a:$V AS base\nFROM base\nCMD SERVE"),
        ("compose.yaml", "services:\n  a:\n    image: team/a:${V:-1}\n    command: SERVE"),
        ("values.yaml", "image: {repository: team/a, tag: '1'}\ncommand: [sglang, serve]"),
        ("task.yaml", "resources: {image_id: 'docker:team/a:1'}\nrun: SERVE"),
        ("ci.yml", "on: push\njobs:\n  a:\n    container: {image: 'team/a:1'}\n    steps: [{run: SERVE}]"),
    ],
)
def test_a_server_knows_its_image(read, name, text):
    assert [server.image for server in read(text, name).servers] == ["team/a:1"]


@pytest.mark.parametrize(
    ("image", "judged", "programs"),
    [
        ("docker.io/team/sglang:1", ["1 --a"], ["ip"]),
        ("team/sglang:3", ["1 --a", "2 --b"], ["ip", "ss"]),
        ("own:1", ["1 --a", "2 --b", "3 --c"], ["ip", "ss"]),
    ],
)
def test_only_what_runs_in_an_image_is_judged_by_it(read, image, judged, programs):
    script = """\
docker run team/sglang:1 sh -c 'ip a; SERVE --a'
docker run team/sglang:2 sh -c 'ss; SERVE --b'
docker run other/server:1 SERVE --c
docker run team/sglang-router:1 wget
"""
    recipe = read(script).run_in([image])
    assert (flags(recipe), needs(recipe), len(recipe.unread)) == (judged, programs, 3 - len(judged))
