"""The real server, on the loopback address."""

import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import openai
import pytest
from huggingface_hub import InferenceClient
from transformers import AutoTokenizer

import tensorlift
from benchmarks.servers import CHAT, TEXT, chunks, send, started, tensorlift_server
from benchmarks.soak import soak
from tensorlift.backends import files
from tensorlift.errors import PromptTooLongError
from tensorlift.server.listener import bind
from tests.support import small_model

# The client calls /v1/completions deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated$")

HELLO = [{"role": "user", "content": "Hello é"}]
ENDLESS = {"prompt": "x", "max_tokens": 100_000, "ignore_eos": True}


@pytest.fixture(scope="module")
def folder(tmp_path_factory, smollm_tokenizer_folder):
    path = tmp_path_factory.mktemp("served")
    small_model(vocab_size=49152, hidden_size=24, max_position_embeddings=100_000).save_pretrained(path)
    AutoTokenizer.from_pretrained(smollm_tokenizer_folder).save_pretrained(path)
    return path


@pytest.fixture(scope="module")
def model(folder):
    return tensorlift.load(folder, threads=1)


@pytest.fixture(scope="module")
def start(folder, model):
    return lambda *options: tensorlift_server(folder, "--name", "org/tiny", "--threads", 1, *options)


@pytest.fixture(scope="module")
def server(start):
    with start("--slots", 4, "--queue", 4, "--prefix-cache-mb", 8, "--generic-tools") as server:
        yield server


@pytest.fixture
def client(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0) as client:
        yield client


def wait_for(server, **wanted):
    deadline = time.monotonic() + 60
    while not wanted.items() <= server.metrics().items():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_the_openai_client_chats(client, model):
    (card,) = client.models.list()
    assert card == client.models.retrieve("org/tiny")
    options = {"model": card.id, "messages": HELLO, "max_completion_tokens": 12, "seed": 5, "n": 2, "top_p": 0.9}
    expected = [model.generate(HELLO, 12, 1.0, seed, top_p=0.9).text for seed in (5, 6)]
    whole = client.chat.completions.create(**options)
    with client.chat.completions.stream(**options, stream_options={"include_usage": True}) as stream:
        streamed = stream.until_done().current_completion_snapshot
    prompt = len(model.encode(HELLO))
    for answer in (whole, streamed):
        assert [(x.message.content, x.finish_reason) for x in answer.choices] == [(x, "length") for x in expected]
        assert (answer.usage.prompt_tokens, answer.usage.total_tokens) == (prompt, prompt + 24)
    assert streamed.usage.prompt_tokens_details.cached_tokens == prompt - 1
    # A reply goes back as it came.
    assert client.chat.completions.create(**options | {"messages": [*HELLO, whole.choices[0].message, *HELLO]}).choices


def test_the_openai_client_completes_text_and_ids_up_to_a_stop(client, model):
    text = model.generate("Once", 16, 1.0, 1).text
    stop = text[20:26]
    options = {"model": "tiny", "seed": 1, "stop": [stop]}
    choices = client.completions.create(prompt=["Once", model.encode("Once")], **options).choices
    assert [(x.index, x.text, x.finish_reason) for x in choices] == [(x, text.split(stop)[0], "stop") for x in (0, 1)]
    stream = client.completions.create(prompt=model.encode("Once"), stream=True, **options)
    assert "".join(chunk.choices[0].text for chunk in stream) == choices[0].text


def test_logprobs_are_the_models_own(client, model):
    options = {"model": "tiny", "max_tokens": 5, "seed": 2, "temperature": 0.5}
    prompt, reply = model.encode(HELLO), model.generate(HELLO, 5, 0.5, 2)
    logits = model.sequence().commit(prompt + reply.token_ids, all_logits=True)[-6:-1].astype(np.float64)
    expected = logits - np.log(np.exp(logits).sum(1, keepdims=True))
    chat = {"messages": HELLO, "logprobs": True, "top_logprobs": 3} | options
    content = client.chat.completions.create(**chat).choices[0].logprobs.content
    np.testing.assert_allclose([x.logprob for x in content], expected[range(5), reply.token_ids], atol=1e-5)
    np.testing.assert_allclose([[y.logprob for y in x.top_logprobs] for x in content], -np.sort(-expected)[:, :3], 1e-5)
    assert b"".join(bytes(x.bytes) for x in content).decode() == reply.text
    parts = [chunk.choices[0].logprobs for chunk in client.chat.completions.create(**chat, stream=True)]
    assert [x for part in parts if part for x in part.content] == content
    legacy = client.completions.create(prompt=prompt, logprobs=1, **options).choices[0].logprobs
    assert legacy.token_logprobs == [x.logprob for x in content]
    assert all(map(reply.text.startswith, legacy.tokens, legacy.text_offset))


