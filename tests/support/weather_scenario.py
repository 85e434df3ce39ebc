"""A scripted conversation shared by the protocol tests: user prompt, long tool call, tool result, final content."""

from pathlib import Path

from support.models import make_scripted_model
from support.output_parser import TOOL_CALL_END, TOOL_CALL_START
from support.schemas import make_closed_object

USER_PROMPT = "What is the weather in Oslo?"
REASONING = "Ask."
PREAMBLE = "One moment."
NOTE = 'Say "when" it clears up,\nand whether Bygdøy ferries run; if not, which bus goes there and at what price.'
ARGUMENTS = {"city": "Oslo", "note": NOTE}
SCHEMA = make_closed_object(city={"type": "string"}, note={"type": "string"})
FUNCTION = {"name": "weather", "description": "The forecast.", "parameters": SCHEMA}
TOOL_RESULT = "rain"
FINAL_CONTENT = '{"sky": "rain", "degrees": 7}'
FINAL_CONTENT_SCHEMA = make_closed_object(sky={"type": "string"}, degrees={"type": "integer"})


def make_weather_model() -> Path:
    return make_scripted_model(
        f"<think>{REASONING}</think>{PREAMBLE}{TOOL_CALL_START}[weather(city='Oslo', note={NOTE!r})]{TOOL_CALL_END}",
        FINAL_CONTENT,
    )
