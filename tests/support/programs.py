"""Locates the executables under test and optional external test data."""

import os
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]


def get_build_directory() -> Path:
    """Returns the directory in RUNNEL_BUILD (default: build/)."""
    return Path(os.environ.get("RUNNEL_BUILD", ROOT / "build")).resolve()


def is_windows_build() -> bool:
    return (get_build_directory() / "runnel.exe").exists()


def get_emulator_command() -> list[str]:
    """Returns the command prefix in RUNNEL_EMULATOR, which runs cross-compiled executables."""
    return os.environ.get("RUNNEL_EMULATOR", "").split()


def find_program(name: str) -> Path:
    build_directory = get_build_directory()
    path = build_directory / name if name == "runnel" else build_directory / "bin" / name
    if is_windows_build():
        path = path.with_suffix(".exe")
    if not path.exists():
        pytest.fail(f"{path} is not built; run `make test`")
    return path


def require_shared_directory() -> Path:
    """Returns RUNNEL_SHARED, the directory of published templates and reference models; skips the test if unset."""
    if "RUNNEL_SHARED" not in os.environ:
        pytest.skip("RUNNEL_SHARED is not set")
    return Path(os.environ["RUNNEL_SHARED"]).resolve()
