import pytest

from builder.errors import BadInput
from builder.spec.project import Project
from builder.spec.select import Choice, select_target

RULE = '# A comment.\n\n[[rules]]\nid = "one"\nreason = "r"\n'


def message(project, text, name="rules.toml"):
    project.write(name, text)
    with pytest.raises(BadInput) as raised:
        _ = Project(project.root).spec
    return str(raised.value)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (RULE + 'pinn = "a==1"', "rules.toml:6: unknown key rules.pinn; did you mean pin?"),
        (
            RULE + 'pin = "a"\nwhen = { gpus = "gb200" }',
            "rules.toml:7: unknown key rules.when.gpus; did you mean gpu?",
        ),
        (RULE + 'pin = "a"\n[rules.when]\ncuda = 13.10', "rules.toml:8: rules.when.cuda is a number"),
        (RULE + 'pin = "a"\nwhen = { cuda = 13.10 }', 'quote it: "13.10"'),
        (RULE + 'pin = "a"\nwhen = { release = 0.5.22 }', 'quote the version: "0.5.22"'),
        (
            RULE + 'pin = "a"\nwhen = { gpu = "gb2000" }',
            "rules.toml:7: unknown GPU gb2000; did you mean gb200?",
        ),
        (RULE + 'pin = [\n  "a==1",\n  "b=1",\n]', "rules.toml:8: rules.pin: 'b=1' is not a requirement"),
        (RULE, "rules.toml:3: rules: a rule needs one of: pin, forbid"),
        (
            RULE + 'pin = "a"\n' + RULE + 'pin = "b"',
            "rules.toml:9: rules.one is already declared at constraints/rules.toml:3",
        ),
        ('[[rules]]\nid = "one"\npin = "a"', "rules.toml:1: rules.reason is missing"),
        ('\n[[rule]]\nid = "one"', "rules.toml:2: unknown key rule; did you mean rules?"),
        ("[cuda.13.1]\ndriver = 580", 'quote the version: [cuda."13.1"]'),
        ("format = 2", "is in format 2"),
        (RULE + "pin = \u201ca==1\u201d", "rules.toml:6"),
        (RULE + "pin = \u201ca==1\u201d", "replace the curly quotes"),
        (RULE + 'pin =\xa0"a==1"', "replace the no-break space"),
        ("```toml" + RULE + 'pin = "a"\n```', "remove the Markdown fence"),
        ('# Rules\r[[rules]]\rid = "one"', "save it with Unix or Windows line endings"),
        (
            '[[rules]]\nid = "My rule"',
            "rules.id: 'My rule' is not a name of lower-case letters",
        ),
        (RULE + 'together = ["a==1", "b"]', "'a==1' is not a package's name, with no version"),
    ],
)
def test_a_mistake_gets_its_file_line_and_a_suggestion(project, text, expected):
    assert expected in message(project, text)


def test_a_file_counts_whatever_the_case_of_its_extension(project):
    project.write("RULES.TOML", RULE + 'pin = "a==1"')
    assert [rule.id for rule in Project(project.root).spec.rules] == ["one"]


