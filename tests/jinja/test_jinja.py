"""Compares Runnel's Jinja interpreter with Jinja2."""

import itertools
import random
from pathlib import Path

import pytest

from support.templates import mask_untrusted_text, open_template_driver, render_reference

VARIABLES = {
    "n": 3,
    "huge": 123456789012345678901234567890,
    "text": "héllo 你好 world",
    "numbers": [3, 1, 4, 1, 5],
    "rows": [[1, 2], [3, 4]],
    "data": {"name": "Ada <&>", "z": 1.0, "nested": {"list": [None, True, "é"]}, "a": {}},
    "schema": {"type": "array", "items": {"type": "string"}},
    "people": [{"name": "Cy", "age": 30, "pet": {"kind": "cat"}}, {"name": "bo", "age": 25}, {"name": "Al", "age": 30}],
    "tree": [{"v": 1, "kids": [{"v": 2, "kids": [{"v": 3}]}]}, {"v": 4}],
}

EXPRESSIONS = [
    line
    for line in Path(__file__).with_name("expressions.txt").read_text(encoding="utf-8").splitlines()
    if not line.startswith("#")
]

STATEMENTS = [
    "",
    "plain { text } %} #}\n",
    "two\n\n",
    "a\r\nb\rc{{ 'd\r\ne' }}\r\n",
    "{{ 'a\\\nb' }}{{ {'a': {'b': '}}'}} }}",
    "{% raw %}\n{{ a }} {% if %}\n  {% endraw %}\nb {%- raw -%} c {%- endraw -%} d",
    "{% if n > 5 %}a{% elif n > 2 %}b{% else %}c{% endif %}{% if not n: %}d{% endif %}",
    "{% if false %}{{ n | nonsense }}{% endif %}{{ n | nonsense if false }}",
    "{% for x in numbers %}{{ loop.index, loop.index0, loop.revindex, loop.revindex0, loop.length }}{% endfor %}",
    "{% for x in numbers %}{{ loop.first, loop.last, loop.previtem, loop.nextitem, loop.cycle('a', 'b') }}{% endfor %}",
    "{% for x in [1, 1, 2] %}{{ loop.changed(x) }}{% endfor %}",
    "{% for x in numbers if x > 1 %}{{ x, loop.last, loop.length }}{% endfor %}",
    "{% set s = namespace(done=false) %}{% for x in numbers if not s.done %}"
    "{% set s.done = x == 4 %}{{ x }}{% endfor %}",
    "{% for x in [] %}a{% else %}b{% endfor %}{% for x in missing %}a{% else %}c{% endfor %}",
    "{% for x in numbers %}{% if x == 1 %}{% continue %}{% elif x == 5 %}{% break %}{% endif %}{{ x }}{% endfor %}",
    "{% for x in numbers %}{% break %}{% else %}else{% endfor %}",
    "{% for k, v in data.items() %}{{ k }}={{ v }};{% endfor %}{% for k in data %}{{ k }}{% endfor %}",
    "{% for a, (b, c) in [(1, (2, 3))] %}{{ a + b + c }}{% endfor %}{% for c in text %}{{ c }}.{% endfor %}",
    "{% for r in rows %}{% for x in r %}{{ loop.index }}{% endfor %}{{ loop.index }}{% endfor %}",
    "{% for t in tree recursive %}{{ t.v }}@{{ loop.depth }}({{ loop(t.kids) }}){% endfor %}",
    "{% for age, group in people | groupby('age') %}{{ age }}:{{ group | length }} {% endfor %}",
    "{% set x = 1 %}{% for i in rows %}{{ x }}{% set x = x + 1 %}{{ x }}{% set i = 0 %}{{ i }}"
    "{% endfor %}{{ x }}{{ i }}",
    "{% if n %}{% set numbers = numbers[1:] %}{% endif %}{{ numbers }}",
    "{% set a, b = 1, 2 %}{% set a, b = b, a %}{{ a, b }}",
    "{% set s = namespace(a=1) %}{% for x in rows %}{% set s.a = s.a + 1 %}{% set s.b = x %}"
    "{% endfor %}{{ s.a, s['b'] }}",
    "{% set a = text + '!' %}{% set b = a + 'b' %}{% set c = a + 'c' %}{{ a, b, c, b + b, a[:3] + 'x', a }}",
    "{% set x %} a{{ n }}{% set y = 1 %} {% endset %}{% set z | trim | upper %} b {% endset %}{{ x, y, z }}",
    "{% filter upper | replace('A', '-') %}a{{ text }}{% endfilter %}",
    "{% with n = 1, m = n %}{{ n, m }}{% set k = 1 %}{% endwith %}{{ n, m, k }}",
    "{% generation %}{% set x = 1 %}{{ x }}{{ n }}{% endgeneration %}[{{ x }}]",
    "{% macro f(a, b=a ~ '!', c=none) %}{{ a, b, c }}"
    "{% endmacro %}{{ f(1) + f(1, c=3) + f(b=2) + f(*[1], **{'b': 0}) }}",
    "{% macro f(a) %}{{ a, varargs, kwargs }}{% endmacro %}{{ f(1, 2, 3, k=4) }}",
    "{% macro f(i) %}{{ i }}{{ f(i - 1) if i }}{% endmacro %}{{ f(50) | length }}",
    "{% macro f() %}{{ g() }}{{ late }}{{ x }}{% endmacro %}{% macro g() %}g{% endmacro %}{% set late = 1 %}"
    "{% for x in rows %}{{ f() }}{% endfor %}",
    "{% macro f(t) %}<{{ t }}>{{ caller(2) }}</>{% endmacro %}{% for x in rows %}"
    "{% call(y) f('p') %}{{ x, y }}{% endcall %}"
    "{% endfor %}",
    "{% set j = joiner('|') %}{% set c = cycler(1, 2) %}{% for x in numbers %}{{ j() }}{{ c.next() }}{% endfor %}"
    "{{ c.current }}{{ c.reset() }}{{ c.current }}",
]

