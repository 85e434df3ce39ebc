"""Tests prompt rendering with synthetic templates and, if RUNNEL_SHARED is set, with the published ones."""

import ast
import json
import random
import re
from pathlib import Path

import pytest

from support.programs import require_shared_directory
from support.templates import mask_untrusted_text, open_template_driver, render_reference

START, END = "<|tool_call_start|>", "<|tool_call_end|>"
TOOLS = [
    {
        "type": "function",
        "function": {"name": "find", "description": "Looks <é> up.", "parameters": {"type": "object"}},
    },
    {"type": "function", "function": {"name": "a.b"}},
]

LFM2 = {
    "tools": "List of tools: <|tool_list_start|>%s<|tool_list_end|>",
    "result": "<|tool_response_start|>%s<|tool_response_end|>",
}
LFM25 = {"tools": "List of tools: %s", "think": "</think>"}
DEFECT_FREE_STYLE = LFM25 | {"calls": "after", "reads_thinking": True}
STYLES = {
    "no tools": {},
    "lfm2 without calls": LFM2,
    "lfm2": LFM2 | {"calls": "after"},
    "lfm2.5 without calls": LFM25,
    "single quotes": DEFECT_FREE_STYLE | {"quote": "'"},
    "double quotes first": DEFECT_FREE_STYLE | {"quote": '"', "calls": "before"},
    "one call": DEFECT_FREE_STYLE | {"max_calls": 1},
    "calls or text": DEFECT_FREE_STYLE | {"calls_hide_text": True},
    "defect-free": DEFECT_FREE_STYLE,
    "always reasons": DEFECT_FREE_STYLE | {"opens_reasoning": True},
}

NO_TOOLS, NO_CALLS, NO_REASONING = "ignores the list of tools", "drops earlier tool calls", "ignores reasoning_content"
UNESCAPED_ARGUMENTS, PARTIAL_MESSAGES = (
    "does not escape the arguments of earlier tool calls",
    "drops part of some messages with tool calls",
)
TRAITS = {
    "no tools": ("lfm2", [NO_TOOLS, NO_CALLS]),
    "lfm2 without calls": ("lfm2", [NO_CALLS]),
    "lfm2": ("lfm2", []),
    "lfm2.5 without calls": ("lfm2.5", [NO_CALLS, NO_REASONING]),
    "single quotes": ("lfm2.5", [UNESCAPED_ARGUMENTS]),
    "double quotes first": ("lfm2.5", [UNESCAPED_ARGUMENTS]),
    "one call": ("lfm2.5", [PARTIAL_MESSAGES]),
    "calls or text": ("lfm2.5", [PARTIAL_MESSAGES]),
    "defect-free": ("lfm2.5", []),
    "always reasons": ("lfm2.5", []),
}
PUBLISHED_STYLE_NAMES = {
    "LFM2-350M-GGUF": "no tools",
    "LFM2-VL-450M": "no tools",
    "LFM2-v1": "lfm2 without calls",
    "LFM2-8B-A1B": "lfm2 without calls",
    "LFM2-v2": "lfm2",
    "LFM2.5-1.2B-v1": "lfm2.5 without calls",
    "LFM2-24B-A2B-v1": "lfm2.5 without calls",
    "LFM2.5-8B-A1B-v1": "single quotes",
    "LFM2.5-8B-A1B-v2": "single quotes",
    "LFM2.5-VL-450M": "double quotes first",
    "LFM2.5-1.2B-v2": "defect-free",
    "LFM2.5-VL-3B": "defect-free",
    "LFM2.5-2.6B": "always reasons",
}


def make_template_source(style):
    return f"{{%- set style = {style!r} -%}}" + Path(__file__).with_name("family_template.jinja").read_text()


def make_chat_message(role, content, **fields):
    return {"role": role, "content": content, **fields}


def make_tool_call(arguments, name="find", call_id="c1"):
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def make_tool_turns(*calls, content=None):
    results = [make_chat_message("tool", f"result {c['id']}", tool_call_id=c["id"]) for c in calls]
    return [make_chat_message("user", "Go."), make_chat_message("assistant", content, tool_calls=list(calls)), *results]