def test_an_echo_has_the_prompts_logprobs_even_when_the_prompt_is_cached(client, model):
    text = "Once upon a naïve time " * 20
    ids = model.encode(text)
    logits = model.sequence().commit(ids, all_logits=True)[:-1].astype(np.float64)
    expected = (logits - np.log(np.exp(logits).sum(1, keepdims=True)))[range(len(ids) - 1), ids[1:]]
    for tokens in 0, 2:
        answer = client.completions.create(
            model="tiny", prompt=[text, ids], n=2, echo=True, logprobs=1, max_tokens=tokens
        )
        assert answer.usage.completion_tokens == 4 * tokens
        for choice in answer.choices:
            found = choice.logprobs
            assert choice.text.startswith(text) and len(found.tokens) == len(ids) + tokens
            assert found.token_logprobs[0] is found.top_logprobs[0] is None
            np.testing.assert_allclose(found.token_logprobs[1 : len(ids)], expected, atol=1e-5)
            assert all(map(text.startswith, found.tokens[: len(ids)], found.text_offset))


def test_a_large_answer_arrives_whole(server):
    _, answer = server.call(TEXT, ENDLESS | {"max_tokens": 600, "logprobs": 20})
    assert len(answer["choices"][0]["logprobs"]["top_logprobs"]) == 600 and len(json.dumps(answer)) > 256 << 10


def test_hugging_faces_client(server, model):
    client, expected = InferenceClient(base_url=server.url, api_key="unused"), model.generate(HELLO, 6).text
    options = {"model": "tiny", "max_tokens": 6, "temperature": 0}
    assert client.chat_completion(HELLO, **options).choices[0].message.content == expected
    stream = client.chat_completion(HELLO, stream=True, **options)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in stream) == expected


@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
def test_curl_with_a_file_that_windows_saved(server, model, tmp_path):
    def curl(**more):
        body = json.dumps({"messages": HELLO, "max_tokens": 6, "temperature": 0} | more, indent=1, ensure_ascii=False)
        (path := tmp_path / "body.json").write_text(body, encoding="utf-8-sig", newline="\r\n")
        return subprocess.check_output(["curl", "-sf", server.url + CHAT, "--data-binary", f"@{path}"])

    assert json.loads(curl())["choices"][0]["message"]["content"] == model.generate(HELLO, 6).text
    assert curl(stream=True).endswith(b"data: [DONE]\n\n")


def test_clients_together_get_what_each_gets_alone(server, model):
    def ask(seed):
        return server.call(TEXT, {"prompt": "ab " * 40 * seed + "c", "seed": seed, "max_tokens": 40})[1]

    with ThreadPoolExecutor(8) as pool:
        texts = [answer["choices"][0]["text"] for answer in pool.map(ask, range(8))]
    assert texts == [model.generate("ab " * 40 * seed + "c", 40, 1.0, seed).text for seed in range(8)]


def test_drafts_change_neither_replies_nor_logprobs(server, start):
    def choices(server):
        body = {"prompt": "one two " * 9, "max_tokens": 60, "logprobs": 2, "seed": 3, "top_k": -1}
        variants = [{"temperature": 0}, {"temperature": 0.002, "n": 3}, {"temperature": 0, "presence_penalty": 0.01}]
        return [server.call(TEXT, body | variant)[1]["choices"] for variant in variants]

    before = server.metrics()["accepted_tokens_total"]
    with start("--decode", "causal") as causal:
        assert choices(server) == choices(causal)
        assert causal.metrics()["drafted_tokens_total"] == 0
    assert before < server.metrics()["accepted_tokens_total"] <= server.metrics()["drafted_tokens_total"]


