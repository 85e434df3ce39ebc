"""LFM3 through the server: reasoning opened by the prompt, XML tool calls and untiled images."""

import json

import pytest

from support.models import make_gguf_file, make_mmproj_file, make_scripted_model
from support.models_tokenizer import LFM3_TEMPLATE_FILE
from support.output_parser import make_response_format, make_tool
from support.server import CHAT, Server, extract_choices, make_image_part, make_user_request

NO_THINKING = {"chat_template_kwargs": {"enable_thinking": False}}
SCHEMA = {
    "type": "object",
    "properties": {"days": {"type": "integer", "minimum": 1, "maximum": 9}},
    "required": ["days"],
}
TOOL_CALL = "<tool_call>\n<function=tides>\n<parameter=days>\n3\n</parameter>\n</function>\n</tool_call>"


def make_vision_server(*flags):
    return Server(make_gguf_file("lfm3-vl"), "--mmproj", make_mmproj_file("lfm3-vl"), *flags)


@pytest.fixture(scope="module")
def server():
    with make_vision_server() as server:
        yield server


def count_image_tokens(server, side, **overrides):
    def count_prompt_tokens(*parts):
        return server.chat(make_user_request([*parts, {"type": "text", "text": "?"}]), max_tokens=1)["usage"][
            "prompt_tokens"
        ]

    return count_prompt_tokens(make_image_part(side, **overrides)) - count_prompt_tokens() - 2  # 2 image delimiters


def test_lfm3_parses_reasoning_and_tool_call_with_and_without_streaming():
    with Server(
        make_scripted_model("<think>Look.</think>So. " + TOOL_CALL), "--chat-template-file", LFM3_TEMPLATE_FILE
    ) as server:
        request = make_user_request("When?") | {"tools": [make_tool("tides", SCHEMA) | {"defer_loading": True}]}
        tool_message = {"role": "tool", "content": "", "additional_tools": [make_tool("tides", SCHEMA)]}
        additional_tools_request = {"messages": [*make_user_request("When?")["messages"], tool_message]}
        for response in (server.chat(request), server.stream_chat(request), server.chat(additional_tools_request)):
            [choice] = extract_choices(response)
            assert (choice["reasoning"], choice["content"], choice["finish"]) == ("Look.", "So.", "tool_calls")
            assert choice["calls"] == [("tides", '{"days":3}')]


@pytest.mark.parametrize(
    "thinking", [NO_THINKING, {"reasoning_budget_tokens": 0}, {"reasoning_budget_tokens": 5}], ids=str
)
def test_lfm3_enforces_schema_and_required_tool_with_and_without_reasoning(server, thinking):
    request = make_user_request("Hi") | thinking | {"temperature": 1, "seed": 1, "max_tokens": 200}
    [json_choice] = extract_choices(server.chat(request, response_format=make_response_format(SCHEMA)))
    [tool_call_choice] = extract_choices(
        server.chat(request, tools=[make_tool("f", SCHEMA)], tool_choice="required", parallel_tool_calls=False)
    )
    assert (
        1 <= json.loads(json_choice["content"])["days"] <= 9
        and 1 <= json.loads(tool_call_choice["calls"][0][1])["days"] <= 9
    )
    assert (
        bool(json_choice["reasoning"])
        == bool(tool_call_choice["reasoning"])
        == bool(thinking.get("reasoning_budget_tokens"))
    )


def test_lfm3_tags_in_user_text_are_not_special_tokens(server):
    def count_prompt_tokens(text):
        return server.chat(make_user_request(text), max_tokens=1)["usage"]["prompt_tokens"]

    for tag in ("<tool_call>", "</tool_response>"):
        assert len(server.post("/tokenize", {"content": tag, "parse_special": True})["tokens"]) == 1
        assert count_prompt_tokens("a" + tag) > count_prompt_tokens("a") + 1


def test_lfm3_full_context_length_is_allocated_lazily(server):
    assert server.send("/props").json()["default_generation_settings"]["n_ctx"] == 262144
    with (
        Server(make_gguf_file("lfm3")) as full_context_server,
        Server(make_gguf_file("lfm3"), "-c", 512) as short_context_server,
    ):
        for instance in (full_context_server, short_context_server):
            instance.chat(make_user_request("Hi"), max_tokens=5)
        assert (
            full_context_server.get_resident_mib() < short_context_server.get_resident_mib() + 8
        )  # a fully allocated KV cache would need 512 MiB


def test_lfm3_large_image_is_downscaled_and_logged(server):
    assert count_image_tokens(server, 20) == 16 and count_image_tokens(server, 320) == 100
    assert count_image_tokens(server, 1280, detail="low") == 256
    assert "downscaled" not in server.read_log()
    assert count_image_tokens(server, 1280) == 1024
    assert "1280x1280 is downscaled to 1024x1024, 1024 tokens; --image-max-tokens 1600" in server.read_log()


def test_lfm3_memory_is_linear_in_patches_when_image_max_tokens_is_raised():
    with make_vision_server("--image-max-tokens", 4096) as server:
        baseline_mib = server.get_resident_mib()
        assert count_image_tokens(server, 1792) == 3136
        assert "downscaled" not in server.read_log()
        assert server.get_resident_mib(peak=True) < baseline_mib + 200  # one head's attention matrix needs 600 MiB


@pytest.mark.parametrize("part_type", ["video_url", "video", "input_audio", "audio_url"])
def test_lfm3_rejects_video_and_audio(server, part_type):
    message = server.send(CHAT, make_user_request([{"type": part_type, part_type: {}}])).expect_error(400)["message"]
    assert f"{'video' if 'video' in part_type else 'audio'} input is not supported" in message