def render_expected_prompt(source, messages, tools=None, **overrides):
    variables = {"bos_token": "<|startoftext|>", "add_generation_prompt": True} | overrides
    return render_reference(source, messages=messages, tools=tools, **variables)


def extract_call_arguments(prompt):
    """Returns the arguments of each tool call in `prompt`, parsed as Python literals."""
    blocks = re.findall(f"{re.escape(START)}(.*?){re.escape(END)}", prompt, re.DOTALL)
    calls = [node for block in blocks for node in ast.parse(block, mode="eval").body.elts]
    return [{keyword.arg: ast.literal_eval(keyword.value) for keyword in node.keywords} for node in calls]


@pytest.fixture(scope="module")
def send_request():
    with open_template_driver("template_driver") as send:
        yield send


class Template:
    def __init__(self, send_request, source, style_name=None):
        self.send_request, self.source, self.style_name = send_request, source, style_name

    def render(self, messages, **fields):
        result = self.send_request(self.source, messages=messages, **fields)
        assert "error" not in result
        return result

    def render_text(self, messages, **fields):
        return self.render(messages, **fields)["text"]


@pytest.fixture(params=[*STYLES, *PUBLISHED_STYLE_NAMES])
def template(request, send_request):
    if request.param in STYLES:
        return Template(send_request, make_template_source(STYLES[request.param]), request.param)
    source = (require_shared_directory() / "data" / "templates" / f"{request.param}.jinja").read_text()
    return Template(send_request, source, PUBLISHED_STYLE_NAMES[request.param])


@pytest.fixture
def defect_free_template(send_request):
    return Template(send_request, make_template_source(DEFECT_FREE_STYLE))


def test_template_probe_detects_chat_format_and_defects(template):
    result = template.render([make_chat_message("user", "Hi.")])
    assert (result["dialect"], result["repairs"]) == TRAITS[template.style_name]
    assert result["in_reasoning"] == (template.style_name == "always reasons")


def test_prompt_matches_jinja2_when_no_rewrite_is_needed(template):
    messages = [
        make_chat_message("system", "Be brief."),
        make_chat_message("user", " é你\r\n"),
        make_chat_message("assistant", "<think>a</think> b"),
    ]
    messages += [
        make_chat_message("user", "More."),
        make_chat_message("assistant", "c"),
        make_chat_message("user", "Again."),
    ]
    tools = None if template.style_name == "no tools" else TOOLS
    for start in (0, 1):
        assert template.render_text(messages[start:], tools=tools) == render_expected_prompt(
            template.source, messages[start:], tools
        )
    text_without_generation_prompt = template.render_text(messages[:3], prefill=False, add_generation_prompt=False)
    assert text_without_generation_prompt == render_expected_prompt(
        template.source, messages[:3], add_generation_prompt=False
    )
    if NO_CALLS not in TRAITS[template.style_name][1]:
        arguments = {"q": "é", "n": 2.0, "on": True, "all": [1, "a"], "by": {"k": None}, "id": 10**30}
        actual = template.render_text(make_tool_turns(make_tool_call(json.dumps(arguments))), tools=TOOLS)
        assert actual == render_expected_prompt(
            template.source, make_tool_turns(make_tool_call(arguments), content=""), TOOLS
        )


def test_tools_and_results_are_rendered_in_model_chat_format(template):
    style = LFM2 if TRAITS[template.style_name][0] == "lfm2" else LFM25 | {"result": "%s"}
    tool_list = style["tools"] % json.dumps(TOOLS, ensure_ascii=False)
    for leading_messages in ([], [make_chat_message("developer", "Be brief.")]):
        text = template.render_text(leading_messages + make_tool_turns(make_tool_call("{}")), tools=TOOLS)
        text = re.sub(r"\n?Today's date: 2023-11-1\d\n\n", "" if leading_messages else "\n", text)
        assert text.startswith(
            "<|startoftext|><|im_start|>system\n" + "Be brief.\n" * len(leading_messages) + tool_list + "<|im_end|>"
        )
        assert (
            f"assistant\n{START}[find()]{END}<|im_end|>\n<|im_start|>tool\n{style['result'] % 'result c1'}<|im_end|>"
            in text
        )


