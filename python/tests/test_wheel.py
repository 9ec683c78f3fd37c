"""The build back end. scripts/check-install.sh has the usual build, and these are the other ways."""

import json
import os
import platform
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import zipfile
from pathlib import Path

import pytest
from peers import COMMAND, ROOT, serving, unshared

from wheel_build.binaries import carry_libraries, find_needs
from wheel_build.licences import library_licence
from wheel_build.problems import BuildError
from wheel_build.toolchain import find_toolchain

LONG = pytest.mark.skipif(not os.environ.get("LONG_TESTS"), reason="it runs in test:long")
MACHINE = platform.machine()
PIP = (sys.executable, "-m", "pip", "-q")


def run(*command, **options):
    done = subprocess.run([*map(str, command)], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def build_wheel(source, out, *settings):
    env = os.environ | {"PATH": f"/usr/lib/ccache:{os.environ['PATH']}"}
    run(*PIP, "wheel", "--no-deps", "-w", out, *(f"--config-settings={each}" for each in settings), source, env=env)
    [wheel] = out.glob("*.whl")
    return wheel


def compiled(compiler, path, source, *flags):
    path.parent.mkdir(parents=True, exist_ok=True)
    run(compiler, "-o", path, "-x", "c", "-", *flags, input=source)
    return path


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    """A repository whose one commit is the working tree."""
    folder = tmp_path_factory.mktemp("clone")
    for name in run("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT).splitlines():
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    for words in ("init -q", "add -A", "-c user.name=test -c user.email=test@localhost commit -qm Test"):
        run("git", *words.split(), cwd=folder)
    return folder


def test_names_all_that_a_build_lacks(tmp_path, monkeypatch):
    node = shutil.which("node")
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CXX", raising=False)
    with pytest.raises(
        BuildError, match=r"Node 20.19 or later, npm, a C\+\+17 compiler \(g\+\+\), make\..*\n.*client-only"
    ):
        find_toolchain(None, ROOT)
    (tmp_path / "node").symlink_to(node)
    with pytest.raises(BuildError, match=r"PATH: npm, a C\+\+17"):
        find_toolchain(None, ROOT)
    with pytest.raises(BuildError, match="absolute path of a Node"):
        find_toolchain("bin/node", ROOT)


def test_refuses_an_old_node(tmp_path):
    (tmp_path / "package.json").write_text('{"engines": {"node": ">=99.1"}}')
    with pytest.raises(BuildError, match=r"needs Node 99.1 or later, and .* is \d+\."):
        find_toolchain(None, tmp_path)


def test_carries_a_programs_own_library_and_counts_its_needs(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{sysconfig.get_path('scripts')}:{os.environ['PATH']}")
    prefix, package = tmp_path / "prefix", tmp_path / "package"
    # This call came with glibc 2.36, which is later than anything that the program itself needs.
    source = "unsigned arc4random(void); int zero(void) { return arc4random() & 0; }"
    library = compiled("gcc", prefix / "lib/libzero.so", source, "-shared", "-fPIC")
    flags = (f"-L{library.parent}", "-lzero", "-Wl,-rpath,$ORIGIN/../lib")
    program = compiled("gcc", prefix / "bin/node", "int zero(void); int main() { return zero(); }", *flags)
    needs = find_needs(program, library, Path("/"))
    assert (needs.libraries, needs.tag) == ({"libzero.so": library}, f"manylinux_2_36_{MACHINE}")

    assert library_licence(library, Path("/")) == ""
    (prefix / "share/licenses/libzero").mkdir(parents=True)
    (prefix / "share/licenses/libzero/COPYING").write_text("Zero's terms")
    assert library_licence(library, Path("/")).strip() == "Zero's terms"

    shutil.copytree(prefix / "bin", package / "bin")
    carry_libraries(needs.libraries, package / "bin/node")
    shutil.rmtree(prefix)
    other = compiled("gcc", tmp_path / "other/libzero.so", "int zero(void) { return 1; }", "-shared", "-fPIC")
    run(package / "bin/node", env={"LD_LIBRARY_PATH": str(other.parent)})


@LONG
def test_a_program_for_musl_is_tagged_so(tmp_path):
    program = compiled("musl-gcc", tmp_path / "bin/node", "int main() { return 0; }")
    needs = find_needs(program, program, Path("/"))
    assert (needs.libraries, needs.tag) == ({}, f"musllinux_1_2_{MACHINE}")


@LONG
@pytest.mark.parametrize("how", ["client-only", "editable", "outside a clone"])
def test_the_client_alone_needs_no_node_and_uses_the_command_on_the_path(how, clone, tmp_path):
    source = shutil.copytree(clone, tmp_path / "clone") / "python"
    if how == "outside a clone":
        source = shutil.move(source, tmp_path / "python")
    flags = {"client-only": ["--config-settings=client-only=true"], "editable": ["-e"]}.get(how, [])
    run(sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv")
    python, scripts = tmp_path / "venv/bin/python", tmp_path / "venv/bin"
    run(*PIP, "--python", python, "install", "--no-deps", *flags, source, env=os.environ | {"PATH": str(scripts)})
    assert not (scripts / "tensorswap").exists()
    (scripts / "tensorswap").symlink_to(COMMAND)
    env = {"PATH": f"{scripts}:{os.environ['PATH']}"}
    assert run(python, "-m", "tensorswap", "--version", env=env) == run(COMMAND, "--version")


@LONG
def test_a_git_url_and_condas_node_make_a_wheel_that_needs_no_conda(clone, tmp_path):
    conda = (ROOT / ".tools/node24").resolve()
    wheel = build_wheel(f"git+file://{clone}#subdirectory=python", tmp_path / "out", f"node={conda}/bin/node")
    assert "-py3-none-manylinux_" in wheel.name
    assert "_tensorswap_command/lib/libstdc++.so.6" in zipfile.ZipFile(wheel).namelist()
    run(sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv")
    python = tmp_path / "venv/bin/python"
    run(*PIP, "--python", python, "install", wheel)
    without_conda = (*unshared("-m"), "sh", "-c", 'mount -t tmpfs none "$0" && exec "$@"', conda)
    use = (ROOT / "test/install/use-wheel.py", sysconfig.get_path("purelib"), shutil.which("node"), COMMAND)
    run(*without_conda, python, *use)


@LONG
@pytest.mark.skipif(MACHINE == "aarch64", reason="the usual build is that one")
def test_an_sdist_makes_a_wheel_for_aarch64_that_runs_under_qemu(clone, tmp_path):
    run(sys.executable, "-Bc", f"import wheel_build; wheel_build.build_sdist({str(tmp_path)!r})", cwd=clone / "python")
    [sdist] = tmp_path.glob("*.tar.gz")
    with tarfile.open(sdist) as archive:
        assert not [name for name in archive.getnames() if "/dist/" in name or "node_modules" in name]
    system = (ROOT / ".tools/arm64").resolve()
    wheel = build_wheel(sdist, tmp_path / "out", f"node={system}/usr/bin/node")
    # Debian's Node reads scripts from /usr/share/nodejs, so no manylinux tag is true of it.
    assert wheel.name.endswith("-py3-none-linux_aarch64.whl")
    site = tmp_path / "site"
    run(*PIP, "install", "--no-deps", "--platform=linux_aarch64", "--target", site, wheel)
    package = site / "_tensorswap_command"
    licences = {each.stem for each in site.glob("*.dist-info/licenses/third-party/lib*")}
    assert "libcrypto.so.3" in licences and licences == {each.name for each in package.glob("lib/*")}

    # The emulated system has those scripts, and the libraries that the wheel does not carry.
    bare = tmp_path / "system"
    shutil.copytree(system, bare, symlinks=True, ignore=lambda _, names: licences.intersection(names))
    # Without binfmt_misc the kernel cannot start the wheel's Node, so the demo's second process goes through a script.
    emulator, preload, command = tmp_path / "node", tmp_path / "preload.cjs", tmp_path / "tensorswap"
    preload.write_text(f"process.execPath = {json.dumps(str(emulator))}")
    emulator.write_text(f"#!/bin/sh\nexec qemu-aarch64 -cpu cortex-a53 -L '{bare}' '{package}/bin/node' \"$@\"\n")
    command.write_text(f"#!/bin/sh\nexec '{emulator}' -r '{preload}' '{package}/bin/tensorswap.js' \"$@\"\n")
    for script in (emulator, command):
        script.chmod(0o755)
    doctor = run(command, "doctor").split()
    assert "arm64," in doctor and doctor[doctor.index("addon") + 1] == "loaded"
    (model := tmp_path / "model").mkdir()
    (model / "data").write_bytes(data := bytes(range(251)) * 10_000)
    assert json.loads(run(command, "demo", "--json", model).splitlines()[-1])["event"] == "done"
    with serving("share", model) as sharing:
        run(command, "get", sharing["ticket"], "-o", tmp_path / "copy")
    assert (tmp_path / "copy/data").read_bytes() == data
