import contextlib
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from builder.binary.elf import fingerprint, read_elf
from builder.binary.excerpts import NotKept, read_passing_elf
from builder.binary.fatbin import START, in_order, read_fatbins, runs_on
from builder.binary.ldcache import read_ld_cache
from builder.binary.reader import ByteReader, Malformed
from tests.helpers.subjects import (
    ARCH,
    OTHER_ARCH,
    fatbin,
    for_other_cpu,
    install_real,
    kernel_library,
    large_library,
)
from tests.helpers.wheels import shared_library

LDCONFIG = shutil.which("ldconfig") or "/sbin/ldconfig"


def output(*command):
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def read(data):
    return read_elf(ByteReader.of(data))


def system_library(name):
    return Path(re.search(rf"\t{re.escape(name)} .*64.* => (\S+)", output(LDCONFIG, "-p"))[1])


def assert_agrees_with_readelf(path):
    elf = read(path.read_bytes())
    dynamic = output("readelf", "-dW", path)
    assert list(elf.needed) == re.findall(r"\(NEEDED\).*\[(.*)\]", dynamic)
    assert [elf.soname] == (re.findall(r"\(SONAME\).*\[(.*)\]", dynamic) or [None])
    assert ":".join(elf.rpath) == "".join(re.findall(r"\(RPATH\).*\[(.*)\]", dynamic))
    assert ":".join(elf.runpath) == "".join(re.findall(r"\(RUNPATH\).*\[(.*)\]", dynamic))
    row = r"(?m)^ *\d+: \w+ +\w+ \w+ +(\w+) +\w+(?: +\[.*?\])? +(\w+) ([^@\s]+)"
    symbols = re.findall(
        row, output("readelf", "--dyn-syms", "-W", path).replace("<OS specific>: 10", "UNIQUE")
    )
    undefined = {name for bind, section, name in symbols if section == "UND" and bind == "GLOBAL"}
    assert {name for names in elf.imports.values() for name in names} == undefined
    defined = {name for bind, section, name in symbols if section != "UND" and bind != "LOCAL"}
    assert elf.exported() == set(map(fingerprint, defined))
    versions = output("readelf", "-VW", path)
    assert list(elf.versions) == re.findall(r"Cnt: \d+ +Name: (\S+)", versions)
    needs = re.findall(r"Name: (\S+) +Flags: none", versions)
    assert sorted(name for names in elf.versions_needed.values() for name in names) == sorted(needs)


@pytest.mark.parametrize("name", ["libc.so.6", "libm.so.6", "libstdc++.so.6", "python"])
def test_system_files_read_as_readelf_reads_them(name):
    assert_agrees_with_readelf(Path(sys.executable) if name == "python" else system_library(name))


@pytest.mark.parametrize("tags", ["enable", "disable"])
def test_search_paths_read_as_readelf_reads_them(tmp_path, tags):
    flags = ("-Wl,-rpath,$ORIGIN/../lib:/opt/x", f"-Wl,--{tags}-new-dtags")
    (tmp_path / "a.so").write_bytes(shared_library("liba.so.1", ("libb.so.2",), flags=flags))
    assert_agrees_with_readelf(tmp_path / "a.so")


@pytest.mark.real_wheels
def test_real_fatbins_read_as_cuobjdump_reads_them(tmp_path):
    install_real(tmp_path, "nvidia-cuda-cuobjdump", "nvidia-nvjpeg==13.0.1.86", "nvidia-cufile==1.15.1.6")
    root = tmp_path / "nvidia/cu13"
    for library in (root / "lib/libnvjpeg.so.13", root / "lib/libcufile.so.0"):
        assert_agrees_with_readelf(library)
        listed = output(root / "bin/cuobjdump", "--list-elf", "--list-ptx", library)
        found = re.findall(r"\.sm_(\w+)\.(cubin|ptx)", listed)
        expected = {f"{'sm' if kind == 'cubin' else 'compute'}_{sm}" for sm, kind in found}
        assert set(read(library.read_bytes()).gpu_code) == expected != set()


def test_other_files_are_no_elf():
    library = shared_library()
    cubin = library[:18] + (190).to_bytes(2, "little") + library[20:]
    assert [read(data) for data in (b"", b"\x7fELF", b"#!/bin/sh\n" * 9, cubin)] == [None] * 4
    assert (read(library).machine, read(for_other_cpu(library)).machine) == (ARCH, OTHER_ARCH)


