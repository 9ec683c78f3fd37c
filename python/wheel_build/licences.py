"""Finds the licence of a Node or of a shared library, wherever its installer has put it."""

import json
import re
from functools import cache
from pathlib import Path


def _texts(paths: list[Path]) -> str:
    return "\n\n".join(path.read_text("utf-8", "replace") for path in sorted(paths) if path.is_file())


@cache
def _conda_packages(prefix: Path) -> list[tuple[set[str], str]]:
    """The files and the licence of each. conda leaves most licences in its cache of packages, which may be gone."""
    packages = []
    for record in prefix.glob("conda-meta/*.json"):
        package = json.loads(record.read_text("utf-8"))
        cached, files = package.get("extracted_package_dir"), package.get("files", [])
        installed = [prefix / name for name in files if re.match(r"share/(licenses/|.*/LICENSE$)", name)]
        texts = _texts(installed + (list(Path(cached, "info/licenses").rglob("*")) if cached else []))
        # SQLite, which is in the public domain, has no text even in the cache.
        if texts or (cached and Path(cached, "info").is_dir()):
            heading = f"{package['name']} {package['version']} ({package.get('license')})"
            packages.append((set(files), f"{heading}\n\n{texts}"))
    return packages


def _from_conda(binary: Path) -> str:
    prefix = binary.parent.parent
    name = str(binary.relative_to(prefix))
    return next((text for files, text in _conda_packages(prefix) if name in files), "")


def _from_debian(binary: Path, root: Path) -> str:
    # A package may list a file under /lib that is really under /usr/lib.
    ending = f"/{binary.parent.name}/{binary.name}\n"
    if not binary.is_relative_to(root / "usr") and not binary.is_relative_to(root / "lib"):
        return ""
    for files in root.glob("var/lib/dpkg/info/*.list"):
        if ending in files.read_text("utf-8", "replace"):
            return _texts([root / "usr/share/doc" / files.stem.partition(":")[0] / "copyright"])
    return ""


def _from_prefix(binary: Path) -> str:
    """Where Fedora, Arch and Alpine keep licences, and so where a user may put one that is missing."""
    return _texts(list(folder_for(binary).glob("*")))


def folder_for(binary: Path) -> Path:
    name = "nodejs" if binary.parent.name == "bin" else re.sub(r"(_s)?\.so.*", "", binary.name)
    prefix = next((each.parent for each in binary.parents if each.name in ("bin", "lib", "lib64")), binary.parent)
    return prefix / "share/licenses" / name


def _with_common_texts(text: str) -> str:
    """Debian's files, and conda's for GCC's libraries, only name the licences that a Debian system has a copy of."""
    names = set(re.findall(r"/usr/share/common-licenses/([\w.-]*\w)", text))
    if "GCC RUNTIME LIBRARY EXCEPTION" in text:
        names.add("GPL-3")
    return text and "\n\n".join([text, _texts([Path("/usr/share/common-licenses", name) for name in names])])


def library_licence(library: Path, root: Path) -> str:
    """Empty if none is found."""
    return _with_common_texts(_from_conda(library) or _from_debian(library, root) or _from_prefix(library))


def node_licence(node: Path, root: Path) -> str:
    """Node's own text also has the licences of all that is compiled into it. Empty if none is found."""
    prefix = node.parent.parent
    # In a prefix such as /usr/local, a file named LICENSE may be another program's.
    texts = (_texts([prefix / name]) for name in ("LICENSE", "share/doc/nodejs/LICENSE", "share/doc/node/LICENSE"))
    return next((text for text in texts if text.startswith("Node.js is licensed")), "") or library_licence(node, root)
