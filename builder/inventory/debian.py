"""What dpkg has installed in a Tree."""

import re
from collections.abc import Iterator

from builder.images.tree import Tree

_DATABASE = "/var/lib/dpkg"


def debian_records(tree: Tree) -> Iterator[dict[str, str]]:
    """Yields each installed package's fields in dpkg's status file."""
    for stanza in (tree.text(f"{_DATABASE}/status") or "").split("\n\n"):
        fields = dict(re.findall(r"(?m)^([\w-]+): (.*)$", stanza))
        if {"Package", "Version"} <= fields.keys() and fields.get("Status", "").endswith(" installed"):
            yield fields


def debian_packages(tree: Tree) -> dict[str, str]:
    return {fields["Package"]: fields["Version"] for fields in debian_records(tree)}


def provided_packages(tree: Tree) -> set[str]:
    """Returns the virtual packages, which apt also accepts as names."""
    lists = re.findall(r"(?m)^Provides: (.*)$", tree.text(f"{_DATABASE}/status") or "")
    return {entry.split()[0] for each in lists for entry in each.split(",") if entry.strip()}


def debian_owners(tree: Tree) -> dict[str, str]:
    """The package that owns each file, by the file's real path."""
    owners = {}
    for listing in tree.glob(f"{_DATABASE}/info/*.list"):
        package = listing.rpartition("/")[2].removesuffix(".list").partition(":")[0]
        for path in (tree.text(listing) or "").splitlines():
            if (found := tree.find(path, follow=False)) and found[1].kind == "file":
                owners[found[0]] = package
    return owners
