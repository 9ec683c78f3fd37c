"""Turns the wheel of the Python client into one that also carries the command."""

import configparser
import json
import zipfile
from pathlib import Path

from packaging.tags import platform_tags
from wheel.wheelfile import WheelFile

from .binaries import carry_libraries, find_needs
from .command import ADDON, NODE, build_command, lay_out
from .licences import folder_for, library_licence, node_licence
from .problems import BuildError, warn
from .toolchain import Node, Toolchain, run_node

PACKAGE = "_tensorswap_command"
# The bytecode is stored now, since the user who runs the command often cannot write to site-packages.
LOAD_AND_STORE = f"""const folder = process.argv[1]
require(folder + '/{ADDON}')
require(folder + '/bin/bundle.js').storeBytecode()"""


def _add_licences(info: Path, built: Path, node: Node, libraries: dict[str, Path]) -> list[str]:
    """Returns a problem for each binary whose licence was not found."""
    found = [("node", node.path, node_licence(node.path, node.root))]
    found += [(name, path, library_licence(path, node.root)) for name, path in sorted(libraries.items())]
    texts = {"third-party/npm-packages.txt": (built / "dist/command/THIRD-PARTY.txt").read_text("utf-8")}
    texts |= {f"third-party/{name}.txt": text for name, _, text in found if text}
    (info / "licenses/third-party").mkdir()
    for name, text in texts.items():
        (info / "licenses" / name).write_text(text, "utf-8")
    ours = "License-File: LICENSE\n"
    listed = ours + "".join(f"License-File: {name}\n" for name in texts)
    (info / "METADATA").write_text((info / "METADATA").read_text("utf-8").replace(ours, listed, 1), "utf-8")
    return [
        f"the licence of {path} was not found (put it in {folder_for(path)})" for _, path, text in found if not text
    ]


def _add_script(info: Path) -> None:
    """Only this kind of wheel has one. In any other it would hide the `tensorswap` that the client needs."""
    entries = configparser.ConfigParser(delimiters="=", interpolation=None)
    entries.optionxform = str  # type: ignore[assignment,method-assign]
    entries.read(info / "entry_points.txt")
    entries.read_dict({"console_scripts": {"tensorswap": f"{PACKAGE}:main"}})
    with open(info / "entry_points.txt", "w") as file:
        entries.write(file)


def add_command(client: Path, checkout: Path, toolchain: Toolchain, work: Path, out: Path) -> str:
    """Writes the wheel into `out`, and returns its name."""
    project, version, *_ = client.name.split("-")
    if version != (other := json.loads((checkout / "package.json").read_text("utf-8"))["version"]):
        raise BuildError(f"pyproject.toml has the version {version} and package.json has {other}; make them the same")
    node, built, tree = toolchain.carried, work / "command", work / "wheel"
    package, info = tree / PACKAGE, tree / f"{project}-{version}.dist-info"
    build_command(checkout, toolchain, built)
    with zipfile.ZipFile(client) as archive:
        archive.extractall(tree)
    lay_out(built, node.path, package)
    needs = find_needs(node.path, package / ADDON, node.root)
    carry_libraries(needs.libraries, package / NODE)
    run_node(*node.emulator, package / NODE, "-e", LOAD_AND_STORE, package)
    _add_script(info)

    problems = _add_licences(info, built, node, needs.libraries)
    if node.outside_files:
        problems.append(f"{node.path} starts only where these files are: {', '.join(node.outside_files)}")
    if needs.problem:
        problems.append(needs.problem)
    elif not node.emulator and needs.tag not in platform_tags():
        # Its C++ library may be newer than is usual for its C library.
        problems.append(f"the binaries run here, but need {needs.tag}, which an installer here would refuse")
    tag = f"py3-none-{f'linux_{needs.machine}' if problems else needs.tag}"
    for problem in problems:
        warn(f"this wheel is tagged {tag}, and is not one to pass on: {problem}")
    described = (info / "WHEEL").read_text().replace("py3-none-any", tag)
    (info / "WHEEL").write_text(described.replace("Root-Is-Purelib: true", "Root-Is-Purelib: false"))

    name = f"{project}-{version}-{tag}.whl"
    out.mkdir(parents=True, exist_ok=True)
    try:
        with WheelFile(out / name, "w") as wheel:
            wheel.write_files(str(tree))
    except BaseException:
        (out / name).unlink(missing_ok=True)
        raise
    return name