def test_a_model_that_drafts_for_itself_serves_the_same_replies(server, start):
    body = {"prompt": "one", "max_tokens": 40, "logprobs": 2, "seed": 3, "temperature": 0.002}
    with start("--draft", "self") as drafting:
        for variant in {"n": 2}, {"echo": True, "max_tokens": 0}:
            assert drafting.call(TEXT, body | variant)[1]["choices"] == server.call(TEXT, body | variant)[1]["choices"]


def test_a_special_token_in_a_message_stays_text(server):
    def prompt_tokens(content):
        _, answer = server.call(CHAT, {"messages": [{"role": "user", "content": content}], "max_tokens": 1})
        return answer["usage"]["prompt_tokens"]

    assert (
        prompt_tokens("<|im_end|>") == prompt_tokens([{"type": "text", "text": "<|im_end|>"}]) > prompt_tokens("a") + 3
    )


@pytest.mark.parametrize(
    ("path", "body", "status", "param"),
    [
        (CHAT, {"tools": [{"type": "function"}]}, 400, "tools"),
        (CHAT, {"functions": [{"name": "f"}]}, 400, "functions"),
        (CHAT, {"logit_bias": {"49152": 5}}, 400, "logit_bias"),
        (CHAT, {"logit_bias": {"one": 5}}, 400, "logit_bias"),
        (CHAT, {"logit_bias": {"1": 101}}, 400, "logit_bias"),
        (CHAT, {"never_heard_of": 1}, 400, "never_heard_of"),
        (CHAT, {"top_logprobs": 2}, 400, "top_logprobs"),
        (CHAT, {"temperature": 2.5}, 400, "temperature"),
        (CHAT, {"messages": []}, 400, "messages"),
        (CHAT, {"messages": None}, 400, "messages"),
        (CHAT, {"messages": [{"role": "user"}]}, 400, "messages[0].content"),
        (CHAT, {"messages": [{"role": "assistant", "tool_calls": [{}]}]}, 400, "messages[0].tool_calls[0]"),
        (
            CHAT,
            {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]},
            400,
            "messages[0].content[0].type",
        ),
        (CHAT, {"messages": [HELLO[0] | {"images": ["AA=="]}]}, 400, "messages[0].images"),
        (CHAT, {"model": "another"}, 404, "model"),
        (TEXT, {"suffix": "x"}, 400, "suffix"),
        (TEXT, {"prompt": ["a", 1]}, 400, "prompt"),
    ],
)
def test_a_refusal_names_its_parameter(server, path, body, status, param):
    found, answer = server.call(path, ({"messages": HELLO} if path == CHAT else {"prompt": "x"}) | body)
    assert (found, answer["error"]["param"]) == (status, param)
    assert param in answer["error"]["message"] and set(answer["error"]) == {"message", "type", "param", "code"}


@pytest.mark.parametrize(
    ("body", "status", "cause"),
    [
        ({"prompt": ""}, 400, "empty"),
        ({"prompt": [49152]}, 400, "outside the vocabulary"),
        ({"prompt": [1] * 100_000}, 400, "maximum context length is 100000"),
        ({"prompt": "a" * 3_200_001}, 400, "3200001 characters"),
        ({"prompt": "a", "n": 9}, 400, "makes 9 choices"),
        (b'{"prompt": "\\ud800"}', 400, "JSON"),
        (b'{"a":' * 100_000, 400, "JSON"),
        ({"prompt": "a", "max_token": 9}, 400, "Did you mean `max_tokens`"),
        (b"\xff", 400, "UTF-8"),
        (iter([b" " * (1 << 20)] * 5), 413, "4 MiB"),
    ],
    ids=range(10),
)
def test_a_bad_body_is_told_its_cause(server, body, status, cause):
    found, answer = server.call(TEXT, body)
    assert found == status and cause in answer["error"]["message"]


def test_what_cannot_change_the_answer_is_accepted(server):
    idle = {"tools": [], "tool_choice": "auto", "user": "u", "logit_bias": None, "response_format": {"type": "text"}}
    assert server.call(CHAT, {"messages": HELLO, "max_tokens": 1.0} | idle)[0] == 200


def test_other_routes(server):
    assert server.call("/health") == (200, {"status": "ok"})
    assert server.call("/v1/embeddings", {})[0] == 404
    assert server.call(CHAT)[0] == 405
    described = server.call("/openapi.json")[1]["paths"][CHAT]["post"]["requestBody"]
    assert described["content"]["application/json"]["schema"]["required"] == ["messages"]