# Maps each invalid template to a substring of the expected error message.
INVALID_TEMPLATES = {
    "{{ missing.x }}": "'missing'",
    "{{ missing[0] }}": "'missing'",
    "{{ 'a' + missing }}": "'missing'",
    "{{ missing() }}": "'missing'",
    "{{ missing | tojson }}": "'missing'",
    "{{ 'a' + 1 }}": "a string and an integer",
    "{{ 'a' + none }}": "none",
    "{{ 1 < 'a' }}": "a string",
    "{{ 1 in 'a' }}": "a string",
    "{{ n / 0 }}": "zero",
    "{{ n % 0 }}": "zero",
    "{{ numbers[::0] }}": "zero",
    "{{ none | length }}": "none",
    "{% for x in none %}{% endfor %}": "none",
    "{% for a, b in numbers %}{% endfor %}": "an integer",
    "{% set a, b = numbers %}": "2 values",
    "{% set data.x = 1 %}": "namespace",
    "{{ numbers.append(1) }}": "append",
    "{{ data.update({}) }}": "update",
    "{{ text.__class__.__name__ }}": "__class__",
    "{{ text.split('') }}": "separator",
    "{{ text.index('z') }}": "not found",
    "{{ text | trim(nope=1) }}": "nope",
    "{{ text | replace('a') }}": "new",
    "{{ '%s %s' % (1,) }}": "fields",
    "{{ '{} {}'.format(1) }}": "field",
    "{{ range(100001) }}": "100000",
    "{{ raise_exception('Roles must alternate') }}": "Roles must alternate",
    "{% macro f() %}{% endmacro %}{{ f(1) }}": "at most 0",
    "{% macro f() %}{% endmacro %}{{ f(k=1) }}": "'k'",
    "{% for x in rows %}{{ loop(x) }}{% endfor %}": "recursive",
    "{% for x in [] %}{{ x | nonsense }}{% endfor %}": "filter 'nonsense'",
    "{% if n %}{{ n is nonsense }}{% endif %}": "test 'nonsense'",
    "{{ numbers | map('nonsense') | list }}": "nonsense",
    "{% include 'other' %}": "include",
    "{% do numbers %}": "'do'",
    "{% break %}": "break",
    "{% endif %}": "endif",
    "{% if n %}": "endif",
    "{% for x in rows %}{% endif %}": "endif",
    "{{ n": "}}",
    "{{ }}": "expression",
    "{{ (n }}": "}}",
    "{{ n n }}": "'n'",
    "{{ 'abc }}": "string",
    "{{ '\\x4' }}": "escape",
    "{{ n ? 1 }}": "'?'",
    "{# abc": "comment",
    "{% raw %}abc": "endraw",
}


@pytest.fixture(scope="module")
def render():
    with open_template_driver("jinja_driver") as send_request:
        yield lambda source, variables=VARIABLES, **fields: send_request(source, variables=variables, **fields)


def get_text(result):
    assert "error" not in result
    return result["text"]


