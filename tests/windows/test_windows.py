"""Tests of the unpacked Windows zip and the wheel. under-wine.sh runs them on Linux."""

import os
import re
import shlex
import subprocess
import sys

import pytest

from support.models import make_scripted_model
from support.programs import ROOT, find_program, get_build_directory, require_shared_directory

OBJDUMP = ROOT / "build/windows-toolchain/tools/bin/x86_64-w64-mingw32-objdump"
SYSTEM_DLL_PATTERN = (
    r"api-ms-win-.*|(advapi32|bcrypt|crypt32|iphlpapi|kernel32|mswsock|secur32|user32|wldap32|ws2_32)\.dll"
)


def run_command(*command):
    result = subprocess.run(command, input="", capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-2000:] + result.stderr[-2000:]
    return result.stdout


def test_zip_contains_exactly_the_required_non_system_dlls():
    """Wine provides some non-system DLLs, so running under Wine would not detect that they are missing."""
    files = [find_program("runnel"), *get_build_directory().glob("*.dll")]
    needed = {
        name.lower() for name in re.findall(r"DLL Name: (\S+)", run_command(OBJDUMP, "--private-headers", *files))
    }
    non_system_dlls = {name for name in needed if not re.fullmatch(SYSTEM_DLL_PATTERN, name)}
    assert non_system_dlls == {file.name.lower() for file in files} - {"runnel.exe", "librunnel.dll"}


def test_dll_exports_match_header():
    listing = run_command(OBJDUMP, "--private-headers", get_build_directory() / "librunnel.dll")
    exported = re.findall(
        r"(\w+)\n", listing.split("[Ordinal/Name Pointer] Table")[1].split("\n", 1)[1].split("\n\n")[0] + "\n"
    )
    declared = re.findall(r"(runnel_\w+)\(", (get_build_directory() / "include/runnel/runnel.h").read_text())
    assert set(exported) - {"Name"} == set(declared)


@pytest.mark.parametrize("name", ["runnel.exe", "librunnel.dll"])
def test_binary_has_no_aligned_avx_memory_moves(name):
    disassembly = run_command(OBJDUMP, "--disassemble", "--no-show-raw-insn", get_build_directory() / name)
    assert re.search(r"vmovups .*%zmm", disassembly) and not re.search(
        r"vmov(ap[sd]|dqa\d*) +(.*\(.*%[yz]mm|%[yz]mm.*\()", disassembly
    )


def test_wheel_installs_and_runs(tmp_path):
    [wheel] = ROOT.glob("build/dist/runnel_lfm-*-py3-none-win_amd64.whl")
    run_command("wine", os.environ["WINDOWS_PYTHON"], "-m", "venv", tmp_path / "é")
    python = ("wine", tmp_path / "é/Scripts/python.exe")
    run_command(*python, "-m", "pip", "install", "--no-index", wheel)
    output_text = "Grüße, 猫."
    assert (
        run_command(*python, ROOT / "tests/python/use_installed.py", make_scripted_model(output_text), output_text)
        == "it works\n"
    )


def test_acceptance_suites_pass():
    server = shlex.join(["wine", str(find_program("runnel")), "serve"])
    command = [sys.executable, "-B", require_shared_directory() / "tools/accept.py", "--server", server]
    subprocess.run([*command, "text", "exact", "vision", "requests"], check=True)