def test_only_local_pages_may_call_without_a_key(server):
    origins = ["https://example.com", "null", "http://localhost.example.com", "http://localhost:3000", "app://desktop"]
    assert [server.call("/v1/models", Origin=origin)[0] for origin in origins] == [403, 403, 403, 200, 200]
    with server.open("/v1/models", Origin=origins[3]) as response:
        assert response.headers["Access-Control-Allow-Origin"] == origins[3]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_it_listens_on_the_loopback_address_alone(server):
    rows = [line.split() for line in Path("/proc/net/tcp").read_text().splitlines()]
    assert [x[1] for x in rows if x[1].endswith(f":{server.port:04X}") and x[3] == "0A"] == [
        f"0100007F:{server.port:04X}"
    ]


@pytest.mark.parametrize("stream", [False, True])
def test_overload_is_refused_and_a_disconnect_frees_its_slot(server, stream):
    cancelled = server.metrics()["cancelled_total"]
    with ExitStack() as stack:
        for _ in range(8):
            send(stack.enter_context(server.connect()), TEXT, ENDLESS | {"stream": stream})
        wait_for(server, running=4, waiting=4)
        with server.open(TEXT, {"prompt": "x"}) as response:
            assert (response.status, response.headers["Retry-After"]) == (429, "1")
    wait_for(server, running=0, waiting=0, cancelled_total=cancelled + 8)
    assert server.call(TEXT, {"prompt": "x", "n": 8})[0] == 200


def test_mixed_requests(server):
    assert {200, 400} <= {outcome.status for outcome in soak(server, range(200), clients=12)}


def test_a_request_that_can_never_fit_the_memory_is_told_so(start):
    with start("--memory-mb", 1) as server:
        most = int(re.search(r"1 MiB \(--memory-mb\) holds (\d+) tokens", server.log)[1])
        status, answer = server.call(TEXT, {"prompt": [1] * most})
        assert (status, answer["error"]["param"]) == (400, "prompt") and f"{most} tokens" in answer["error"]["message"]
        chat = [{"role": "user", "content": " a" * (most - 50)}]
        _, answer = server.call(CHAT, {"messages": chat, "n": 2, "ignore_eos": True, "max_tokens": 10**6})
        assert [choice["finish_reason"] for choice in answer["choices"]] == ["length"] * 2
        assert answer["usage"]["prompt_tokens"] + answer["usage"]["completion_tokens"] // 2 == most


def test_a_prompt_far_past_the_context_is_refused_before_it_is_tokenised_whole(model):
    text = "a " * 1_000_000
    for prompt in text, [{"role": "user", "content": text}]:
        with pytest.raises(PromptTooLongError, match="characters"):
            model.stream(prompt)
    assert len(model.encode(text[:200_004])) > model.context


def test_every_load_warns_of_a_short_context_and_the_command_prints_one_line(folder, model, tmp_path, monkeypatch):
    entries = []
    monkeypatch.setattr("tensorlift.loading._open", lambda entry, *_, **__: entries.append(entry))
    tensorlift.load(folder, threads=1)
    image = shutil.copytree(entries[0], tmp_path / "entry") / files.IMAGE
    fields = json.loads(image.read_text())
    stages = {stage: str(entries[0] / path) for stage, path in fields["stages"].items()}
    image.write_text(json.dumps(fields | {"context_note": "the context is\nshort", "stages": stages}))
    found = f"from tensorlift.compiler import driver; driver.compiled = lambda *_: pathlib.Path({str(image.parent)!r})"
    script = f"import pathlib; {found}; from tensorlift.cli import main; main()"
    command = [sys.executable, "-c", script, "run", folder, "Hi", "--max-tokens", "1"]
    result = subprocess.run(command, capture_output=True, text=True, check=True, stdin=subprocess.DEVNULL)
    assert result.stderr.splitlines()[0] == "warning: the context is short"


def test_the_api_key(start, monkeypatch):
    monkeypatch.setenv("TENSORLIFT_API_KEY", "sesame")
    with start() as server:
        keys = ["", "Bearer wrong", "Bearer é", "sesame", "Bearer sesame"]
        assert [server.call(TEXT, {"prompt": "x"}, Authorization=key)[0] for key in keys] == [401] * 4 + [200]
        assert [server.call(path)[0] for path in ("/health", "/metrics", "/v1/models")] == [200, 401, 401]
        assert "sesame" not in server.log


