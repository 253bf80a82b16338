"""Each family's syntax of reasoning and tool calls in `lowbit serve`: parsed, and enforced."""

import enum
import json
import re
import subprocess
import sys
from dataclasses import dataclass
from typing import Literal

import pydantic
import pytest
from serving import save_reciter, serve

import lowbit

ARGUMENTS = {"city": "Zü 'r", "days": 2, "hourly": True, "unit": "C"}
JSON = json.dumps(ARGUMENTS, ensure_ascii=False)
CALL = json.dumps({"name": "weather", "arguments": ARGUMENTS})  # with an escape for the ü
# After its scripts a model babbles, and these close whatever it has opened.
CLOSERS = ['"', "'", "]", "}", ")", ",", "\n</parameter>"]
# The lengths of the prompts that bring on a call, an answer in JSON, and babble.
CALLS, ANSWERS, BABBLES = 1, 400, 800


@dataclass
class Family:
    signs: str  # what its template shows
    markers: list[str]
    call: str
    reasoning: str = ""
    answer: str = "[1, 2]"


HARMONY = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
FAMILIES = {
    "qwen3.5": Family(
        "<tool_call><function= enable_thinking tool_calls",
        ["<think>", "</think>", "<tool_call>", "</tool_call>"],
        "\n\n<tool_call>\n<function=weather>\n"
        + "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in ARGUMENTS.items())
        + "</function>\n</tool_call>",
        reasoning="<think>\nHm.\n</think>",
    ),
    "gemma4": Family(
        "<|tool_call> enable_thinking tool_calls",
        ["<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", '<|"|>'],
        '<|tool_call>call:weather{city:<|"|>Zü \'r<|"|>,days:2,hourly:true,unit:<|"|>C<|"|>}<tool_call|>',
        reasoning="<|channel>thought\nHm.\n<channel|>",
    ),
    "gpt-oss": Family(
        "<|channel|> tool_calls",
        ["<|start|>", "<|channel|>", "<|message|>", "<|constrain|>", "<|end|>"],
        f"<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{JSON}",
        reasoning=HARMONY,
        answer="<|channel|>final<|message|>[1, 2]",
    ),
    "lfm2": Family(
        "List of tools: ",
        ["<|tool_call_start|>", "<|tool_call_end|>"],
        "<|tool_call_start|>[weather(city='Zü \\'r', days=2, hourly=True, unit=\"C\")]<|tool_call_end|>",
    ),
    "phi4-mini": Family("<|/tool|>", ["<|tool_call|>", "<|/tool_call|>"], f"<|tool_call|>[{CALL}]<|/tool_call|>"),
    "granite4": Family("<tool_call> tool_calls", ["<tool_call>", "</tool_call>"], f"<tool_call>\n{CALL}\n</tool_call>"),
    "mistral": Family("[ARGS] tool_calls", ["[TOOL_CALLS]", "[ARGS]"], f"[TOOL_CALLS]weather[ARGS]{JSON}"),
}


class Strict(pydantic.BaseModel, extra="forbid", strict=True):
    pass


class Weather(Strict):
    city: str
    days: int
    hourly: bool = False
    note: str | None = None
    unit: Literal["C", "F"]


class Kind(enum.Enum):
    SHORT = "a"
    LONG = "a'b<"


class Stop(Strict):
    kind: Kind
    place: str = ""
    then: list["Stop"] = []


class Trip(Strict):
    kind: Kind | None
    stops: list[Stop]
    count: int = pydantic.Field(ge=3, le=5)


class Code(Strict):
    """No bare text can be held to its pattern."""

    code: str = pydantic.Field(pattern="^[0-9]{2}$")


MODELS = {"weather": Weather, "trip": Trip, "code": Code}


def tool(name, strict=False):
    return {
        "type": "function",
        "function": {"name": name, "parameters": MODELS[name].model_json_schema(), "strict": strict},
    }


def save(folder, family, template="{{ messages[-1].content }}"):
    scripts = {CALLS: family.reasoning + family.call, ANSWERS: family.reasoning + family.answer}
    return save_reciter(folder, scripts, BABBLES, family.markers, CLOSERS, f"{{# {family.signs} #}}{template}")


@pytest.fixture(scope="module", params=FAMILIES)
def served(request, tmp_path_factory):
    family = FAMILIES[request.param]
    with serve(save(tmp_path_factory.mktemp("reciter"), family)) as server:
        yield server, family


