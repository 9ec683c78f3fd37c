"""Gives the wheel the shared libraries that its binaries need, and finds the tag that is then true of it.

The reading of binaries and the manylinux and musllinux policies are auditwheel's. Its `repair` is not used, because it
never carries the C++ library. conda's Node comes with a newer one than the system's, so `repair` would make a wheel
that the machine that built it cannot install.
"""

import shutil
import subprocess
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from auditwheel.elfutils import elf_file_filter, elf_find_versioned_symbols
from auditwheel.lddtree import DynamicExecutable, ldd
from auditwheel.libc import Libc
from auditwheel.policy import WheelPolicies

from .problems import BuildError

# How the names of the C library and its loader begin. They are always the system's.
C_LIBRARY = ("ld-linux", "ld64.so", "ld-musl-", "libc.musl-", "libc.so")


@dataclass(frozen=True)
class Needs:
    libraries: dict[str, Path]
    """Those that the wheel must carry, by soname."""
    machine: str
    tag: str
    """The oldest kind of system that runs the binaries with those libraries."""
    problem: str | None = None
    """Why the tag is plain `linux`, which promises only the machine that built it."""


def _read(binary: Path, root: Path) -> DynamicExecutable:
    if root == Path("/"):
        return ldd(binary)
    folders = [*root.glob("usr/lib/*-linux-*"), *root.glob("lib/*-linux-*"), root / "usr/lib", root / "lib"]
    return ldd(binary, ldpaths={"conf": [str(each) for each in folders], "env": [], "interp": []})


def find_needs(node: Path, addon: Path, root: Path) -> Needs:
    """`node` is at its original place, since it may find its libraries from there."""
    trees = [_read(node, root), _read(addon, root)]
    architecture, loader = trees[0].platform.baseline_architecture, trees[0].interpreter
    machine = str(architecture.value)
    local = f"linux_{machine}"
    if loader is None or not loader.startswith(("/lib/", "/lib64/")):
        return Needs({}, machine, local, f"{node} does not use the system's loader")
    policies = WheelPolicies(libc=trees[0].libc or Libc.GLIBC, arch=architecture)
    own_folders = {Path(each).resolve() for each in trees[0].rpath + trees[0].runpath}
    own_folders -= {(root / each).resolve() for each in ("lib", "lib64", "usr/lib", "usr/lib64")}

    carried: dict[str, Path] = {}
    assumed: set[str] = set()
    # Node's come first, as they do at run time.
    for library in (each for tree in trees for each in tree.libraries.values()):
        name, path = library.soname, library.realpath
        if name.startswith(C_LIBRARY) or name in carried or name in assumed:
            continue
        if name in policies.lowest.whitelist and (path is None or path.resolve().parent not in own_folders):
            assumed.add(name)
        elif path is None:
            raise BuildError(f"{node} or the addon needs the library {name}, which was not found")
        else:
            carried[name] = path.resolve()

    if any(tree.platform.extended_architecture for tree in trees):
        return Needs(carried, machine, local, f"its binaries need more than the base instructions of {machine}")
    versions: dict[str, set[str]] = defaultdict(set)
    for _, elf in elf_file_filter([node, addon, *carried.values()]):
        for name, version in elf_find_versioned_symbols(elf):
            if name not in carried:
                versions[name].add(version)
    # auditwheel ranks a policy higher the more systems meet it.
    with_libraries = max(each for each in policies if each == policies.linux or assumed <= each.whitelist)
    policy = min(policies.versioned_symbols_policy(versions), with_libraries)
    if policy == policies.linux:
        return Needs(carried, machine, local, "its binaries need newer libraries than any policy that auditwheel knows")
    return Needs(carried, machine, policy.name)


def carry_libraries(libraries: dict[str, Path], node: Path) -> None:
    """Copies them to lib/ beside the bin/ that has `node`. The addon finds them there through Node's search path."""
    if not libraries:
        return
    (folder := node.parent.parent / "lib").mkdir()
    for name, path in libraries.items():
        shutil.copyfile(path, folder / name)
    for binary in (node, *folder.iterdir()):
        # Unlike a RUNPATH, an RPATH comes before the user's LD_LIBRARY_PATH, which may have other builds of them.
        if subprocess.run(["patchelf", "--force-rpath", "--set-rpath", "$ORIGIN/../lib", binary]).returncode != 0:
            raise BuildError(f"patchelf could not set where {binary.name} finds its libraries")
