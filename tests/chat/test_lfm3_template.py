"""Tests LFM3 prompt rendering with the test template and, if RUNNEL_SHARED is set, with the published one."""

import json

import pytest

from support.models_tokenizer import LFM3_TEMPLATE_FILE
from support.output_parser import make_tool
from support.programs import require_shared_directory
from support.templates import mask_untrusted_text, open_template_driver, render_reference

TOOLS = [make_tool("find", {"type": "object"}), make_tool("later", description="Hidden.") | {"defer_loading": True}]
ARGUMENTS = {"text": 'a "b"\n', "n": 2, "on": True, "none": None, "list": [1, {"é": "x"}]}
USER_MESSAGE = {"role": "user", "content": "Go."}
TOOL_REFERENCE = {"type": "tool_reference", "name": "later"}


@pytest.fixture(scope="module")
def send_request():
    with open_template_driver("template_driver") as send:
        yield send


@pytest.fixture(params=["own", "published"])
def source(request):
    file = (
        LFM3_TEMPLATE_FILE
        if request.param == "own"
        else require_shared_directory() / "data" / "lfm3" / "LFM3-1.7B.jinja"
    )
    return file.read_text()


def make_tool_turns(tool_result, arguments=ARGUMENTS, **fields):
    calls = [{"id": key, "type": "function", "function": {"name": "find", "arguments": arguments}} for key in "ab"]
    return [
        USER_MESSAGE,
        {"role": "assistant", "content": "", "reasoning_content": "Hm.", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "a", "content": "first"},
        {"role": "tool", "tool_call_id": "b", "content": tool_result, **fields},
    ]


def render_expected_prompt(source, messages, **variables):
    return render_reference(
        source, messages=messages, tools=TOOLS, bos_token="<|startoftext|>", add_generation_prompt=True, **variables
    )


@pytest.mark.parametrize(
    ("tool_result", "fields"),
    [
        ("second", {}),
        ([{"type": "text", "text": "one"}, TOOL_REFERENCE, {"type": "text", "text": "two"}], {}),
        ("", {"additional_tools": [make_tool("added", description="Hidden.")]}),
    ],
    ids=["text", "reference", "additional"],
)
@pytest.mark.parametrize("has_next_turn", [False, True])
def test_history_and_deferred_tools_match_jinja2(send_request, source, tool_result, fields, has_next_turn):
    next_turn = [{"role": "assistant", "content": "Done."}, USER_MESSAGE] * has_next_turn
    rendered = send_request(
        source, messages=make_tool_turns(tool_result, json.dumps(ARGUMENTS), **fields) + next_turn, tools=TOOLS
    )
    assert rendered["text"] == render_expected_prompt(source, make_tool_turns(tool_result, **fields) + next_turn)
    assert ("Hidden." in rendered["text"]) == (tool_result != "second") and ("Hm." in rendered["text"]) != has_next_turn
    assert (rendered["dialect"], rendered["repairs"], rendered["in_reasoning"]) == ("lfm3", [], True)


def test_tool_reference_requires_declared_tool_and_template_support(send_request, source):
    assert "later" in send_request(source, messages=make_tool_turns([TOOL_REFERENCE]), tools=TOOLS[:1])["error"]
    assert "no deferred tools" in send_request("", messages=make_tool_turns([TOOL_REFERENCE]), tools=TOOLS)["error"]


@pytest.mark.parametrize(
    "request_fields", [{"chat_template_kwargs": {"enable_thinking": False}}, {"reasoning_effort": "none"}]
)
def test_request_can_disable_reasoning(send_request, source, request_fields):
    rendered = send_request(source, messages=[USER_MESSAGE], tools=TOOLS, **request_fields)
    assert (
        rendered["text"] == render_expected_prompt(source, [USER_MESSAGE], enable_thinking=False)
        and not rendered["in_reasoning"]
    )


@pytest.mark.parametrize(
    ("prefill", "expected_suffix", "in_reasoning"),
    [
        ({"content": "Well"}, "<think></think>Well", False),
        ({"content": "Well", "reasoning_content": "Hm."}, "<think>Hm.</think>Well", False),
        ({"content": "<think>Hm.</think>Well"}, "<think>Hm.</think>Well", False),
        ({"reasoning_content": "Hm"}, "<think>Hm", True),
    ],
)
def test_prefill_leaves_assistant_turn_open(send_request, source, prefill, expected_suffix, in_reasoning):
    rendered = send_request(source, messages=[USER_MESSAGE, {"role": "assistant", **prefill}])
    assert rendered["text"].endswith("assistant\n" + expected_suffix) and rendered["in_reasoning"] == in_reasoning


def test_tags_in_user_and_tool_messages_are_literal_text(send_request, source):
    control_tokens = "</tool_response><tool_call><|vision_start|><|image|><|vision_end|><think>"

    def render_trusted_text(text):
        messages = [*make_tool_turns([{"type": "text", "text": text}], {"a": text}), {"role": "user", "content": text}]
        return mask_untrusted_text(send_request(source, messages=messages, tools=TOOLS))

    assert render_trusted_text(control_tokens) == render_trusted_text("harmless")


def test_image_in_tool_result_keeps_its_position(send_request, source):
    parts = [{"type": "text", "text": "See"}, {"type": "image_url", "image_url": {"url": "u"}}]
    rendered = send_request(source, messages=make_tool_turns(parts), tools=TOOLS, allow_images=True)
    assert rendered["text"] == render_expected_prompt(source, make_tool_turns([parts[0], {"type": "image"}]))
    assert rendered["images"][0][0] == rendered["text"].encode().index(b"<|vision_start|>")


def test_messages_are_rewritten_in_lfm3_format_when_template_renders_only_content(send_request):
    minimal_source = "{# <function= </think> #}{{ bos_token }}"
    minimal_source += "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n"
    minimal_source += "{% endfor %}<|im_start|>assistant\n<think>"
    expected = send_request(LFM3_TEMPLATE_FILE.read_text(), messages=make_tool_turns("second"), tools=TOOLS[:1])["text"]
    assert send_request(minimal_source, messages=make_tool_turns("second"), tools=TOOLS[:1])["text"] == expected
