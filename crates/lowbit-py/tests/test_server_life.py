"""Who may use `lowbit serve`, and how it bears load, with a small random model."""

import asyncio
import json
import random
import re
import signal
import time
from pathlib import Path

import pytest
from serving import httpx, openai, save_random, serve

ENDLESS = {"max_tokens": 60_000, "extra_body": {"ignore_eos": True}, "stream": True}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_random(tmp_path_factory.mktemp("random"))


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_a_web_page_needs_its_origin_allowed(model):
    with serve(model, "--allow-origin", "https://friend.example") as server:

        def get(**headers):
            return server.http.get("/v1/models", headers=headers)

        for host in [f"localhost:{server.port}", "LOCALHOST", "[::1]:80"]:
            assert get(host=host).status_code == 200
        for headers in [{"host": "localhost.other.example"}, {"origin": "https://other.example"}, {"origin": "null"}]:
            response = get(**headers)
            assert response.status_code == 403 and "access-control-allow-origin" not in response.headers
        friend = {"origin": "https://friend.example"}
        for response in [get(**friend), server.http.options("/v1/completions", headers=friend)]:
            assert response.is_success and response.headers["access-control-allow-origin"] == friend["origin"]


def test_another_address_needs_a_key(model, command, monkeypatch):
    monkeypatch.delenv("LOWBIT_API_KEY", raising=False)
    refused = command("serve", model, "--host", "0.0.0.0", "--port", 0)
    assert refused.returncode == 1 and "--api-key" in refused.stderr
    with serve(model, "--api-key", "sesame") as server:
        with pytest.raises(openai.AuthenticationError):
            server.complete("a")
        assert [server.http.get(path).status_code for path in ["/health", "/metrics"]] == [200, 401]
        assert server.client.with_options(api_key="sesame").completions.create(model="", prompt="a").choices


def test_sampling_defaults_to_what_the_model_recommends(tmp_path, command):
    save_random(tmp_path)
    (tmp_path / "generation_config.json").write_text(json.dumps({"do_sample": True, "top_k": 1}))
    assert command("quantize", tmp_path, tmp_path / "model.gguf", "--type", "f32").returncode == 0
    for path in [tmp_path, tmp_path / "model.gguf"]:
        with serve(path) as server:
            settings = [{"temperature": 0}, {}, {"seed": 1, "extra_body": {"top_k": 0}}]
            greedy, default, free = (server.complete("a", **fields).choices[0].text for fields in settings)
            assert greedy == default != free


def test_a_full_queue_is_a_429_and_a_client_that_leaves_frees_its_place(model):
    with serve(model, "--parallel", 1, "--queue", 1) as server:
        running, waiting = server.complete("a", **ENDLESS), server.complete("b", **ENDLESS)
        wait_until(lambda: server.metric("requests_waiting") == 1 and server.metric("kv_cache_used_tokens") > 0)
        with pytest.raises(openai.RateLimitError):
            server.complete("c")
        running.close()
        waiting.close()
        with pytest.raises(openai.APITimeoutError):
            wait_until(lambda: server.metric("requests_cancelled_total") == 2)
            server.complete("d", timeout=0.2, **ENDLESS | {"stream": False})
        wait_until(lambda: server.metric("requests_cancelled_total") == 3)
        assert server.metric("kv_cache_used_tokens") == 0


def test_a_whole_response_holds_only_so_many_log_probabilities(model):
    with serve(model) as server, pytest.raises(openai.BadRequestError, match="need a stream"):
        server.complete("a", n=128, logprobs=20, **ENDLESS | {"stream": False, "max_tokens": 100})


def test_sigterm_finishes_what_is_running_and_nothing_is_logged(model):
    with serve(model, "-vv") as server:
        stream = server.complete("swordfish", **ENDLESS | {"max_tokens": 3000}, stream_options={"include_usage": True})
        server.process.send_signal(signal.SIGTERM)
        *_, last = stream
        assert last.usage.completion_tokens == 3000
        assert "swordfish" not in server.process.stderr.read() and server.process.wait() == 0


def test_many_clients_on_a_small_cache_get_the_replies_that_they_get_alone(model):
    rng = random.Random(1)
    starts = [[rng.randrange(256) for _ in range(length)] for length in (0, 64, 150)]
    prompts = [rng.choice(starts) + [rng.randrange(256) for _ in range(rng.randint(1, 90))] for _ in range(40)]
    greedy = {"model": "", "temperature": 0, "max_tokens": 100, "extra_body": {"ignore_eos": True}}

    async def visit(client, alone):
        index, habit = rng.randrange(len(prompts)), rng.choice(["waits", "streams", "leaves"])
        await asyncio.sleep(rng.random() / 5)
        if habit == "waits":
            text = (await client.completions.create(prompt=prompts[index], **greedy)).choices[0].text
        else:
            text, patience = "", rng.randrange(30)
            async with await client.completions.create(prompt=prompts[index], stream=True, **greedy) as chunks:
                async for chunk in chunks:
                    text += chunk.choices[0].text
                    if habit == "leaves" and len(text) > patience:
                        assert alone[index].startswith(text)
                        return
        assert text == alone[index]

    async def crowd(url, alone):
        http = httpx.AsyncClient(trust_env=False, timeout=300, limits=httpx.Limits(max_connections=200))
        async with openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0, http_client=http) as client:
            await asyncio.gather(*(visit(client, alone) for _ in range(200)))

    with serve(model, "--ctx", 384, "--cache-tokens", 1024, "--parallel", 32) as server:
        alone = [server.client.completions.create(prompt=prompt, **greedy).choices[0].text for prompt in prompts]
        assert len(set(alone)) == len(prompts)
        memory = []
        for _ in range(4):
            asyncio.run(crowd(server.url, alone))
            wait_until(lambda: server.metric("requests_running") + server.metric("kv_cache_used_tokens") == 0)
            status = Path(f"/proc/{server.process.pid}/status").read_text()
            memory.append(int(re.search(r"RssAnon:\s+(\d+) kB", status)[1]))
        assert server.metric("preemptions_total") > 0 and server.metric("prompt_tokens_cached_total") > 0
        assert memory[-1] < memory[1] + 4096, memory