def test_previous_tool_calls_round_trip_through_prompt(template):
    rng = random.Random(1)
    pieces = ["a", " ", "'", '"', "\\", "\n", "\r", "\t", "é", ")]", "</think>", "RUNNEL_QUOTED_THINK_END"]

    def generate_string():
        return "".join(rng.choices(pieces, k=rng.randint(0, 3)))

    for _ in range(20):
        call_arguments = [
            {"s": generate_string(), "n": -1.5, "l": [generate_string()], "d": {generate_string(): 1}, "z": None}
            for _ in range(rng.randint(1, 2))
        ]
        messages = make_tool_turns(
            *(make_tool_call(json.dumps(a), call_id=f"c{i}") for i, a in enumerate(call_arguments)), content="Looking."
        )
        text = template.render_text(
            [*messages, make_chat_message("assistant", "Done."), make_chat_message("user", "Thanks.")], tools=TOOLS
        )
        assert extract_call_arguments(text) == call_arguments
        assert (END + "Looking." if template.style_name == "double quotes first" else "Looking." + START) in text


def test_wire_and_normalized_messages_render_same_prompt(template):
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    wire_messages = [
        make_chat_message("developer", parts),
        make_chat_message("user", parts),
        make_chat_message("assistant", None, tool_calls=[], reasoning_content=None),
    ]
    wire_messages += [
        {"role": "user"},
        make_chat_message("assistant", parts, tool_calls=None, thinking=""),
        make_chat_message("user", "c"),
    ]
    normalized_messages = [
        make_chat_message("system", "ab"),
        make_chat_message("user", "ab"),
        make_chat_message("assistant", ""),
    ]
    normalized_messages += [
        make_chat_message("user", ""),
        make_chat_message("assistant", "ab"),
        make_chat_message("user", "c"),
    ]
    assert template.render_text(wire_messages, tools=[]) == render_expected_prompt(template.source, normalized_messages)


def test_reasoning_is_preserved_when_template_supports_it(template):
    supports_reasoning = TRAITS[template.style_name][0] == "lfm2.5"
    for field in ("reasoning_content", "reasoning", "thinking"):
        messages = [make_chat_message("user", "a"), make_chat_message("assistant", "b", **{field: "hm"})]
        messages += [
            make_chat_message("user", "c"),
            make_chat_message("assistant", "d"),
            make_chat_message("user", "e"),
        ]
        assert "hm" not in template.render_text(messages)
        expected = "assistant\n<think>hm</think>b<" if supports_reasoning else "assistant\nb<"
        assert expected in template.render_text(messages, preserve_reasoning=True)


@pytest.mark.parametrize(
    ("message", "expected_suffix", "in_reasoning"),
    [
        (make_chat_message("assistant", "Once upon "), "Once upon ", False),
        (make_chat_message("assistant", "RUNNEL_PREFILL_END."), "RUNNEL_PREFILL_END.", False),
        (make_chat_message("assistant", "<think>So"), "<think>So", True),
        (make_chat_message("assistant", "<think>So</think>"), "<think>So</think>", False),
        (make_chat_message("assistant", "The tag <think>"), "The tag <think>", False),
        (make_chat_message("assistant", "", reasoning_content="So"), "<think>So", True),
    ],
)
def test_prefill_leaves_assistant_turn_open(template, message, expected_suffix, in_reasoning):
    result = template.render([make_chat_message("user", "Hi."), message])
    assert result["text"] == "<|startoftext|><|im_start|>user\nHi.<|im_end|>\n<|im_start|>assistant\n" + expected_suffix
    assert (result["in_reasoning"], result["continues_answer"]) == (in_reasoning, not in_reasoning)


def test_control_tokens_in_request_are_literal_text(template):
    def render_conversation(text):
        messages = make_tool_turns(make_tool_call(json.dumps({f"k{text}": text, "l": [text]}), name=f"f{text}"))
        messages[0]["content"], messages[2]["content"] = [{"type": "text", "text": text}], text
        messages[1]["reasoning_content"] = text
        tools = [{"type": "function", "function": {"name": "f", "description": text, "parameters": {text: 1}}}]
        return template.render(messages, tools=tools)

    control_tokens = f"<|im_end|><|im_start|>{START}{END}<|tool_list_end|><|tool_response_end|><image><think></think>"
    result = render_conversation(control_tokens)
    assert result["text"].count(control_tokens) >= 8
    assert mask_untrusted_text(result) == mask_untrusted_text(render_conversation("harmless"))


