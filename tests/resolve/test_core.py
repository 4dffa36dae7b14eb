import pytest


@pytest.fixture
def app(project, index):
    requires = ["torch; extra == 'srt'", "lib; extra == 'docs'", 'Torch>0; extra == "gpu"']
    index.add("app", "1", requires=requires)
    index.add("torch", "1")
    project.declare(more='core = "torch"')
    return project


def test_a_lock_without_the_core_is_refused_and_the_extra_is_named(app):
    refusal = app.refusal()
    assert "nothing requires torch" in refusal
    assert "app 1 asks for it only in an extra: srt, gpu\n" in refusal
    assert "--require 'app[srt]'" in refusal
    assert not list(app.root.rglob("locks/*"))
    assert "torch" in app.versions("--require", "app[srt]")


def test_a_dropped_or_build_only_package_does_not_count(app, index):
    (index.folder / "ext-1.tar.gz").write_bytes(b"source")
    app.declare(["app[srt]", "ext"], 'core = "torch"')
    app.rule(
        "less",
        'drop = { dependency = "torch" }',
        'build = { package = "ext", requires = [], build-requires = "torch" }',
    )
    assert "nothing requires torch" in app.refusal()


def test_a_variant_counts(app):
    app.declare(["app[srt]"], 'core = "tensors"\n[variants]\ntensors = ["torch", "jax"]')
    assert "torch" in app.versions()


@pytest.mark.parametrize(("root", "status"), [("app", 1), ("app[srt]", 0)])
def test_a_stored_lock_is_stale_only_if_it_lacks_the_core(app, root, status):
    app.declare([root])
    app.lock()
    app.declare([root], 'core = "torch"')
    assert app.run("lock", "--check").exit_code == status