@pytest.mark.parametrize(
    ("first", "second", "contradict"),
    [
        ('pin = "a==1"', 'pin = "A==2"', True),
        ('pin = "a>=2"', 'pin = "a<2"', True),
        ('forbid = "a<2"', 'pin = "a==1.5"', True),
        ('pin = "a==0.3.7.post2"', 'pin = "a<=0.3.7"', True),
        ('pin = "a>1"', 'pin = "a<1.0.1"', False),
        ('pin = "a==1.*"', 'forbid = "a==1.2"', False),
        ('pin = "a>=1.0"', 'forbid = "a~=1.0"', False),
        ('pin = "a===1.5"', 'pin = "a>=1"', False),
        ('pin = "a==1"', 'pin = "a==1+cu130"', False),
        ('pin = "a==1"\nwhen = { arch = "amd64" }', 'pin = "a==2"\nwhen = { arch = "arm64" }', False),
        ('pin = "a==1"\nwhen = { arch = "amd64" }', 'pin = "a==2"\nwhen = { gpu = "gb200" }', False),
        ('pin = "a==1"\nwhen = { cuda = "==13.*" }', 'pin = "a==2"\nwhen = { cuda = "<13" }', False),
        ('pin = "a==1"\nwhen = { cuda = "==13.*" }', 'pin = "a==2"\nwhen = { arch = "arm64" }', True),
        ('override = { with = "a==1" }', 'override = { with = "a==2" }', True),
        ('override = { with = "a==1" }', 'forbid = "a"', True),
        ('override = { of = "x", with = "a==1" }', 'override = { of = "y", with = "a==2" }', False),
    ],
)
def test_contradictory_rules(project, first, second, contradict):
    project.rule("first", first)
    project.rule("second", second)
    if not contradict:
        assert len(Project(project.root).spec.rules) == 2
        return
    text = message(project, "")
    assert all(
        part in text for part in ("contradictory", "first.toml:1", "second.toml:1", "narrow the `when`")
    )


def test_files_as_windows_and_editors_save_them(project):
    text = RULE + 'pin = "a==1"  \n'
    path = project.write("rules.toml", text)
    expected = Project(project.root).spec.rules
    path.write_text(text, encoding="utf-8-sig", newline="\r\n")
    path.with_name("._rules.toml").write_bytes(b"\0\5\26\7\xff")
    spec = Project(project.root).spec
    assert (spec.rules, spec.where(spec.rules[0])) == (expected, "constraints/rules.toml:3")
    path.write_text(text, encoding="utf-16")
    assert Project(project.root).spec.rules == expected
    path.write_text(text + "# café", encoding="cp1252")
    assert "save it as UTF-8" in message(project, "", "empty.toml")


def test_a_huge_file_is_refused(project):
    assert "limit of 16 MiB" in message(project, "#" * 17 * 2**20)


@pytest.mark.parametrize("arch", ["arm64", "aarch64", "linux/arm64", "linux/arm64/v8", " ARM64 "])
@pytest.mark.parametrize("cuda", ["13", "13.0", "13.0.3", "cu130", "cu13"])
def test_spellings_of_one_target(tmp_path, arch, cuda):
    target = select_target(
        Project(tmp_path).spec, Choice(arch=arch, cuda=cuda, gpu="GB200", release="v0.5.22")
    )
    assert target.name == "v0.5.22-cu130-gb200-arm64"


@pytest.mark.parametrize(("typed", "gpu"), [(None, "gb200"), ("", "gb200"), ("  ", None), ("None", None)])
def test_only_a_gpu_that_is_left_out_is_the_default(tmp_path, typed, gpu):
    assert select_target(Project(tmp_path).spec, Choice(arch="arm64", gpu=typed)).gpu == gpu


@pytest.mark.parametrize(
    ("choice", "expected"),
    [
        (Choice(arch="ppc64le"), "use amd64 or arm64"),
        (Choice(cuda="11.8"), "use one of: 12.8, 12.9, 13.0"),
        (Choice(arch="amd64", gpu="gb200"), "gb200 comes with arm64 hosts"),
        (Choice(gpu="gb300", cuda="12.8"), "gb300 needs CUDA 12.9 or later"),
        (Choice(features=("nixel",)), "did you mean nixl?"),
        (Choice(without_rules=("gb200-moon",)), "did you mean gb200-mooncake?"),
        (Choice(base="cuda12.9", cuda="13.0"), "brings CUDA 12.9"),
        (Choice(base="localhost/mine:1"), "is not declared"),
        (Choice(release="latest"), "is not a version"),
    ],
)
def test_a_target_that_cannot_be(tmp_path, choice, expected):
    with pytest.raises(BadInput) as raised:
        select_target(Project(tmp_path).spec, choice)
    assert expected in str(raised.value)