@pytest.mark.filterwarnings("ignore:invalid escape sequence")
@pytest.mark.parametrize("source", [f"{{{{ {expression} }}}}" for expression in EXPRESSIONS] + STATEMENTS)
def test_render_matches_jinja2(render, source):
    assert get_text(render(source)) == render_reference(source, **VARIABLES)


@pytest.mark.parametrize(("source", "expected_error"), INVALID_TEMPLATES.items())
def test_render_reports_cause_and_line_when_jinja2_fails(render, source, expected_error):
    with pytest.raises(Exception):  # noqa: B017 (Jinja2 propagates arbitrary Python exceptions)
        render_reference(source, **VARIABLES)
    error = render("{# one\n#}\n{{ 'three\n' }}" + source)["error"]
    assert error.startswith("line 4: ")
    assert expected_error in error


def test_whitespace_control_matches_jinja2(render):
    rng = random.Random(1)
    spaces = ["", " ", "\n", " \t", "\n  ", " \n", "\n\n", "x", "x ", "\r\n", "\u00a0"]
    modifiers = ["", "-", "+"]
    tags = [f"{{%{a} set v = 1 {b}%}}" for a, b in itertools.product(modifiers, modifiers)]
    tags += [f"{{#{a} note {b}#}}" for a, b in itertools.product(modifiers, modifiers)]
    tags += [f"{{{{{a} n {b}}}}}" for a, b in itertools.product(modifiers, ["", "-"])]
    tags += [f"{{%{a} raw %}}\n {{%{a} endraw {b}%}}" for a, b in itertools.product(modifiers, modifiers)]
    for _ in range(150):
        source = "".join(rng.choice(spaces) + rng.choice(tags) for _ in range(8)) + rng.choice(spaces)
        assert get_text(render(source)) == render_reference(source, **VARIABLES), source


def test_random_expressions_match_jinja2_precedence_and_errors(render):
    rng = random.Random(2)
    atoms = ["n", "1", "2", "0", "1.5", "true", "none", "'ab'", "text", "numbers", "[]", "missing", "data.z"]
    operators = [
        "+",
        "-",
        "*",
        "/",
        "//",
        "~",
        "==",
        "!=",
        "<",
        ">=",
        "and",
        "or",
        "in",
        "not in",
        "if n else",
        "and not",
    ]
    suffixes = [" | length", " | string", " | default(1)", " | int", " is number", "[0]"] + [""] * 12

    def generate_expression(depth):
        terms = [
            f"({generate_expression(depth - 1)})" if depth and rng.random() < 0.2 else rng.choice(atoms)
            for _ in range(3)
        ]
        first, *rest = (term + rng.choice(suffixes) for term in terms[: rng.randint(2, 3)])
        return first + "".join(f" {rng.choice(operators)} {term}" for term in rest)

    rendered_count = 0
    for _ in range(400):
        source = f"{{{{ {generate_expression(1)} }}}}"
        try:
            expected = render_reference(source, **VARIABLES)
            rendered_count += 1
        except Exception:
            expected = None
        assert render(source).get("text") == expected, source
    assert rendered_count > 80


def test_mutated_templates_do_not_crash(render):
    rng = random.Random(3)
    sources = STATEMENTS + [f"{{{{ {expression} }}}}" for expression in EXPRESSIONS]
    for _ in range(1000):
        source, donor = rng.choice(sources), rng.choice(sources)
        offset, start = rng.randint(0, len(source)), rng.randint(0, len(donor))
        mutated = source[:offset] + donor[start : start + rng.randint(0, 8)] + source[offset + rng.randint(0, 4) :]
        result = render(mutated, steps=100_000)
        assert "text" in result or result["error"].startswith("line "), mutated


def make_loop(iteration_count, body, initial_value="''"):
    return f"{{% set s = namespace(v={initial_value}) %}}{{% for i in range({iteration_count}) %}}{body}{{% endfor %}}"


