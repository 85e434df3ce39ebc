"""The constraint never replaces the tool or the argument name that the model chose."""

import json
import random

import pytest

from support.output_parser import TOOL_CALL_END, TOOL_CALL_START, accepts_text, make_tool, parse_output
from support.schemas import make_closed_object

CITY_SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = [make_tool("get_weather", CITY_SCHEMA), make_tool("a_b", CITY_SCHEMA), make_tool("a-b", CITY_SCHEMA)]


def format_python_call(name, arguments):
    return (
        f"{TOOL_CALL_START}[{name}({', '.join(f'{key}={value!r}' for key, value in arguments.items())})]{TOOL_CALL_END}"
    )


def format_json_call(name, arguments):
    return TOOL_CALL_START + json.dumps({"name": name, "arguments": arguments}) + TOOL_CALL_END


def format_json_call_with_name_last(name, arguments):
    return TOOL_CALL_START + json.dumps([{"arguments": arguments, "name": name}]) + TOOL_CALL_END


def format_xml_call(name, arguments):
    parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments.items())
    return f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"


@pytest.fixture(params=[format_python_call, format_json_call, format_json_call_with_name_last, format_xml_call])
def generate_calls(request):
    """A function that formats and parses a tool call; it returns None if the constraint rejects the call."""

    def generate(name, arguments, tools=TOOLS, **options):
        options |= {"tools": tools, "template": "<function=" if request.param is format_xml_call else ""}
        text = request.param(name, arguments)
        if not accepts_text(text, random.Random(0), check_masks=len(tools) < 10, **options):
            return None
        return parse_output(text, every_split=False, **options)["tool_calls"]

    return generate


@pytest.mark.parametrize(
    "name",
    [
        "set_timer",
        "get",
        "get_weather_2",
        "getweather",
        "A.B",
        "météo",
        "clock:set",
        "fs/read",
        "get_weather:v2",
        "a#b",
    ],
)
def test_undeclared_tool_keeps_its_name(generate_calls, name):
    assert generate_calls(name, {"minutes": "5"}) == [{"name": name, "arguments": {"minutes": "5"}}]
    assert generate_calls(name, {"city": "Oslo"}, tool_choice="required") is None


@pytest.mark.parametrize("name", ["get_weather", "Get-Weather", "GET.WEATHER"])
def test_tool_alias_resolves_to_declared_name_and_schema(generate_calls, name):
    assert generate_calls(name, {"city": "Oslo"}) == [{"name": "get_weather", "arguments": {"city": "Oslo"}}]
    assert generate_calls(name, {}) is None


def test_allowed_tools_excludes_other_names(generate_calls):
    tool_choice = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": TOOLS[:1]}}
    assert generate_calls("get_weather", {"city": "Oslo"}, tool_choice=tool_choice)
    assert generate_calls("a_b", {"city": "Oslo"}, tool_choice=tool_choice) is None


@pytest.mark.parametrize("key", ["cit", "city_code", "città", "都市"])
def test_undeclared_argument_keeps_its_name(generate_calls, key):
    arguments = {key: "x", "city": "Oslo"}
    assert generate_calls("get_weather", arguments) == [{"name": "get_weather", "arguments": arguments}]


@pytest.mark.parametrize("tool_choice", ["auto", "required"])
def test_constraint_accepts_last_of_many_tools(generate_calls, tool_choice):
    tools = [make_tool(f"t{index}", make_closed_object(a={"type": "string"})) for index in range(1000)]
    assert generate_calls("t999", {"a": "x"}, tools, tool_choice=tool_choice) == [
        {"name": "t999", "arguments": {"a": "x"}}
    ]


@pytest.mark.parametrize("text", ["[get_weather(city='a'), set_timer(minutes=5)]", "[set_timer(minutes=five"])
def test_undelimited_call_list_is_content_when_tool_is_undeclared(text):
    assert accepts_text(text, tools=TOOLS, check_masks=True)
    assert parse_output(text, tools=TOOLS) == {"content": text, "reasoning": "", "tool_calls": []}


def test_shared_namespace_does_not_force_declared_tool():
    tools = [make_tool("notes:find", CITY_SCHEMA)]
    assert accepts_text(text := format_python_call("notes:delete", {}), tools=tools, check_masks=True)
    assert parse_output(text, tools=tools)["tool_calls"] == [{"name": "notes:delete", "arguments": {}}]
