"""`pip install` of the wheel without build tools, and of a git URL with build tools."""

import os
import shutil
import subprocess
import sys

import pytest

from support.models import make_scripted_model
from support.programs import ROOT

OUTPUT_TEXT = "Grüße from the wheel."
SMOKE_TEST_SCRIPT = ROOT / "tests/python/use_installed.py"


def run_command(*command, **environment_overrides):
    result = subprocess.run(command, env=os.environ | environment_overrides, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-4000:] + result.stderr[-4000:]
    return result.stdout


@pytest.fixture(scope="module")
def minimal_root(tmp_path_factory):
    """A Debian 12 root file system with only Python and the working directory /w."""
    root = tmp_path_factory.mktemp("root")
    run_command("debootstrap", "--variant=minbase", "--include=python3-venv", "bookworm", root)
    (root / "w").mkdir()
    yield root
    shutil.rmtree(root)


def run_in_chroot(root, script):
    """Runs `script` in `root`. The bind mounts are removed when the mount namespace exits."""
    chroot_script = 'for name in dev proc sys; do mount --rbind /$name "$0/$name"; done; chroot "$0" "$@"'
    environment = ("env", "-i", "LANG=C.UTF-8", "PATH=/usr/sbin:/usr/bin")
    return run_command(
        "unshare", "--mount", "sh", "-ec", chroot_script, root, *environment, "sh", "-ec", "cd /w; " + script
    )


def test_wheel_requires_only_python(minimal_root):
    [wheel] = ROOT.glob("build/dist/runnel_lfm-*-py3-none-manylinux*.whl")
    for file in (wheel, SMOKE_TEST_SCRIPT):
        shutil.copy(file, minimal_root / "w")
    shutil.copy(make_scripted_model(OUTPUT_TEXT), minimal_root / "w/model.gguf")
    assert not list(minimal_root.glob("usr/bin/*g++*")) and not list(minimal_root.glob("usr/lib/*/libcurl*"))
    install_script = "python3 -m venv v; v/bin/pip install --quiet --no-index *.whl"
    assert (
        run_in_chroot(
            minimal_root, f"{install_script}; v/bin/python {SMOKE_TEST_SCRIPT.name} model.gguf '{OUTPUT_TEXT}'"
        )
        == "it works\n"
    )


def test_archive_runs_without_installation(minimal_root):
    [archive] = ROOT.glob("build/dist/runnel-*-linux-*.tar.gz")
    shutil.copy(archive, minimal_root / "w")
    shutil.copy(make_scripted_model(OUTPUT_TEXT), minimal_root / "w/model.gguf")
    assert (
        run_in_chroot(minimal_root, "tar -xf *.tar.gz; runnel-*/runnel run -m model.gguf Hi < /dev/null")
        == OUTPUT_TEXT + "\n"
    )


def test_deb_runs_with_only_its_declared_dependencies(minimal_root):
    """Runs after the wheel and the archive, whose tests require that libcurl is not installed."""
    [package] = ROOT.glob("build/runnel_*.deb")
    shutil.copy(package, minimal_root / "w")
    shutil.copy(make_scripted_model(OUTPUT_TEXT), minimal_root / "w/model.gguf")
    shutil.copy("/etc/hosts", minimal_root / "etc")
    run_in_chroot(minimal_root, "apt-get update; apt-get install --yes --no-install-recommends ./runnel_*.deb")
    assert run_in_chroot(minimal_root, "/usr/bin/runnel run -m model.gguf Hi < /dev/null") == OUTPUT_TEXT + "\n"


@pytest.fixture
def python(tmp_path):
    run_command(sys.executable, "-m", "venv", tmp_path / "v")
    return tmp_path / "v/bin/python"


def test_pip_installs_from_git_url(python, tmp_path):
    """Builds the latest commit. CCACHE_BASEDIR lets ccache reuse the wheel's objects."""
    run_command(python, "-m", "pip", "install", f"git+{ROOT.as_uri()}", TMPDIR=tmp_path, CCACHE_BASEDIR=tmp_path)
    assert run_command(python, SMOKE_TEST_SCRIPT, make_scripted_model(OUTPUT_TEXT), OUTPUT_TEXT) == "it works\n"


def test_source_build_lists_all_missing_dependencies(python, tmp_path):
    environment = {"PKG_CONFIG_LIBDIR": tmp_path, "CMAKE_ARGS": "-DCMAKE_DISABLE_FIND_PACKAGE_Eigen3=ON"}
    expected = "apt-get install libeigen3-dev libedit-dev libjpeg-dev libpcre2-dev libpng-dev libwebp-dev libstb-dev"
    with pytest.raises(AssertionError, match=expected):
        run_command(python, "-m", "pip", "install", f"git+{ROOT.as_uri()}", **environment)
