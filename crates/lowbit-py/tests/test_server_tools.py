"""Reasoning and tool calls in `lowbit serve`, with a model that always says the same."""

import json

import pytest
from serving import save_scripted, serve

CALL = ["<tool_call>", '\n{"name": "weather", ', '"arguments": {"city": "Zürich"}}\n', "</tool_call>"]
SCRIPTS = [
    ["<|assistant|>", "<think>", "\nLook it ", "up.\n", "</think>", "\n\nOne moment.\n", *CALL, "<|end|>"],
    ["<|result|>", "It is sunny.", "<|end|>"],
]
TEMPLATE = """\
{%- if tools %}Call these in <tool_call>: {{ tools | tojson }}{% endif %}
{%- for message in messages %}{{ message.content }}
{%- for call in message.tool_calls %}{{ call.function.arguments.city.upper() }}{% endfor %}
{%- endfor %}
{%- if messages[-1].role == "tool" %}<|result|>
{%- else %}<|assistant|>{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}"""


def tool(name, strict=False, **properties):
    parameters = {"type": "object", "properties": properties, "required": [*properties], "additionalProperties": False}
    return {"type": "function", "function": {"name": name, "parameters": parameters, "strict": strict}}


TOOLS = [tool("weather", city={"type": "string"}), tool('ti"me\n', zone={"const": "UTC"})]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serve(save_scripted(tmp_path_factory.mktemp("scripted"), SCRIPTS, TEMPLATE)) as running:
        yield running


def calls(message):
    return [(call.function.name, json.loads(call.function.arguments)) for call in message.tool_calls or []]


def test_reasoning_content_and_calls_come_apart(server):
    (choice,) = server.chat("Weather?", tools=TOOLS).choices
    message = choice.message
    assert (message.reasoning_content, message.content) == ("Look it up.", "One moment.")
    assert (calls(message), choice.finish_reason) == ([("weather", {"city": "Zürich"})], "tool_calls")

    result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "sun"}
    (choice,) = server.chat([{"role": "user", "content": "Weather?"}, message, result], tools=TOOLS).choices
    assert (choice.message.content, choice.message.tool_calls, choice.finish_reason) == ("It is sunny.", None, "stop")


def test_they_come_apart_in_a_stream(server):
    chunks = [chunk.choices[0] for chunk in server.chat("Weather?", tools=TOOLS, stream=True)]
    deltas = [(getattr(c.delta, "reasoning_content", None), c.delta.content or None, calls(c.delta)) for c in chunks]
    assert deltas == [
        (None, None, []),
        ("Look it", None, []),
        (" up.", None, []),
        (None, "One moment.", []),
        (None, None, [("weather", {"city": "Zürich"})]),
        (None, None, []),
    ]
    assert (chunks[-1].finish_reason, chunks[-2].delta.tool_calls[0].index) == ("tool_calls", 0)


def test_without_tools_a_call_is_content_and_thinking_can_be_switched_off(server):
    settings = {"chat_template_kwargs": {"enable_thinking": False}}
    (choice,) = server.chat("Weather?", tools=TOOLS, tool_choice="none", extra_body=settings).choices
    assert choice.message.content == "\n\nOne moment.\n" + "".join(CALL)
    assert not hasattr(choice.message, "reasoning_content") and choice.message.tool_calls is None


@pytest.mark.parametrize(
    "fields",
    [
        {"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": 'ti"me\n'}}},
        {"tools": TOOLS[1:], "tool_choice": "required", "parallel_tool_calls": False},
        {"tools": [tool('ti"me\n', strict=True, zone={"const": "UTC"})], "parallel_tool_calls": False},
    ],
)
def test_a_call_can_be_forced_after_the_reasoning(server, fields):
    (choice,) = server.chat("Weather?", seed=1, **fields).choices
    assert choice.message.reasoning_content == "Look it up."
    assert (calls(choice.message), choice.finish_reason) == ([('ti"me\n', {"zone": "UTC"})], "tool_calls")


def test_a_schema_holds_after_the_reasoning(server):
    response_format = {"type": "json_schema", "json_schema": {"name": "x", "schema": {"const": [1, 2]}}}
    message = server.chat("Weather?", response_format=response_format).choices[0].message
    assert (message.reasoning_content, json.loads(message.content)) == ("Look it up.", [1, 2])


def test_a_stop_string_ends_the_content_and_not_the_reasoning(server):
    message = server.chat("Weather?", stop=".").choices[0].message
    assert (message.reasoning_content, message.content) == ("Look it up.", "One moment")


def test_a_schema_keeps_a_model_from_thinking_if_its_template_does(tmp_path):
    template = "{% if enable_thinking is false %}<think></think>{% endif %}"
    with serve(save_scripted(tmp_path, [["</think>", "<think>", "Hm", "Hm"], ["<|end|>"]], template)) as server:
        response_format = {"type": "json_schema", "json_schema": {"name": "x", "schema": {"const": 1}}}
        settings = {"chat_template_kwargs": {"enable_thinking": False}}
        reply = server.chat("", response_format=response_format, max_tokens=9, extra_body=settings)
        assert reply.choices[0].message.content == "1"


def test_a_strict_call_may_be_followed_by_another(tmp_path):
    script = ["<|assistant|>", "<tool_call>", '{"name": "now", "arguments": {}}', "</tool_call>", "<tool_call>"]
    with serve(save_scripted(tmp_path, [script, ["<|end|>"]], TEMPLATE)) as server:
        message = server.chat("", tools=[tool("now", strict=True)], max_tokens=6).choices[0].message
        assert calls(message) == [("now", {})] * 2


def test_a_template_that_knows_no_calls_still_shows_them(tmp_path):
    """As Granite 3's, whose model spells another marker than the template names."""
    template = "<|tool_call|>{% for message in messages %}{{ message.content }}{% endfor %}<|assistant|>"
    script = ["<|assistant|>", "<tool", '_call>[{"name": "weather", "arguments": {"city": "Paris"}}]', "<|end|>"]
    with serve(save_scripted(tmp_path, [script, ["<|tool_call|>"]], template)) as server:
        first = server.chat("", tools=TOOLS)
        assert calls(first.choices[0].message) == [("weather", {"city": "Paris"})]
        assert server.chat([first.choices[0].message], tools=TOOLS).usage.prompt_tokens > first.usage.prompt_tokens + 40


def test_a_strict_call_may_end_in_a_token_that_goes_on_past_its_json(tmp_path):
    script = ["<|assistant|>", "<tool_call>", '{"name": "now", "arguments": {', "}}\n", "</tool_call>", "<|end|>"]
    with serve(save_scripted(tmp_path, [script], TEMPLATE)) as server:
        reply = server.chat("", tools=[tool("now", strict=True)], temperature=0, max_tokens=9)
        message = reply.choices[0].message
        assert (calls(message), message.content, reply.usage.completion_tokens) == ([("now", {})], None, 5)
