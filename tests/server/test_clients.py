"""Compatibility with the unmodified OpenAI SDK and LangChain."""

import json

import pydantic
import pytest

from support.models import make_scripted_model
from support.server import Server

TOOL_CALL = '<|tool_call_start|>[Weather(city="Oslo", days=3)]<|tool_call_end|>'
REPORT_JSON = '{"sky": "rain", "degrees": 7}'
USER_MESSAGE = {"role": "user", "content": "What is the weather in Oslo?"}
TOOL_MESSAGE = {"role": "tool", "tool_call_id": "1", "content": "rain"}


class Weather(pydantic.BaseModel):
    """Current weather."""

    city: str
    days: int


class Report(pydantic.BaseModel):
    sky: str
    degrees: int


@pytest.fixture(scope="module")
def server():
    with Server(
        make_scripted_model(f"<think>Ask.</think>{TOOL_CALL}", REPORT_JSON), "--api-key", "key", "-c", 1024
    ) as instance:
        yield instance


@pytest.fixture(scope="module")
def openai():
    import openai

    return openai


@pytest.fixture
def client(openai, server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="key", max_retries=0) as instance:
        yield instance


@pytest.mark.parametrize("method_name", ["create", "parse", "stream"])
def test_openai_sdk_completes_tool_calling_loop(openai, client, method_name):
    def create_completion(messages):
        fields = {"model": "any", "messages": messages, "tools": [openai.pydantic_function_tool(Weather)]}
        if method_name != "stream":
            return getattr(client.chat.completions, method_name)(**fields)
        with client.chat.completions.stream(**fields, stream_options={"include_usage": True}) as stream:
            return stream.get_final_completion()

    first = create_completion([USER_MESSAGE]).choices[0]
    [call] = first.message.tool_calls
    assert (first.finish_reason, first.message.content, first.message.reasoning_content) == ("tool_calls", None, "Ask.")
    assert (call.function.name, json.loads(call.function.arguments)) == ("Weather", {"city": "Oslo", "days": 3})
    if method_name != "create":
        assert call.function.parsed_arguments == Weather(city="Oslo", days=3)

    second = create_completion([USER_MESSAGE, first.message, TOOL_MESSAGE | {"tool_call_id": call.id}])
    assert (second.choices[0].finish_reason, second.choices[0].message.content) == ("stop", REPORT_JSON)
    assert second.usage.prompt_tokens_details.cached_tokens > 0


def test_openai_sdk_parses_output_into_pydantic_model(client):
    response = client.chat.completions.parse(model="any", messages=[USER_MESSAGE, TOOL_MESSAGE], response_format=Report)
    assert response.choices[0].message.parsed == Report(sky="rain", degrees=7)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # the SDK deprecates /v1/completions
def test_responses_pass_openai_sdk_validation(openai, client):
    fields = {"model": "any", "messages": [USER_MESSAGE], "tools": [openai.pydantic_function_tool(Weather)]}
    fields |= {"logprobs": True, "top_logprobs": 2}
    openai.types.chat.ChatCompletion.model_validate(client.chat.completions.create(**fields).to_dict())
    for chunk in client.chat.completions.create(**fields, stream=True, stream_options={"include_usage": True}):
        openai.types.chat.ChatCompletionChunk.model_validate(chunk.to_dict())
    text = client.completions.create(model="any", prompt="a", max_tokens=2, logprobs=1)
    openai.types.Completion.model_validate(text.to_dict())
    assert [model.owned_by for model in client.models.list()] == ["runnel"]


def test_openai_sdk_raises_typed_exceptions(openai, client):
    with pytest.raises(openai.BadRequestError, match="exceeds the available context size"):
        client.chat.completions.create(model="any", messages=[USER_MESSAGE] * 200, stream=True)
    with pytest.raises(openai.AuthenticationError):
        client.with_options(api_key="wrong").models.list()


def test_langchain_supports_tools_streaming_and_structured_output(server):
    from langchain_openai import ChatOpenAI

    model = ChatOpenAI(base_url=f"{server.url}/v1", api_key="key", model="any", max_retries=0, stream_usage=True)
    with_tools = model.bind_tools([Weather])
    tool_call_message = with_tools.invoke([USER_MESSAGE])
    assert [(call["name"], call["args"]) for call in tool_call_message.tool_calls] == [
        ("Weather", {"city": "Oslo", "days": 3})
    ]

    history = [USER_MESSAGE, tool_call_message, TOOL_MESSAGE | {"tool_call_id": tool_call_message.tool_calls[0]["id"]}]
    first, *rest = with_tools.stream(history)
    streamed = sum(rest, first)
    assert streamed.content == REPORT_JSON and streamed.usage_metadata["output_tokens"] > 0
    assert model.with_structured_output(Report).invoke(history) == Report(sky="rain", degrees=7)
