"""What `pin` finds in each format, how it writes a digest or a bump there, and what it refuses."""

import pytest

from builder.deploy.pins.pin import plan_bump, plan_moves
from builder.registry.reference import Reference
from tests.helpers.pin_samples import SAMPLES, YAML
from tests.helpers.pins import assert_bumps, assert_pins, assert_refuses, before, read

OLD = "sha256:" + "0" * 64


@pytest.mark.parametrize(("name", "marked"), SAMPLES)
def test_pins(name, marked):
    for newline in ["\n", "\r\n", *["\r"] * (marked in YAML)]:
        assert_pins(name, marked.replace("\n", newline))


@pytest.mark.parametrize(
    ("name", "text", "reason"),
    [
        ("a.yaml", "image: app:${TAG}", "variables"),
        ("a.yaml", 'image: "{{ .Values.image }}:{{ .Values.tag }}"', "template"),
        ("a.yaml", "image: {{ .Values.image }}", "template"),
        ("a.yaml", '{"image": "app:\\u0031"}', "escapes"),
        ("a.yaml", "baseline: r.example/team/app:1", "--key"),
        ("a.yaml", "global: {tag: v1}\npilot: {image: team/pilot}", "another key"),
        ("a.yaml", "image: team/app\nappVersion: v1", "another key"),
        ("a.yaml", "image: team/app\nversion: v1", "another key"),
        ("a.yaml", "data:\n  a.yaml: |\n    image: [a:1\n", "cannot be read as YAML"),
        ("a.yaml", "a: 1\nb:\n  image:\xa0team/app:1\n", "no-break space"),
        ("values.yaml", "image: team/app", "chart may add"),
        ("values.yaml", "image: {repository: app}", "default"),
        ("values.yaml", "image: {repository: app, tag: ''}", "default"),
        ("values.yaml", "image: {tag: v1}", "another file"),
        ("values.yaml", "image: {repository: app, tag: 1.10}", "number 1.1,"),
        ("values.yaml", "driver: {repository: r.example/a, image: driver, version: '580'}", "node's system"),
        ("values.yaml", "image: {repository: app, tag: &t v1}\nrelease: *t", "other uses"),
        ("job.sh", "for r in a b; do for t in 1 2; do docker pull $r:$t; done; done", "other uses"),
        ("kustomization.yaml", "images: [{name: a, newName: b}]", "no newTag"),
        ("Dockerfile", "ARG V=1\nFROM app:${V}-devel", "silently override"),
        ("Dockerfile", "ARG V=1\nFROM app:$V\nARG V\nRUN pip install app==$V", "other uses"),
        ("Dockerfile", "ARG V=1\nFROM a:$V\nFROM b:$V", "another image shares"),
        ("Dockerfile", "ARG BASE\nFROM $BASE", "variables"),
        ("Dockerfile", "FROM scratch\nCOPY --from=wheels / /", "build context"),
        ("Dockerfile", "FROM scratch\nRUN <<EOF\nFROM a:1", "no closing EOF"),
        ("job.sh", 'srun --container-image="$1" x', "variables"),
        ("job.sh", 'docker run --rm "$(cat name)" x', "variables"),
        ("job.sh", "V=1\nsrun --container-image=a:$V x >log-$V", "other uses"),
        ("job.sh", "CONTAINER_KEY=team/app:1", "--key"),
        ("job.sh", "helm upgrade a b --set replicas=2,image.tag=v1", "named in a chart"),
        ("job.sh", "I=a:1\ndocker run $I\nmkdir ${I##*:}", "other uses"),
        ("a.yaml", "sidecarImage: r.example/app", "no tag"),
        ("job.sh", "kubectl set image deploy/a c=r.example/a:1", "not known to pull"),
    ],
)
def test_an_image_that_cannot_be_pinned_is_named_with_the_reason(name, text, reason):
    assert_refuses(name, text, reason)


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ("global: {imageRegistry: m.example}\nimage: {registry: r.example, repo: a, tag: v1}", "m.example/a"),
        ("global: {image: {registry: r.example}}\nimage: {repository: a, tag: v1}", "r.example/a"),
        ("registry: r.example\napi: {image: a, tag: v1}", "r.example/a"),
        ("registry: r.example\napi: {image: s.example/a, tag: v1}", "s.example/a"),
    ],
)
def test_a_registry_that_is_given_once_counts(text, name):
    assert [mention.reference.name for mention in read("values.yaml", text).mentions] == [name]


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("container: /mnt/images/app+1.sqsh", "local file"),
        ("container: latest", "alias"),
        ("web: {build: ., image: app:1}", "builds it"),
        ("build: {artifacts: [{image: r.example/app}]}", "builds it"),
        ("machine: {image: 'ubuntu-2204:current'}", "virtual machine"),
        ("web: {image: 'app:1', pull_policy: never}", "never pulled"),
        ("image: ${REGISTRY}/app:1@DIGEST", "has a digest"),
        ("image: app:$TAG  # gpubake: ignore", "comment"),
        ("# gpubake: ignore\nimage: app:1", "comment"),
    ],
)
def test_what_no_registry_holds_is_exempt(text, reason):
    [found] = read("a.yaml", before(text)).found
    assert (found.kind, reason in found.reason) == ("exempt", True)