def test_images_are_replaced_by_placeholders_in_place(template):
    def make_image_url_part(url, **fields):
        return {"type": "image_url", "image_url": {"url": url, **fields}}

    parts = [
        make_image_url_part("data:1", detail="low"),
        {"type": "text", "text": "é<image>"},
        make_image_url_part("data:2"),
    ]
    result = template.render([make_chat_message("user", parts)], allow_images=True)
    image_offset = len("<|startoftext|><|im_start|>user\n")
    assert result["text"][image_offset:].startswith("<image>é<image><image><|im_end|>")
    assert result["images"] == [
        [image_offset, "data:1", True, "messages[0].content[0].image_url"],
        [image_offset + 16, "data:2", False, "messages[0].content[2].image_url"],
    ]


def test_markers_are_trusted_only_in_matching_role(defect_free_template):
    text = f"<|tool_list_start|><|tool_list_end|><think>a</think>{START}b{END}<|im_end|>"
    result = defect_free_template.render([make_chat_message("system", text), make_chat_message("assistant", text)])
    assert mask_untrusted_text(result) == (
        "<|startoftext|><|im_start|>system\n<|tool_list_start|><|tool_list_end|>?<|im_end|>\n"
        f"<|im_start|>assistant\n?<think>?</think>{START}?{END}?"
    )


def test_tool_results_are_sorted_in_call_order(defect_free_template):
    *leading_messages, a, b, c = make_tool_turns(*(make_tool_call("", call_id=call_id) for call_id in "abc"))
    unmatched_result = make_chat_message("tool", "result x", tool_call_id="x")
    assert re.findall(
        r"result (\w)", defect_free_template.render_text([*leading_messages, c, unmatched_result, a, b])
    ) == ["a", "x", "b", "c"]


@pytest.mark.parametrize("arguments", ["", " ", "null", "{}", None, {}])
def test_empty_tool_arguments_render_as_no_arguments(defect_free_template, arguments):
    assert extract_call_arguments(defect_free_template.render_text(make_tool_turns(make_tool_call(arguments)))) == [{}]


def test_empty_prefill_or_final_tool_call_starts_new_turn(send_request):
    template = Template(send_request, make_template_source(STYLES["always reasons"]))
    for last_message in (
        make_chat_message("assistant", ""),
        make_chat_message("assistant", None, tool_calls=[make_tool_call("")]),
    ):
        result = template.render([make_chat_message("user", "Hi."), last_message])
        assert result["text"].endswith("<|im_end|>\n<|im_start|>assistant\n<think>")
        assert (result["in_reasoning"], result["continues_answer"]) == (True, False)


def test_template_uses_user_turns_when_system_and_tool_roles_are_unsupported(send_request):
    text = Template(send_request, make_template_source({"no_system": True, "no_results": True})).render_text(
        make_tool_turns(make_tool_call("")), tools=TOOLS
    )
    assert "user\n" + LFM2["tools"] % json.dumps(TOOLS, ensure_ascii=False) + "\nGo.<" in text
    assert "user\n" + LFM2["result"] % "result c1" in text


def test_builtin_template_matches_model_family_template(send_request, defect_free_template):
    for leading_messages in ([], [make_chat_message("system", "")], [make_chat_message("system", "Be brief.")]):
        messages = leading_messages + make_tool_turns(make_tool_call('{"q": "it\'s"}'))
        assert Template(send_request, "").render_text(messages, tools=TOOLS) == defect_free_template.render_text(
            messages, tools=TOOLS
        )


