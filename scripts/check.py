"""Builds the `dev` preset incrementally, and runs the tests that a change affects.

A changed test file selects itself. Any other change under src/M or tests/M selects tests/M. A module without pytest
files also selects the tests of the module with which it shares the most #include lines.
"""

import argparse
import os
import re
import subprocess
import sys
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

BUILD_DIRECTORY = Path("build/dev")
EXCLUDED_SUITES = ("agents", "deploy", "harness", "install", "macos", "wheel", "windows")  # separate make targets


def run_git(*arguments: str) -> list[str]:
    return subprocess.check_output(["git", *arguments], text=True).splitlines()


def list_changed_files() -> list[Path]:
    """Returns the uncommitted files or, if there are none, the files of the last commit."""
    names = run_git("diff", "--name-only", "--no-renames", "HEAD") + run_git(
        "ls-files", "--others", "--exclude-standard"
    )
    return [Path(name) for name in names or run_git("show", "--name-only", "--no-renames", "--format=")]


def has_pytest_files(directory: Path) -> bool:
    return any(directory.rglob("test_*.py"))


def find_closest_tested_module(module: str) -> list[str]:
    include_counts: Counter[str] = Counter()
    for file in sorted([*Path("src").rglob("*.h"), *Path("src").rglob("*.cpp")]):
        for included in re.findall(r'^#include "(\w+)/', file.read_text("utf-8"), re.MULTILINE):
            if module in (pair := {file.parts[1], included}):
                include_counts.update(other for other in pair if has_pytest_files(Path("tests", other)))
    return [other for other, _ in include_counts.most_common(1)]


def find_module_tests(module: str) -> set[Path]:
    related_modules = [] if has_pytest_files(Path("tests", module)) else find_closest_tested_module(module)
    return {directory for name in [module, *related_modules] if (directory := Path("tests", name)).is_dir()}


def find_affected_tests(files: Iterable[Path]) -> set[Path]:
    test_files: set[Path] = set()
    modules: set[str] = set()
    for file in files:
        if len(file.parts) < 3 or file.parts[0] not in ("src", "tests") or file.parts[1] in EXCLUDED_SUITES:
            continue
        if file.match("test_*.py") and file.exists():
            test_files.add(file)
        else:
            modules.add("sampling" if file.is_relative_to("src/ops/sampling") else file.parts[1])
    return test_files.union(*map(find_module_tests, modules))


def resolve_test_name(name: str) -> set[Path]:
    if Path("src", name).is_dir() or Path("tests", name).is_dir():
        return find_module_tests(name)
    if name.startswith("tests/") and Path(name.partition("::")[0]).exists():
        return {Path(name)}
    sys.exit(f"{name} is neither a module nor a path in tests/")


def run_command(*command: object) -> None:
    if status := subprocess.call(
        [str(part) for part in command], env=os.environ | {"RUNNEL_BUILD": str(BUILD_DIRECTORY)}
    ):
        sys.exit(status)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("near", nargs="*", help="modules or pytest paths to test instead of the changed files")
    names = parser.parse_args().near
    tests = set[Path]().union(*map(resolve_test_name, names)) if names else find_affected_tests(list_changed_files())
    tests = {path for path in tests if tests.isdisjoint(path.parents)}
    print("Testing", ", ".join(map(str, sorted(tests))) or "nothing: set NEAR, or run make test", flush=True)

    googletests = sorted(path.name for path in tests if any(path.glob("*_test.cpp")))
    pytests = sorted(path for path in tests if not path.is_dir() or has_pytest_files(path))
    if not (BUILD_DIRECTORY / "build.ninja").exists():
        run_command("cmake", "--preset", "dev")
    run_command(
        "cmake", "--build", BUILD_DIRECTORY, "--target", "all", "drivers", *(f"{module}_test" for module in googletests)
    )
    if googletests:
        run_command("ctest", "--test-dir", BUILD_DIRECTORY, "--output-on-failure", "-R", f"^({'|'.join(googletests)})$")
    if pytests:
        run_command(
            sys.executable,
            "-m",
            "pytest",
            "-q",
            "--numprocesses=auto",
            "--maxprocesses=4",
            "--dist=loadgroup",
            *pytests,
        )


if __name__ == "__main__":
    main()