def test_a_file_without_sections_still_shows_what_it_needs():
    library = shared_library("liba.so", ("libb.so",))
    elf = read(library[: int.from_bytes(library[40:48], "little")])
    assert (elf.needed, elf.exports, elf.damage) == (("libb.so",), None, None)


def test_a_file_cut_inside_a_segment_is_damaged():
    assert read(shared_library()[:2000]).damage == "it is cut short"


def test_fatbins_follow_each_other_with_padding():
    data = fatbin("sm_90a", "compute_120") + bytes(24) + fatbin("sm_100f", "sm_80")
    assert in_order(read_fatbins(ByteReader.of(data), 0, len(data))) == [
        "sm_80",
        "sm_90a",
        "sm_100f",
        "compute_120",
    ]
    assert read(kernel_library("sm_103a")).gpu_code == ("sm_103a",)


@pytest.mark.parametrize(
    ("code", "sms"),
    [
        ("sm_100a", [100]),
        ("sm_100f", [100, 103]),
        ("sm_100", [100, 103]),
        ("sm_103", [103]),
        ("compute_100", [100, 103, 120]),
        ("compute_100a", [100]),
        ("compute_100f", [100, 103]),
    ],
)
def test_which_gpus_run_which_code(code, sms):
    assert [sm for sm in (90, 100, 103, 120) if runs_on([code], sm)] == sms


def test_the_loader_cache_reads_as_ldconfig_prints_it():
    printed = re.findall(r"\t(\S+) \((?![^)]*hwcap)[^)]*\) => (\S+)", output(LDCONFIG, "-p"))
    cache = read_ld_cache(Path("/etc/ld.so.cache").read_bytes())
    assert sorted((name, path) for name, paths in cache.items() for path in paths) == sorted(printed) != []


@st.composite
def damaged(draw, original):
    """Most of these files is zeros, so the edits go next to bytes that mean something."""
    data = bytearray(original())
    places = st.sampled_from([number for number, byte in enumerate(data) if byte])
    edits = st.binary(min_size=1, max_size=8) | st.sampled_from([b"\xff" * 8, bytes(8), b"\xff\xff\xff\x7f"])
    for place, edit in draw(st.lists(st.tuples(places, edits), max_size=6)):
        data[place : place + len(edit)] = edit
    return bytes(data[: draw(st.none() | st.integers(0, len(data)))])


@settings(max_examples=300)
@given(
    damaged(lambda: kernel_library("sm_90", "compute_100", soname="liba.so", needed=("libb.so",)))
    | damaged(lambda: shared_library(source="int puts(char *); int f() { puts(0); }", flags=("-lc",)))
)
def test_no_damage_makes_the_elf_reader_raise(data):
    elf = read(data)
    assert elf is None or elf.damage or len(elf.exported()) <= len(data)


def passing(data, step):
    return read_passing_elf((memoryview(data)[at : at + step] for at in range(0, len(data), step)), len(data))


@settings(max_examples=300)
@given(damaged(lambda: kernel_library("sm_90", "compute_100", needed=("libb.so",))), st.integers(16, 9000))
def test_a_passing_file_reads_as_a_whole_one_or_says_that_it_cannot(data, step):
    with contextlib.suppress(NotKept):
        assert passing(data, step) == read(data)


@pytest.mark.parametrize("flags", [(), ("-Wl,-z,noseparate-code",)])
@pytest.mark.parametrize("decoy", [b"", START, START + bytes(8), START + b"\xff" * 8, fatbin("sm_75")])
def test_gpu_code_deep_inside_a_passing_file_is_found(tmp_path, flags, decoy):
    data = large_library(tmp_path, fatbin("sm_90a") + bytes(8) + fatbin("compute_120"), decoy, flags)
    assert passing(data, 2**16) == read(data)
    assert read(data).gpu_code == ("compute_120", "sm_90a")


def test_a_passing_file_may_end_like_a_fatbin():
    data = kernel_library("sm_90") + START
    assert passing(data, len(data)) == read(data)


@settings(max_examples=100)
@given(damaged(lambda: fatbin("sm_90", "sm_100a") + fatbin("compute_120")))
def test_a_damaged_fatbin_is_read_or_refused(data):
    try:
        codes = read_fatbins(ByteReader.of(data), 0, len(data))
    except Malformed:
        return
    assert all(re.fullmatch(r"(sm|compute)_\d+[af]?", code) for code in codes)


@settings(max_examples=50)
@given(damaged(lambda: Path("/etc/ld.so.cache").read_bytes()[:40_000]))
def test_a_damaged_loader_cache_is_read_or_ignored(data):
    assert all(read_ld_cache(data).values())
