"""Installation from this build's Debian package, from `cmake --install`, and from the package of a fresh clone.

The tests install the packages on the host system and then remove them.
"""

import json
import os
import re
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from support.models import make_scripted_model
from support.programs import ROOT
from support.server import extract_choices, make_clean_environment, make_user_request

OUTPUT_TEXT = "Hello from the package."
SUDO_PREFIX = [] if os.geteuid() == 0 else ["sudo"]


def run_command(*command, cwd=None, **environment_overrides):
    """Returns the standard output."""
    environment = {k: v for k, v in make_clean_environment().items() if not k.startswith(("MAKE", "LD_LIBRARY_PATH"))}
    pipes = {"stdin": subprocess.DEVNULL, "capture_output": True, "text": True}
    result = subprocess.run(command, cwd=cwd, env=environment | environment_overrides, **pipes)
    assert result.returncode == 0, result.stdout[-4000:] + result.stderr[-4000:]
    return result.stdout


@contextmanager
def install_package(checkout):
    if subprocess.run(["dpkg", "--status", "runnel"], capture_output=True).returncode == 0:
        pytest.fail("a runnel package is installed here, and this test would replace it")
    [package] = checkout.glob("build/runnel_*.deb")
    try:
        run_command(*SUDO_PREFIX, "dpkg", "--install", package)
        yield
    finally:
        run_command(*SUDO_PREFIX, "dpkg", "--purge", "runnel")
    assert not Path("/usr/bin/runnel").exists() and "librunnel" not in run_command("/sbin/ldconfig", "--print-cache")


def check_installation(prefix, directory, **environment_overrides):
    """Runs the CLI and builds and runs the examples in `directory`, using only the installed files."""
    model = shutil.copy(make_scripted_model(OUTPUT_TEXT), directory)
    assert run_command(prefix / "bin/runnel", "run", "-m", model, "Hi.", cwd=directory).strip() == OUTPUT_TEXT

    examples = prefix / "share/doc/runnel/examples"
    if not examples.exists():  # minimal images configure dpkg to exclude documentation
        examples = shutil.copytree(ROOT / "examples", directory / "examples")
    run_command("cmake", "-S", examples, "-B", "with-cmake", cwd=directory, **environment_overrides)
    run_command("cmake", "--build", "with-cmake", cwd=directory)
    flags = run_command("pkg-config", "--cflags", "--libs", "runnel", **environment_overrides).split()
    run_command("cc", examples / "ask.c", "-o", "with-pkg-config", *flags, cwd=directory)
    for executable in (directory / "with-cmake/ask", directory / "with-pkg-config"):
        [library_path] = re.findall(r"librunnel.so.0 => (\S+)", run_command("ldd", executable, **environment_overrides))
        assert Path(library_path).resolve().is_relative_to(prefix)
        response = json.loads(
            run_command(executable, json.dumps(make_user_request("Hi.")), "-m", model, **environment_overrides)
        )
        assert extract_choices(response)[0]["content"] == OUTPUT_TEXT
    assert (
        run_command(sys.executable, examples / "ask.py", "Hi.", "-m", model, **environment_overrides).strip()
        == OUTPUT_TEXT
    )


def test_deb_contains_expected_files_and_declares_all_library_dependencies(tmp_path):
    [package] = ROOT.glob("build/runnel_*.deb")
    run_command("dpkg-deb", "--extract", package, tmp_path)
    for name in ("copyright", "LICENSE", "docs/c-api.md", "deploy/haproxy.cfg", "examples/ask.c"):
        assert (tmp_path / "usr/share/doc/runnel" / name).is_file()
    for script in (
        "bash-completion/completions/runnel",
        "zsh/vendor-completions/_runnel",
        "fish/vendor_completions.d/runnel.fish",
    ):
        shell = script.split("/")[0].removesuffix("-completion")
        assert f"arguments in {shell}" in (tmp_path / "usr/share" / script).read_text()

    depends = {entry.split()[0] for entry in run_command("dpkg-deb", "--field", package, "Depends").split(",")}
    assert not any(name.endswith("-dev") for name in depends)
    files = {Path(line).name for line in run_command("dpkg", "--listfiles", *depends).splitlines()}
    for binary in (tmp_path / "usr/bin/runnel", *tmp_path.glob("usr/lib/**/librunnel.so.0")):
        headers = [line.split() for line in run_command("objdump", "--private-headers", binary).splitlines() if line]
        needed = {fields[1] for fields in headers if fields[0] == "NEEDED"}
        assert "libc.so.6" in needed and needed <= files
        assert not needed & {"libstdc++.so.6", "libgcc_s.so.1"}
        assert not [fields for fields in headers if fields[0] in ("RPATH", "RUNPATH")]
        exported = run_command("nm", "--dynamic", "--defined-only", "--just-symbols", binary).split()
        assert not [name for name in exported if name.startswith(("_Z", "__cxa_", "__gxx_", "_Unwind_"))]


def test_deb_installs_and_runs(tmp_path):
    with install_package(ROOT):
        check_installation(Path("/usr"), tmp_path)


def test_cmake_install_prefix_is_relocatable(tmp_path):
    run_command("cmake", "--install", ROOT / "build", "--prefix", tmp_path / "first")
    prefix = (tmp_path / "first").rename(tmp_path / "moved")
    [library_directory] = {path.parent for path in prefix.glob("**/librunnel.so")}
    paths = {
        "CMAKE_PREFIX_PATH": prefix,
        "PKG_CONFIG_PATH": library_directory / "pkgconfig",
        "LD_LIBRARY_PATH": library_directory,
    }
    check_installation(prefix, tmp_path, **paths)


def test_deb_builds_from_clone_and_runs_without_source_tree(tmp_path):
    """Builds the latest commit. The same flags and CCACHE_BASEDIR make every compilation a ccache hit."""
    clone = tmp_path / "clone"
    run_command("git", "clone", "--quiet", ROOT.as_uri(), clone)
    run_command("cmake", "--preset", "release", "-DRUNNEL_WERROR=ON", "-DRUNNEL_CUDA=OFF", cwd=clone)
    run_command("make", "deb", cwd=clone, CCACHE_BASEDIR=clone)
    with install_package(clone):
        shutil.rmtree(clone)
        check_installation(Path("/usr"), tmp_path)