def calls(message):
    return [(call.function.name, json.loads(call.function.arguments)) for call in message.tool_calls or []]


@pytest.mark.parametrize(("choice", "strict"), [("auto", False), ("auto", True), ("required", False)])
def test_a_call_in_the_familys_own_syntax_is_allowed_and_parsed(served, choice, strict):
    server, family = served
    fields = {"tools": [tool("weather", strict), tool("trip")], "tool_choice": choice, "temperature": 0}
    (whole,) = server.chat("x" * CALLS, **fields).choices
    assert (calls(whole.message), whole.finish_reason) == ([("weather", ARGUMENTS)], "tool_calls")
    assert not whole.message.content

    deltas = [chunk.choices[0].delta for chunk in server.chat("x" * CALLS, stream=True, **fields)]
    assert [call for delta in deltas for call in calls(delta)] == [("weather", ARGUMENTS)]
    reasoning = "".join(getattr(delta, "reasoning_content", "") for delta in deltas)
    assert reasoning == getattr(whole.message, "reasoning_content", "") == ("Hm." if family.reasoning else "")


@pytest.mark.parametrize("wanted", [[1, 2], {"other": None}])
def test_a_schema_holds_after_the_reasoning(served, wanted):
    server, family = served
    response_format = {"type": "json_schema", "json_schema": {"name": "x", "schema": {"const": wanted}}}
    message = server.chat("x" * ANSWERS, response_format=response_format, temperature=0).choices[0].message
    assert json.loads(message.content) == wanted
    assert getattr(message, "reasoning_content", "") == ("Hm." if family.reasoning else "")


@pytest.mark.parametrize("name", MODELS)
def test_any_forced_call_follows_its_schema(served, name):
    server, _ = served
    fields = {"tools": [tool(name)], "tool_choice": "required", "parallel_tool_calls": False}
    choices = server.chat("x" * BABBLES, n=16, seed=1, **fields).choices
    ended = [choice for choice in choices if choice.finish_reason != "length"]
    assert len(ended) >= 8
    for choice in ended:
        assert not choice.message.content
        (call,) = choice.message.tool_calls
        MODELS[call.function.name].model_validate_json(call.function.arguments)


@pytest.mark.parametrize("name", ["gemma4", "gpt-oss"])
def test_the_command_and_the_module_give_the_answer_of_a_reply_in_channels(tmp_path, name):
    folder, prompt = save(tmp_path, FAMILIES[name]), "x" * ANSWERS
    assert lowbit.Model(folder, device="cpu").generate([[{"role": "user", "content": prompt}]]) == ["[1, 2]"]
    command = [sys.executable, "-m", "lowbit", "run", folder, "--device", "cpu", "--temp", "0", "-p", prompt]
    run = subprocess.run(command, capture_output=True, text=True, check=True)
    assert run.stdout == "[1, 2]\n" and "Hm.\n" in run.stderr


@pytest.mark.parametrize(
    ("name", "shown"),
    [
        ("lfm2", 'So<|tool_call_start|>[weather(city="<|tool_call_end|>", hourly=True)]<|tool_call_end|>'),
        (
            "phi4-mini",
            'So<|tool_call|>[{"name":"weather","arguments":{"city":"<|tool_call_end|>","hourly":true}}]<|/tool_call|>',
        ),
    ],
)
def test_a_template_that_writes_no_calls_gets_them_in_the_content(tmp_path, name, shown):
    """The markers are tokens, and their spelling in an argument is not."""
    family = FAMILIES[name]
    template = "{% if messages[-1].content.startswith('!') %}{{ raise_exception(messages[0].tools) }}{% endif %}"
    with serve(save(tmp_path, family, template + "{{ messages[-1].content }}")) as server:
        function = {"name": "weather", "arguments": json.dumps({"city": "<|tool_call_end|>", "hourly": True})}
        message = {"role": "assistant", "content": "So", "tool_calls": [{"type": "function", "function": function}]}
        usage = server.chat([message], tools=[tool("weather")], max_tokens=1).usage
        assert usage.prompt_tokens == len(shown) - sum(len(marker) - 1 for marker in family.markers)
        if name == "phi4-mini":
            with pytest.raises(Exception, match=re.escape('[{"name":"weather","parameters"')):
                server.chat("!", tools=[tool("weather")])