@pytest.mark.parametrize(
    ("name", "marked", "old", "new"),
    [
        ("a.yaml", "image: docker.io/library/app:«1→2@DIGEST»", "app", "app:2"),
        ("a.yaml", "image: r.example#a/b:«1→2@DIGEST»", "r.example/a/b", "r.example/a/b:2"),
        (
            "a.yaml",
            "image: docker://«r.example#a/b:1→s.example#c:2@DIGEST»",
            "r.example/a/b",
            "s.example/c:2",
        ),
        ("a.yaml", f"image: docker://r.example#a/b:«{OLD}→DIGEST»", "r.example/a/b", "r.example/a/b:2"),
        ("a.yaml", f"image: app«@{OLD}→:2@DIGEST»", "app", "app:2"),
        ("a.yaml", "image: «app→own»:${TAG:-«1→2@DIGEST»}", "app", "own:2"),
        ("a.yaml", "data:\n  a.yaml: |\n    image: app:«1→2@DIGEST»\n", "app", "app:2"),
        ("a.yaml", "j: {image: {name: 'app:«1→2@DIGEST»'}, script: [x]}", "app", "app:2"),
        ("values.yaml", f"image: {{repository: app, tag: «v1@{OLD}→2@DIGEST»}}", "app:v1", "app:2"),
        (
            "values.yaml",
            "v: &t v1\na: {image: app, tag: «*t→2@DIGEST»}\nb: {image: b, tag: *t}",
            "app",
            "app:2",
        ),
        ("task.yaml", "resources: {image_id: 'docker:«app:1→own:2@DIGEST»'}", "app", "own:2"),
        ("values.yaml", "image: {repository: app, tag: '«→2@DIGEST»'}", "app", "app:2"),
        ("values.yaml", f'image: {{repo: a, tag: «v1→"2.0"», digest: «{OLD}→DIGEST»}}', "a", "a:2.0"),
        ("values.yaml", f"image: {{repo: a, tag: v«1→2», sha: «{'f' * 64}→{'ab' * 32}»}}", "a", "a:v2"),
        ("values.yaml", f"a: {{repository: team, image: a, version: «{OLD}→DIGEST»}}", "team/a", "team/a:2"),
        (
            "values.yaml",
            "image: {registry: «docker.io→r.example», repository: «team/a→x/y/z», tag: v«1→2@DIGEST»}",
            "team/a",
            "r.example/x/y/z:v2",
        ),
        (
            "kustomization.yaml",
            "images:\n- name: app«→\n  newName: r.example/b»\n  newTag: «v1→v2\n  digest: DIGEST»\n",
            "app",
            "r.example/b:v2",
        ),
        (
            "kustomization.yaml",
            'images:\n- name: a\n  newName: b«→\n  newTag: "2"\n  digest: DIGEST»\n',
            "b",
            "b:2",
        ),
        ("Dockerfile", "ARG R=«a.io→b.io» V=«1→2@DIGEST»\nFROM $R/app:v$V", "a.io/app", "b.io/app:v2"),
        ("Dockerfile", "FROM scratch\nONBUILD COPY --from=a:«1→2@DIGEST» / /", "a", "a:2"),
        ("job.sh", "#SBATCH --container-image «a.io→b.io»\\#«a:1→b:2@DIGEST»", "a.io/a", "b.io/b:2"),
    ],
)
def test_a_bump_keeps_the_spelling(name, marked, old, new):
    assert_bumps(name, marked, old, new)


@pytest.mark.parametrize(
    ("name", "text", "new"),
    [
        ("Dockerfile", "ARG V=1\nFROM app:v$V", "app:nightly"),
        ("Dockerfile", "ARG V=1\nFROM app:$V\nFROM other:$V", "app:2"),
        ("values.yaml", "global: {tag: v1}\na: {image: app}", "app:2"),
        ("values.yaml", "a: {image: app, tag: &t v1}\nb: {image: other, tag: *t}", "app:2"),
        ("values.yaml", "image: {repository: app, tag: v1}", f"app@{OLD}"),
    ],
)
def test_a_bump_that_would_change_something_else_is_refused(name, text, new):
    file = read(name, text)
    moves = plan_moves([file], Reference.parse(new), Reference.parse("app"), lambda _: [])
    wanted, obstacles = plan_bump(file, moves)
    assert (len(wanted), len(obstacles)) == (0, 1)