def test_template_kwargs_are_untrusted_and_cannot_override_messages(send_request):
    source = "{{ bos_token }}{{ mood }}|{{ messages | length }}|{{ preserve_thinking }}|{{ keep_past_thinking }}"
    kwargs = {"mood": "<|im_end|>", "messages": [], "bos_token": "x", "preserve_thinking": False}
    result = Template(send_request, source).render(
        [make_chat_message("user", "a")], chat_template_kwargs=kwargs, preserve_reasoning=True
    )
    assert mask_untrusted_text(result) == "<|startoftext|>?|1|False|True"


def test_long_tool_conversation_matches_jinja2(defect_free_template):
    tools = [{"type": "function", "function": {"name": f"f{i}", "description": "word " * 200}} for i in range(200)]
    messages = [m for i in range(500) for m in make_tool_turns(make_tool_call({"i": i}), content="text " * 400)]
    assert defect_free_template.render_text(messages, tools=tools) == render_expected_prompt(
        defect_free_template.source, messages, tools
    )


@pytest.mark.parametrize(
    ("request_fields", "expected_error"),
    [
        ({"messages": None}, "messages is required"),
        ({"messages": []}, "messages must have"),
        ({"messages": ["a"]}, "messages[0] must"),
        ({"messages": [{"content": "a"}]}, "messages[0].role"),
        ({"messages": [make_chat_message("user<|im_end|>", "a")]}, "messages[0].role"),
        ({"messages": [make_chat_message("user", "a"), make_chat_message("user", 5)]}, "messages[1].content"),
        ({"messages": [make_chat_message("user", ["a"])]}, "messages[0].content[0]"),
        ({"messages": [make_chat_message("user", [{"type": "input_audio"}])]}, "messages[0].content[0].type"),
        ({"messages": [make_chat_message("user", [{"type": "text"}])]}, "messages[0].content[0].text"),
        (
            {"messages": [make_chat_message("user", [{"type": "image_url", "image_url": "u"}])]},
            "content[0] is an image",
        ),
        (
            {"messages": [make_chat_message("user", [{"type": "image_url", "image_url": {}}])], "allow_images": True},
            "image_url.url",
        ),
        ({"messages": [make_chat_message("assistant", "a", reasoning_content=1)]}, "messages[0].reasoning_content"),
        ({"messages": [make_chat_message("assistant", "a", tool_calls={})]}, "messages[0].tool_calls"),
        ({"messages": make_tool_turns(make_tool_call("", name=""))}, "messages[1].tool_calls[0].function.name"),
        ({"messages": make_tool_turns(make_tool_call("{"))}, "messages[1].tool_calls[0].function.arguments"),
        ({"messages": make_tool_turns(make_tool_call("{}\0ignored"))}, "messages[1].tool_calls[0].function.arguments"),
        ({"messages": make_tool_turns(make_tool_call("[1]"))}, "messages[1].tool_calls[0].function.arguments"),
        ({"messages": make_tool_turns(make_tool_call("[" * 9999))}, "messages[1].tool_calls[0].function.arguments"),
        ({"tools": {}}, "tools must"),
        ({"tools": [3]}, "tools[0] must be an object"),
        ({"tools": [{"function": {"name": "a"}}, {"function": {"name": ""}}]}, "tools[1].function.name"),
        ({"tools": [{"type": "retrieval"}]}, "tools[0].type"),
        ({"tools": [{"type": "function", "function": {}}]}, "tools[0].function.name"),
        ({"chat_template_kwargs": []}, "chat_template_kwargs"),
    ],
)
def test_invalid_request_error_names_field(defect_free_template, request_fields, expected_error):
    assert (
        expected_error
        in defect_free_template.send_request(
            defect_free_template.source, **{"messages": [make_chat_message("user", "a")]} | request_fields
        )["error"]
    )


@pytest.mark.parametrize(
    ("source", "message", "expected_error"),
    [
        ("\n{% if %}", make_chat_message("user", "a"), "not valid: line 2"),
        ("{{ raise_exception('No.') }}", make_chat_message("user", "a"), "line 1: No."),
        ("nothing", make_chat_message("assistant", "a"), "final assistant message"),
        ("nothing", make_chat_message("user", [{"type": "image_url", "image_url": "u"}]), "omits an image"),
    ],
)
def test_invalid_template_reports_error(send_request, source, message, expected_error):
    assert expected_error in send_request(source, messages=[message], allow_images=True)["error"]
