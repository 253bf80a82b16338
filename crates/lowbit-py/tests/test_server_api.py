"""What `lowbit serve` answers to the official client, with SmolLM2."""

import json
import math

import pytest
from serving import openai, serve

QUESTION = "What is the capital of Spain?"
GREEDY = {"temperature": 0, "max_tokens": 12}


@pytest.fixture(scope="module")
def server(smollm2):
    with serve(smollm2, "--quant", "q8_0", "--ctx", 512) as running:
        yield running


def test_a_chat_gets_the_reply_of_run(server, smollm2, command):
    reply = server.chat(QUESTION, **GREEDY)
    (choice,) = reply.choices
    run = command("run", smollm2, "--device", "cpu", "--quant", "q8_0", "-n", 12, "-p", QUESTION)
    assert "Madrid" in run.stdout and choice.message.content + "\n" == run.stdout
    assert (choice.finish_reason, choice.message.role, reply.object) == ("stop", "assistant", "chat.completion")
    assert f"prompt {reply.usage.prompt_tokens} tokens" in run.stderr
    assert reply.usage.total_tokens == reply.usage.prompt_tokens + reply.usage.completion_tokens
    assert [model.id for model in server.client.models.list()] == [reply.model] and "/" not in reply.model

    parts = [{"role": "user", "content": [{"type": "text", "text": QUESTION}]}]
    *chunks, last = server.chat(parts, stream=True, stream_options={"include_usage": True}, **GREEDY)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == choice.message.content
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + ["stop"]
    assert len(chunks) == 1 + reply.usage.completion_tokens and (last.choices, last.usage) == ([], reply.usage)


def test_a_completion_ends_at_a_stop_string_or_its_length(server):
    cut, short = (server.complete("1, 2, 3,", temperature=0, **end) for end in [{"stop": ", 6"}, {"max_tokens": 2}])
    assert (cut.choices[0].text, cut.choices[0].finish_reason) == (" 4, 5", "stop")
    assert (short.choices[0].text, short.choices[0].finish_reason, short.usage.completion_tokens) == (" 4", "length", 2)
    chunks = server.complete("1, 2, 3,", temperature=0, stop=["x", ", 6"], stream=True)
    assert "".join(chunk.choices[0].text for chunk in chunks) == " 4, 5"
    several = server.complete(["1, 2, 3,", "The capital of France is"], n=2, temperature=0, max_tokens=2)
    assert [choice.text[:6] for choice in several.choices] == [" 4", " 4", " Paris", " Paris"]


def test_a_seed_repeats_choices_that_differ(server):
    def draw(seed):
        return [
            choice.text for choice in server.complete("Once", n=3, seed=seed, temperature=1.5, max_tokens=8).choices
        ]

    first = draw(1)
    assert first == draw(1) and len({*first, *draw(2)}) == 6


def test_log_probabilities_are_those_of_transformers(smollm2):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    prompt = [504, 3575, 282, 4649, 314]
    with torch.no_grad():
        model = transformers.AutoModelForCausalLM.from_pretrained(smollm2, dtype=torch.float32)
        expected = model(torch.tensor([prompt])).logits[0, -1].log_softmax(-1).topk(5).values.tolist()
    with serve(smollm2, "--ctx", 64) as server:
        found = server.complete(prompt, temperature=0, max_tokens=1, logprobs=5).choices[0].logprobs
    assert list(found.top_logprobs[0].values()) == pytest.approx(expected, abs=1e-3)
    assert found.token_logprobs == pytest.approx(expected[:1], abs=1e-3)


def test_a_chat_has_log_probabilities_for_each_token(server):
    (choice,) = server.chat(QUESTION, logprobs=True, top_logprobs=3, **GREEDY).choices
    assert b"".join(bytes(entry.bytes) for entry in choice.logprobs.content).decode() == choice.message.content
    for entry in choice.logprobs.content:
        assert (entry.token, entry.logprob) == (entry.top_logprobs[0].token, entry.top_logprobs[0].logprob)
        assert len(entry.top_logprobs) == 3 and sum(math.exp(top.logprob) for top in entry.top_logprobs) <= 1


def test_a_shared_prefix_is_not_run_again(server):
    first, second = (server.complete("word " * 200 + end, temperature=0, max_tokens=1) for end in "ab")
    assert [reply.usage.prompt_tokens_details.cached_tokens for reply in (first, second)] == [0, 192]