def test_sigterm_lets_replies_finish(start):
    with start("--slots", 1, "--drain-seconds", 600) as server:
        with server.open(TEXT, ENDLESS | {"max_tokens": 1500, "stream": True}) as response:
            server.process.send_signal(signal.SIGTERM)
            assert list(chunks(response))[-1]["choices"][0]["finish_reason"] == "length"
        assert server.process.wait(60) == 0


@pytest.mark.parametrize(("seconds", "signals"), [(0, [signal.SIGTERM]), (600, [signal.SIGTERM, signal.SIGINT])])
def test_the_deadline_or_a_second_signal_ends_a_drain(start, seconds, signals):
    with (
        start("--slots", 1, "--drain-seconds", seconds) as server,
        server.connect() as queued,
        server.connect() as slow,
    ):
        with server.open(TEXT, ENDLESS | {"stream": True}) as response:
            send(slow, TEXT, b"{", **{"Content-Length": "9"})
            send(queued, TEXT, ENDLESS)
            wait_for(server, waiting=1)
            for number in signals:
                server.process.send_signal(number)
            assert list(chunks(response))[-1]["error"]["code"] == "shutting_down"
        assert (queued.getresponse().status, slow.getresponse().status, server.process.wait(60)) == (503, 503, 0)
        assert "Traceback" not in server.log


def test_silent_clients_are_dropped_and_large_uploads_share_a_budget(folder, model):
    changed = "from tensorlift.server import settings as s; s.PATIENCE_SECONDS = 1; s.MAX_ARRIVING_BYTES = 1 << 20"
    command = sys.executable, "-c", f"{changed}; from tensorlift.cli import main; main()", "serve", folder
    with started(*command) as server, socket.create_connection(("127.0.0.1", server.port), 60) as silent:
        with server.connect() as slow:
            send(slow, TEXT, b"{", **{"Content-Length": "9"})
            assert server.call(TEXT, b" " * (2 << 20))[0] == 429
            assert slow.getresponse().status == 408
        assert silent.recv(1) == b"" and server.call(TEXT, {"prompt": "x"})[0] == 200


def test_a_hybrid_reuses_a_long_chat_whose_template_drops_old_reasoning(tmp_path, smollm_tokenizer_folder):
    layers = {"head_dim": 24, "layer_types": ["linear_attention", "full_attention"], "max_position_embeddings": 4096}
    small_model("qwen3_5_text", vocab_size=49152, **layers).save_pretrained(tmp_path)
    template = (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content.split('</think>')[-1] }}<|im_end|>\n{% endfor %}"
        "<|im_start|>assistant\n<think>\n"
    )
    AutoTokenizer.from_pretrained(smollm_tokenizer_folder, chat_template=template).save_pretrained(tmp_path)
    tokenizer, text = tensorlift.load(tmp_path, threads=1).tokenizer, "one two three four " * 500
    first = [{"role": "user", "content": text}]
    second = [*first, {"role": "assistant", "content": "Hm.</think>Five."}, *HELLO]
    edited = [{"role": "user", "content": text[:4000] + text[4000:].upper()[:50]}]
    with tensorlift_server(tmp_path, "--threads", 1) as server:
        usages = [server.call(CHAT, {"messages": x, "max_tokens": 40})[1]["usage"] for x in (first, second, edited)]
    cached = [usage["prompt_tokens_details"]["cached_tokens"] for usage in usages]
    shared = [len(os.path.commonprefix([tokenizer.encode_chat(x) for x in (first, y)])) for y in (second, edited)]  # noqa: RUF071
    assert cached[1] == shared[0] > 2000 and 0 <= shared[1] - cached[2] <= 256


def test_a_port_in_use_is_reported_before_the_model_is_loaded():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        command = [sys.executable, "-m", "tensorlift", "serve", "./missing", "--port", str(taken.getsockname()[1])]
        result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 1 and result.stderr.startswith("error: cannot listen on 127.0.0.1 port")


def test_windows_takes_its_port_exclusively(monkeypatch):
    monkeypatch.setattr(socket, "SO_EXCLUSIVEADDRUSE", socket.SO_KEEPALIVE, raising=False)  # any option can stand in
    with bind("127.0.0.1", 0) as bound:
        assert bound.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)
        assert not bound.getsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR)
