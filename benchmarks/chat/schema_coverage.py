#!/usr/bin/env python3
"""Counts the JSONSchemaBench schemas that compile with `strict`, and validates the constrained outputs.

A random model generates outputs for each accepted schema, and `jsonschema` validates them. The data set's labeled
examples are matched too. A hash of the file name splits the schemas in two: tune on one half, and report the other.

Example: PYTHONPATH=tests schema_coverage.py ~/jsonschemabench --half held-out
"""

import argparse
import collections
import json
import random
import re
import zlib
from pathlib import Path

from support.output_parser import InvalidRequestError, Json, accepts_text, make_response_format, sample_outputs
from support.schemas import extract_schema_keys, make_validator


def load_examples(root: Path, path: Path) -> list[Json]:
    examples_path = root / "maskbench" / "data" / f"{path.parent.name}---{path.name}"
    return json.loads(examples_path.read_text()).get("tests", []) if examples_path.exists() else []


def evaluate_schema(root: Path, path: Path, output_count: int) -> list[tuple[str, str]]:
    """Returns (event, detail) pairs. `detail` is empty for expected results."""
    schema = json.loads(path.read_text())
    response_format = make_response_format(schema)
    try:
        samples = sample_outputs(
            0, output_count, extract_schema_keys(schema)[:200], response_format=response_format, continues_prefill=True
        )
    except InvalidRequestError as error:
        reason = str(error).partition(": ")[2]
        return [("schemas rejected", reason), ("  " + re.sub(r": .*", "", reason), "")]
    events = [("schemas accepted", "")]
    for text, _ in samples:
        violation = next(make_validator(schema).iter_errors(json.loads(text)), None)
        events.append(
            ("outputs invalid", f"{violation.validator}: {violation.message}") if violation else ("outputs valid", "")
        )
    for example in load_examples(root, path):
        text = json.dumps(example["data"], ensure_ascii=False)
        is_accepted = accepts_text(text, response_format=response_format)
        event = f"{'valid' if example['valid'] else 'invalid'} examples {'accepted' if is_accepted else 'rejected'}"
        events.append((event, "" if is_accepted == example["valid"] else text))
    return events


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("root", type=Path, help="a checkout of guidance-ai/jsonschemabench")
    parser.add_argument("--half", choices=["tuning", "held-out"], default="tuning")
    parser.add_argument("--schemas", type=int, default=400, help="number of schemas to sample")
    parser.add_argument("--outputs", type=int, default=3, help="outputs per schema")
    parser.add_argument("--details", action="store_true")
    args = parser.parse_args()

    paths = [
        path
        for path in sorted(args.root.glob("data/*/*.json"))
        if zlib.crc32(path.name.encode()) % 2 == (args.half == "held-out")
    ]
    counts: collections.Counter[str] = collections.Counter()
    for path in random.Random(0).sample(paths, min(args.schemas, len(paths))):
        for event, detail in evaluate_schema(args.root, path, args.outputs):
            counts[event] += 1
            if detail and args.details:
                print(f"{path}: {event}: {detail:.300}", flush=True)
    for event, count in sorted(counts.items()):
        print(f"{count:6} {event}")


if __name__ == "__main__":
    main()