def test_a_reply_follows_its_schema_at_any_temperature(server):
    properties = {"city": {"enum": ["Madrid", 'Zü"rich']}, "rank": {"type": "integer", "minimum": 1, "maximum": 9}}
    schema = {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}
    response_format = {"type": "json_schema", "json_schema": {"name": "city", "schema": schema}}
    for choice in server.chat(QUESTION, response_format=response_format, n=4, temperature=2, seed=1).choices:
        found = json.loads(choice.message.content)
        assert list(found) == ["city", "rank"] and choice.finish_reason == "stop"
        assert found["city"] in properties["city"]["enum"] and 1 <= found["rank"] <= 9


def schema_format(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}}


def chain(length):
    """Objects nested through references. Each takes three of the schema's own."""
    links = {str(i): {"type": "object", "properties": {"a": {"$ref": f"#/$defs/{i + 1}"}}} for i in range(length)}
    return {"$ref": "#/$defs/0", "$defs": links | {str(length): {"type": "null"}}}


def test_schemas_at_the_limits_compile(server):
    for schema in [chain(1364), {"type": "object", "properties": dict.fromkeys(range(256), True)}]:
        assert (
            server.chat(QUESTION, max_tokens=6, temperature=0, **schema_format(schema)).choices[0].message.content[0]
            == "{"
        )


def test_the_helper_for_streams_puts_the_choices_together(server):
    messages = [{"role": "user", "content": QUESTION}]
    with server.client.chat.completions.stream(model="", messages=messages, n=2, logprobs=True, **GREEDY) as stream:
        for choice in stream.get_final_completion().choices:
            assert "".join(entry.token for entry in choice.logprobs.content) == choice.message.content


@pytest.mark.parametrize(
    ("fields", "param", "cause"),
    [
        ({"temperature": -1}, "temperature", "not from 0 to 2"),
        ({"temperature": "hot"}, "temperature", "invalid type"),
        ({"max_tokens": 0}, "max_tokens", "not from 1"),
        ({"n": 129}, "n", "128"),
        ({"top_logprobs": 2}, "top_logprobs", "logprobs"),
        ({"stop": ["x"] * 17}, "stop", "limit"),
        ({"logit_bias": {"1": 5}}, "logit_bias", "does not support"),
        ({"temprature": 1}, "temprature", "does not support"),
        ({"stream_options": {"usage": True}}, "stream_options", "unknown field"),
        ({"response_format": {"type": "json_object", "schema": {}}}, "response_format", "json_schema.schema"),
        ({"messages": []}, "messages", "none"),
        ({"messages": [{"role": "wizard", "content": ""}]}, "messages", "role"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "messages", "text"),
        ({"messages": [{"role": "user", "content": "a " * 600}]}, "messages", "context of 512"),
        ({"tools": [{"type": "function", "function": {"name": "f"}}]}, "tools", "chat template"),
        (schema_format({"type": "wizard"}), "response_format", "wizard"),
        (schema_format({"type": "array", "uniqueItems": True}), "response_format", "uniqueItems"),
        (schema_format(chain(1366)), "response_format", "4096 objects"),
        (schema_format({"properties": dict.fromkeys(range(257), True)}), "response_format", "256 properties"),
        (schema_format({"title": "x" * 300_000}), "response_format", "256 KiB"),
    ],
)
def test_what_cannot_be_honoured_is_a_400(server, fields, param, cause):
    with pytest.raises(openai.BadRequestError, match=cause) as refusal:
        server.chat(QUESTION, extra_body=fields)
    assert (refusal.value.param, refusal.value.type) == (param, "invalid_request_error")


@pytest.mark.parametrize(
    ("body", "status", "cause"),
    [
        (b"{", 400, "no JSON object"),
        (b'{"prompt": "\xff"}', 400, "no JSON object"),
        (b'{"prompt": ' + b"[" * 100_000, 400, "recursion"),
        (b'{"prompt": [999999]}', 400, "below 49152"),
        (b'{"prompt": []}', 400, "one or more"),
        (b" " * ((4 << 20) + 1), 413, "4 MiB"),
    ],
    ids=range(6),
)
def test_a_bad_body_is_refused(server, body, status, cause):
    response = server.http.post("/v1/completions", content=body)
    assert response.status_code == status and cause in response.json()["error"]["message"]
