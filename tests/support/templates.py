"""Renders templates with Jinja2, configured as in transformers, and with the drivers for Runnel's Jinja engine."""

import json
import subprocess
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import datetime
from functools import cache
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.parser
import jinja2.sandbox

from support.programs import find_program

NOW = 1_700_000_000
DriverResponse = dict[str, Any]


class _GenerationExtension(jinja2.ext.Extension):
    tags = {"generation"}  # noqa: RUF012 (the base class declares it so)

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return jinja2.nodes.CallBlock(self.call_method("_run"), [], [], body).set_lineno(line)

    def _run(self, caller: Callable[[], str]) -> str:
        return caller()


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _tojson(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


@cache
def _compile_template(source: str) -> jinja2.Template:
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationExtension, jinja2.ext.loopcontrols]
    )
    environment.filters["tojson"] = _tojson
    environment.globals.update(raise_exception=_raise_exception, strftime_now=datetime.fromtimestamp(NOW).strftime)
    return environment.from_string(source)


def render_reference(source: str, **variables: Any) -> str:
    return _compile_template(source).render(**variables)


@contextmanager
def open_template_driver(name: str) -> Iterator[Callable[..., DriverResponse]]:
    """Starts the driver `name`. Yields a function that sends it a template with variables and returns the response."""
    with subprocess.Popen([find_program(name)], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:

        def query_driver(source: str, **fields: Any) -> DriverResponse:
            assert process.stdin
            assert process.stdout
            process.stdin.write(json.dumps({"source": source, "now": NOW, **fields}).encode() + b"\n")
            process.stdin.flush()
            line = process.stdout.readline()
            assert line, f"{name} exited with status {process.wait()}"
            response: DriverResponse = json.loads(line)
            return response

        yield query_driver
    assert process.returncode == 0


def mask_untrusted_text(response: DriverResponse) -> str:
    """Returns the rendered text with '?' for each byte range that must be tokenized without special tokens."""
    text, trusted_parts, end = response["text"].encode(), [], 0
    for begin, next_end in response["plain"]:
        assert end <= begin < next_end <= len(text)
        trusted_parts.append(text[end:begin].decode())
        end = next_end
    return "?".join([*trusted_parts, text[end:].decode()])
