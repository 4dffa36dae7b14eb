import json
from pathlib import Path

import pytest
from cyclonedx.schema import SchemaVersion
from cyclonedx.validation.json import JsonStrictValidator

from builder.inventory.opening import open_subject
from builder.registry.reference import Reference
from builder.release.contents import image_contents, lock_contents
from builder.release.licenses import debian_licenses, wheel_licenses
from builder.release.sbom import sbom
from builder.spec.lock import Lock, LockedFile, LockedPackage, LockedRuntime
from builder.spec.project import Project
from builder.spec.select import Choice, select_target
from tests.helpers.subjects import image, package


def file(name, version):
    fixed = {"index": "pypi", "sha256": "ab" * 32, "size": 1}
    return {"name": name, "version": version, "filename": f"{name}.whl", **fixed}


LOCK = Lock(
    inputs="0" * 64,
    target=select_target(Project(Path(__file__).parents[2]).spec, Choice(arch="arm64")),
    packages=(
        LockedPackage(**file("app", "1.0"), why=("stack: app",)),
        LockedPackage(**file("kernel", "2+cu130"), cuda=13, why=("app[gpu]: kernel>=2", "kernel[x]: kernel")),
    ),
    build_packages=(LockedPackage(**file("compiler", "1")),),
    private_runtimes=(
        LockedRuntime(
            package="kernel",
            library="lib.so",
            member="a/lib.so",
            rule="r",
            donor=LockedFile(**file("donor", "12")),
        ),
    ),
)


APACHE = "Apache License\n   Version 2.0, January 2004\n" + "terms " * 50
BSD = "Redistribution and use in source and binary forms are permitted. {}This software is provided as it is."
PROPRIETARY = "Other/Proprietary License"
STATUS = """\
Package: libc6
Status: install ok installed
Architecture: arm64
Source: glibc
Version: 2.36-9

Package: g++
Status: install ok installed
Architecture: arm64
Source: gcc-defaults (1.203)
Version: 4:12.2

Package: gone
Status: deinstall ok config-files
Version: 1
"""


@pytest.fixture
def contents(tmp_path):
    files = {
        **package("app", "1.0", {"app-1.0.dist-info/licenses/LICENSE": APACHE}),
        **package("added-by-a-step", "3"),
        "/usr/lib/os-release": 'ID=debian\nVERSION_ID="12"\n',
        "/var/lib/dpkg/status": STATUS,
        "/usr/share/doc/libc6/copyright": "Format: x\n\nLicense: LGPL-2.1+\n\nLicense: Carnegie\n",
        "/usr/share/doc/g++/copyright": "Format: x\n\nLicense: GPL-2+ or Expat\n",
    }
    with open_subject(str(image(tmp_path, files))) as subject:
        return image_contents(subject)


def test_it_is_valid_complete_and_always_the_same(contents):
    arguments = (LOCK, (), contents, Reference.parse(f"r.example/a@sha256:{'1' * 64}"))
    text = sbom(*arguments)
    assert JsonStrictValidator(SchemaVersion.V1_6).validate_str(text) is None
    assert text == sbom(*arguments)
    data = json.loads(text)
    components = {each["name"]: each for each in data["components"]}
    assert sorted(components) == ["added-by-a-step", "app", "debian", "donor", "g++", "kernel", "libc6"]
    assert (
        components["libc6"]["purl"]
        == "pkg:deb/debian/libc6@2.36-9?arch=arm64&distro=debian-12&upstream=glibc"
    )
    assert components["g++"]["purl"].endswith("upstream=gcc-defaults%401.203")
    assert components["g++"]["licenses"] == [{"expression": "GPL-2.0-or-later OR MIT"}]
    assert components["app"]["licenses"] == [{"license": {"id": "Apache-2.0"}}]
    assert sorted(str(each["license"]) for each in components["libc6"]["licenses"]) == [
        "{'id': 'LGPL-2.1-or-later'}",
        "{'name': 'Carnegie'}",
    ]
    assert components["kernel"]["hashes"] == [{"alg": "SHA-256", "content": "ab" * 32}]
    needs = {each["ref"]: each.get("dependsOn") for each in data["dependencies"]}
    assert needs[components["app"]["bom-ref"]] == [components["kernel"]["bom-ref"]]
    assert needs[components["kernel"]["bom-ref"]] == [components["donor"]["bom-ref"]]
    assert data["serialNumber"] != json.loads(sbom(LOCK, (), lock_contents(LOCK)))["serialNumber"]


@pytest.mark.parametrize(
    ("metadata", "text", "expected"),
    [
        ("License-Expression: mit OR apache-2.0\nLicense: BSD", "", ["MIT OR Apache-2.0"]),
        ("License: Apache License, Version 2.0", "", ["Apache-2.0"]),
        ("License: BSD 3-Clause License", "", ["BSD-3-Clause"]),
        ("License: UNKNOWN\nClassifier: License :: OSI Approved :: ISC License (ISCL)", "", ["ISC"]),
        ("Classifier: License :: GNU General Public License v3 or later (GPLv3+)", "", ["GPL-3.0-or-later"]),
        ("License: BSD", "", ["BSD"]),
        ("License: BSD", BSD.format(""), ["BSD-2-Clause"]),
        ("License: BSD", BSD.format("Do not endorse or promote. "), ["BSD-3-Clause"]),
        ("License: " + APACHE.replace("\n", "\n "), "", ["Apache-2.0"]),
        ("License: LicenseRef-Own", APACHE, ["LicenseRef-Own"]),
        ("License: Non-commercial use only", APACHE, ["Non-commercial use only"]),
        (f"Classifier: License :: {PROPRIETARY}", APACHE, [PROPRIETARY]),
        (f"License: {'proprietary ' * 20}\nClassifier: License :: {PROPRIETARY}", "", [PROPRIETARY]),
        ("License: BSD, Public Domain", BSD.format(""), ["BSD, Public Domain"]),
        ("License: MIT (modified)", "", ["MIT (modified)"]),
        ("", "All rights reserved", ["See LICENSE"]),
        ("License: UNKNOWN", "", []),
    ],
)
def test_a_wheels_licence(metadata, text, expected):
    assert (
        list(wheel_licenses(f"Name: a\n{metadata}\n\nLicense: GPL", {"LICENSE": text} if text else {}))
        == expected
    )


def test_a_debian_licence_in_free_text():
    assert debian_licenses("See /usr/share/common-licenses/Apache-2.0.", "c") == ("Apache-2.0",)
    assert debian_licenses("Share and enjoy", "c") == ("See c",)


def test_a_lock_gets_its_licences_from_the_index_or_says_so(project, index, monkeypatch, tmp_path):
    monkeypatch.setenv("GPUBAKE_CACHE_DIR", str(tmp_path / "cache"))
    index.add("app", "1", files={"app-1.dist-info/LICENSE.txt": APACHE})
    project.lock()
    index.intercept = lambda request: request.answer(503)
    assert "1 licences were not read" in project.run("export", "--format", "cyclonedx").stderr
    index.intercept = None
    [app] = json.loads(project.run("export", "--format", "cyclonedx").stdout)["components"]
    assert app["licenses"] == [{"license": {"id": "Apache-2.0"}}]
