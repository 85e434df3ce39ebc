"""Request fields of other servers that change the output are applied or rejected."""

import pytest

from support.models import make_scripted_model
from support.models_tokenizer import BOS, EOS
from support.server import CHAT, Server, extract_choices, make_user_request

PROMPT = "<|im_start|>user\nGo."
SCRIPT = "One <|tool_list_start|>two<|tool_list_end|> three. Four."


@pytest.fixture(scope="module")
def scripted_server():
    with Server(make_scripted_model(SCRIPT)) as server:
        yield server


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, "One two three. Four."),
        ({"skip_special_tokens": False}, SCRIPT),
        ({"skip_special_tokens": False, "include_stop_str_in_output": True}, SCRIPT + EOS),
        ({"preserved_tokens": ["<|tool_list_end|>"]}, "One two<|tool_list_end|> three. Four."),
        ({"stop": "ree"}, "One two th"),
        ({"stop": "Four", "stop_sequences": ["ree"]}, "One two th"),
        ({"grammar": 0, "guided_json": 0, "mm_processor_kwargs": {}}, "One two three. Four."),
        ({"stop": "ree", "include_stop_str_in_output": True}, "One two three"),
        ({"stop": "ree", "no_stop_trim": True}, "One two three"),
        ({"stop": "<|tool_list_start|>", "include_stop_str_in_output": True}, "One <|tool_list_start|>"),
    ],
)
def test_completion_text_follows_detokenization_fields(scripted_server, fields, expected):
    request = {"prompt": PROMPT, "max_tokens": 100} | fields
    assert scripted_server.post("/v1/completions", request)["choices"][0]["text"] == expected
    chunks = scripted_server.send("/completion", request | {"stream": True}).parse_events()
    assert "".join(chunk["content"] for chunk in chunks) == expected


def test_chat_content_follows_detokenization_fields(scripted_server):
    request = make_user_request("Go.") | {
        "skip_special_tokens": False,
        "stop": "ree",
        "include_stop_str_in_output": True,
    }
    for response in (scripted_server.chat(request), scripted_server.stream_chat(request)):
        assert extract_choices(response)[0]["content"] == "One <|tool_list_start|>two<|tool_list_end|> three"


def test_completion_omits_bos_when_add_special_tokens_is_false(text_server):
    request = {"prompt": "Go", "n_predict": 1}
    assert text_server.post("/completion", request)["prompt"] == BOS + "Go"
    assert text_server.post("/completion", request | {"add_special_tokens": False})["prompt"] == "Go"


@pytest.mark.parametrize(
    ("fields", "reasoning"),
    [
        ({}, "Hm."),
        ({"include_reasoning": False}, ""),
        ({"enable_thinking": False}, ""),
        ({"reasoning": {"effort": "none"}}, ""),
    ],
)
def test_chat_omits_reasoning_on_request(fields, reasoning):
    with Server(make_scripted_model("<think>Hm.</think>Yes.")) as server:
        choice = extract_choices(server.chat(make_user_request("Go.") | fields))[0]
    assert (choice["reasoning"], choice["content"]) == (reasoning, "Yes.")


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("allowed_token_ids", [5, 6]),
        ("truncate_prompt_tokens", 2),
        ("chat_template", "{{ messages }}"),
        ("documents", [{"text": "a"}]),
        ("mm_processor_kwargs", {"max_tiles": 1}),
        ("regex", "a+"),
        ("echo", True),
        ("web_search_options", {}),
        ("text", {"type": "json_schema", "schema": {"enum": [7]}}),
        ("output_config", {"type": "json_schema", "schema": {"enum": [7]}}),
        ("tools", [{"type": "function", "function": {"name": "f"}, "defer_loading": True}]),
        ("messages", [{"role": "user", "content": "Go.", "images": ["AAAA"]}]),
        ("add_special_tokens", True),
    ],
)
def test_chat_rejects_unsupported_field(text_server, field, value):
    assert (
        field
        in text_server.send(CHAT, make_user_request("Go.") | {"max_tokens": 1, field: value}).expect_error(400)[
            "message"
        ]
    )


@pytest.mark.parametrize(("max_tokens", "choice_count", "step_count"), [(1, 1, 0), (2, 1, 1), (5, 3, 12)])
def test_decode_rate_excludes_first_token_of_each_choice(text_server, max_tokens, choice_count, step_count):
    timings = text_server.chat(make_user_request("Go."), max_tokens=max_tokens, n=choice_count, ignore_eos=True)[
        "timings"
    ]
    assert timings["predicted_n"] == max_tokens * choice_count
    assert timings["predicted_per_second"] * timings["predicted_ms"] / 1000 == pytest.approx(step_count)


def test_chat_applies_max_output_tokens(text_server):
    response = text_server.chat(make_user_request("Go."), max_output_tokens=3, ignore_eos=True)
    assert response["usage"]["completion_tokens"] == 3


def test_chat_marks_failed_tool_result(text_server):
    def render_prompt(**fields):
        call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
        messages = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "tool_call_id": "1", **fields}]
        return text_server.post("/apply-template", {"messages": make_user_request("Go.")["messages"] + messages})

    assert render_prompt(content="denied", is_error=True) == render_prompt(content="Error: denied")


def test_ollama_applies_or_rejects_top_level_sampling_fields(scripted_server):
    request = make_user_request("Go.") | {"stream": False}
    assert scripted_server.post("/api/chat", request | {"stop": ["ree"]})["message"]["content"] == "One two th"
    response = scripted_server.send("/api/chat", request | {"allowed_token_ids": [5]})
    assert response.status == 400 and "allowed_token_ids" in response.text