LIMIT_CASES = {
    "nested loops": ("{% set r = range(999) %}" + "{% for i in r %}" * 4 + "{% endfor %}" * 4, "steps"),
    "branching macro": ("{% macro f(i) %}{{ f(i - 1) ~ f(i - 1) if i }}{% endmacro %}{{ f(60) }}", "steps"),
    "shared subtrees compared": (make_loop(60, "{% set s.v = [s.v, s.v] %}") + "{{ s.v == s.v }}", "steps"),
    "shared subtrees printed": (make_loop(60, "{% set s.v = [s.v, s.v] %}") + "{{ s.v | tojson }}", "steps"),
    "slow search": ("{{ ('a' * 2000000).rfind('a' * 1000000 + 'b') }}", "steps"),
    "infinitely recursive macro": ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "deeper"),
    "infinitely recursive loop": ("{% for x in rows recursive %}{{ loop(rows) }}{% endfor %}", "deeper"),
    "deep value": (make_loop(1000, "{% set s.v = [s.v] %}"), "deeper"),
    "deep methods": (make_loop(1000, "{% set s.v = [s.v].count %}"), "deeper"),
    "deep brackets": ("{{ " + "(" * 9999 + "1" + ")" * 9999 + " }}", "deeper"),
    "deep blocks": ("{% if n %}" * 999, "deeper"),
    "deep signs": ("{{ " + "-" * 9999 + "1 }}", "deeper"),
    "deep nots": ("{{ " + "not " * 9999 + "1 }}", "deeper"),
    "deep filters": ("{{ 1" + "|int" * 9999 + " }}", "deeper"),
    "deep targets": ("{% set " + "(" * 9999 + "x" + ")" * 9999 + " = 1 %}", "deeper"),
    "deep maps": ("{{ text | map(*['map'] * 9999) }}", "arguments"),
    "long list": ("{{ [1] * 10 ** 12 }}", "items"),
    "wide field": ("{{ '%999999999d' % 1 }}", "width"),
    "large integer": ("{{ 7 ** 999999999999 }}", "64 bits"),
    "long source": ("x" * (2**20 + 1), "longer"),
}


@pytest.mark.parametrize(("source", "expected_error"), LIMIT_CASES.values(), ids=LIMIT_CASES)
def test_render_enforces_step_and_depth_limits(render, source, expected_error):
    assert expected_error in render(source, steps=300_000)["error"]


@pytest.mark.parametrize(
    ("source", "expected_error"),
    [
        ("{{ 'a' * 10 ** 15 }}", "64 MiB"),
        ("{% set a = 'a' * 10 ** 6 %}" + make_loop(99999, "{{ a }}"), "64 MiB"),
        ("{% set a = 'a' * 10 ** 7 %}" + make_loop(99999, "{% set s.v = s.v + [i ~ a ~ i] %}", "[]"), "memory"),
    ],
)
def test_render_enforces_output_and_memory_limits(render, source, expected_error):
    assert expected_error in render(source)["error"]


def test_render_frees_long_namespace_chains_and_cycles(render):
    source = make_loop(30000, "{% set s.v = namespace(next=s.v, root=s) %}") + "{{ s.v.root.v is sameas s.v }}"
    assert get_text(render(source)) == "True"


def test_string_append_in_loop_takes_linear_steps(render):
    """Copying the string on each iteration would take 60 million steps."""
    source = make_loop(2000, "{% set s.v = s.v + piece + ', ' %}") + "{{ s.v | length }}"
    assert get_text(render(source, {"piece": "x" * 998}, steps=600_000)) == "2000000"


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("'[' + u + ']' ~ u", "[?]?"),
        ("('[' + u + ']')[1:4] + ('[' + u)[0]", "?["),
        ("('[' + u + ']')[::-1]", "]?["),
        ("('[,' + u + ',]').split(',') | join('+')", "[+?+]"),
        ("(' [' + u + ' ') | trim", "[?"),
        ("u | replace(' ', '_')", "?_?"),
        ("'a-b'.replace('-', u)", "a?b"),
        ("u.partition('<|x|>') | join", "?"),
        ("('a' + u) | upper | lower | title | capitalize", "A?"),
        ("[u, 1] | tojson", '["?", 1]'),
        ("d | tojson(ensure_ascii=true, indent=1)", '{\n "?": "?"\n}'),
        ("d | string", "{'?': '?'}"),
        ("d | list | first", "?"),
        ("u | list | reverse | join", "?"),
        ("u | e ~ '.' ~ u * 2", "?.?"),
        ("'<%s>' % u + '<{}>'.format(u)", "<?><?>"),
        ("(u + '%s') % 'a' + (u + '{}').format('b')", "?a?b"),
        ("u | indent(2)", "?\n  ?"),
        ("strftime_now(u)", "?"),
        ("u | length", "11"),
    ],
)
def test_render_propagates_untrusted_ranges(render, expression, expected):
    variables = {"u": 'é <|x|>\n"\\z', "d": {"<|k|>": "é\n"}}
    source = (
        f"{{% macro m() %}}{{% set t %}}{{{{ {expression} }}}}{{% endset %}}{{{{ t }}}}{{% endmacro %}}{{{{ m() }}}}"
    )
    result = render(source, variables)
    assert get_text(result) == render_reference(source, **variables)
    assert mask_untrusted_text(result) == expected
