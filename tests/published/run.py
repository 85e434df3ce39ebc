"""Downloads published models, compares Runnel with transformers on each, and prints a table of results."""

import argparse
import re
import sys
import traceback
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

from published.catalog import CATALOG, Entry
from published.checks import CheckResult, ModelChecker
from published.download import HubUnavailableError, ModelDownloader

PASSED, FAILED, NOT_RUN = "passed", "FAILED", "not run"
EXIT_STATUSES = {FAILED: 1, NOT_RUN: 3, PASSED: 0}  # Exit statuses in order of precedence. Status 2 is a usage error.


@dataclass
class ResultRow:
    model: str
    check: str
    result: str
    detail: str


def _make_error_row(entry: Entry, check: str, error: Exception) -> ResultRow:
    if isinstance(error, HubUnavailableError):
        return ResultRow(entry.name, check, NOT_RUN, str(error))
    traceback.print_exception(error)
    reason = re.search("runnel: .*", str(error))  # from the log of a server that failed to start
    return ResultRow(entry.name, check, FAILED, reason[0] if reason else f"{error!r:.300}")


def _check_model(entry: Entry, downloader: ModelDownloader) -> Iterator[ResultRow]:
    print(f"{entry.name}: downloading", file=sys.stderr)
    try:
        checker = ModelChecker(entry, downloader)
    except Exception as error:
        yield _make_error_row(entry, "all", error)
        return
    checks: dict[str, Callable[[], CheckResult]] = {"token ids": checker.check_token_ids}
    checks |= {case.name: partial(checker.check_output, case) for case in entry.cases}
    if entry.drafter:
        checks["drafter"] = partial(checker.check_drafter, entry.drafter)
    for name, check in checks.items():
        print(f"{entry.name}: {name}", file=sys.stderr)
        try:
            check_result = check()
        except Exception as error:
            yield _make_error_row(entry, name, error)
        else:
            yield ResultRow(entry.name, name, PASSED if check_result.passed else FAILED, check_result.detail)


def _print_table(rows: list[ResultRow]) -> None:
    rows = [ResultRow("Model", "Check", "Result", "Detail"), *rows]
    model_width, check_width = max(len(row.model) for row in rows), max(len(row.check) for row in rows)
    for row in rows:
        print(f"{row.model:{model_width}}  {row.check:{check_width}}  {row.result:7}  {row.detail}")


def main(arguments: list[str]) -> int:
    entries = {entry.name: entry for entry in CATALOG}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=f"models (default: all): {' '.join(entries)}")
    names = parser.parse_args(arguments).models or list(entries)
    if unknown := [name for name in names if name not in entries]:
        parser.error(f"unknown model {unknown[0]}; choose from {' '.join(entries)}")

    downloader = ModelDownloader()
    rows = [row for name in names for row in _check_model(entries[name], downloader)]
    _print_table(rows)
    counts = Counter(row.result for row in rows)
    status = next(status for result, status in EXIT_STATUSES.items() if counts[result])
    print(f"\n{counts[PASSED]} passed, {counts[FAILED]} failed, {counts[NOT_RUN]} not run: status {status}")
    return status


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
