"""A chat model, an embedder and a reranker in one server."""

import asyncio
import base64
import json
import re
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from threading import Event

import numpy as np
import openai
import pytest
from transformers import AutoTokenizer

import tensorlift
from benchmarks.servers import CHAT, EMBEDDINGS, RERANK, TEXT, send, tensorlift_server
from examples import ask_documents
from tensorlift.cli.serve import serve
from tensorlift.errors import TensorliftError
from tensorlift.runtime.texts import PassTables
from tensorlift.server import encoder_runner, runner
from tensorlift.server.app import build_app
from tensorlift.server.catalog import Catalog
from tensorlift.server.gate import Gate
from tensorlift.server.settings import Settings
from tests.encoders import CONTEXT, TEXTS, WIDTH, write_cross_encoder, write_embedder
from tests.server.conftest import in_this_process
from tests.server.test_api import HELLO, wait_for
from tests.support import small_model

NAMES = "org/embedder", "org/chat", "reranker"
LONG = "the sky " * CONTEXT
QUERY = "why is the sky blue"


@pytest.fixture(scope="module")
def folders(tmp_path_factory, smollm_tokenizer_folder):
    embedder, chat, reranker = map(tmp_path_factory.mktemp, ("embedder", "chat", "reranker"))
    small_model(vocab_size=49152, hidden_size=24, num_hidden_layers=1).save_pretrained(chat)
    AutoTokenizer.from_pretrained(smollm_tokenizer_folder).save_pretrained(chat)
    return write_embedder(embedder, settings={"prompts": {"query": "query: "}}), chat, write_cross_encoder(reranker)


@pytest.fixture(scope="module")
def models(folders):
    loads = tensorlift.load_encoder, tensorlift.load, tensorlift.load_encoder
    return {name: load(folder, threads=2) for name, load, folder in zip(NAMES, loads, folders, strict=True)}


@pytest.fixture(scope="module")
def embedder(models):
    return models["org/embedder"]


@pytest.fixture(scope="module")
def reranker(models):
    return models["reranker"]


def serving(models, **chosen):
    own = Settings("", **{"memory_mb": 8, "request_log": False} | chosen)
    return in_this_process(build_app(Catalog.of(models, own), own, Gate(own.api_key)))


@pytest.fixture(scope="module")
def server(models):
    with serving(models) as server:
        yield server


def vectors(server, **body):
    status, answer = server.call(EMBEDDINGS, body)
    assert status == 200 and [x["index"] for x in answer["data"]] == list(range(len(answer["data"])))
    return np.array([x["embedding"] for x in answer["data"]], np.float32)


def of(model, **values):
    return {f'{name}{{model="{model}"}}': value for name, value in values.items()}


@pytest.mark.parametrize("encoding_format", [openai.omit, "float"])
def test_the_openai_client_gets_the_librarys_bits(server, embedder, encoding_format):
    expected = embedder.run("embed", texts := [*TEXTS, LONG] * 200)
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0) as client:
        answer = client.embeddings.create(model="embedder", input=texts, encoding_format=encoding_format, user="me")
    np.testing.assert_array_equal([x.embedding for x in answer.data], expected.values)
    assert [x.index for x in answer.data] == list(range(len(texts)))
    assert (answer.model, answer.usage.total_tokens, answer.truncated) == (NAMES[0], expected.lengths.sum(), 200)


def test_every_form_of_input(server, embedder):
    expected = embedder.embed([QUERY])
    ids = server.call("/tokenize", {"model": "embedder", "prompt": QUERY})[1]["tokens"]
    for given in QUERY, [QUERY], ids, [ids]:
        np.testing.assert_array_equal(vectors(server, input=given), expected)
    np.testing.assert_array_equal(vectors(server, input=""), embedder.embed([""]))
    np.testing.assert_array_equal(vectors(server, input="a", prompt_name="query"), embedder.embed(["query: a"]))
    (packed,) = server.call(EMBEDDINGS, {"input": QUERY, "encoding_format": "base64"})[1]["data"]
    assert base64.b64decode(packed["embedding"]) == expected.tobytes()
    assert server.call("/detokenize", {"model": "embedder", "tokens": ids})[1]["prompt"] == f"[CLS] {QUERY} [SEP]"


def test_fewer_dimensions_are_a_unit_vector_again(server, embedder):
    start = embedder.embed(QUERY)[:8]
    np.testing.assert_allclose(vectors(server, input=QUERY, dimensions=8)[0], start / np.linalg.norm(start), 1e-6)


def test_a_body_past_a_chats_limit_is_embedded(server, embedder):
    assert np.array_equal(vectors(server, input="the sky " * 700_000), embedder.run("embed", [LONG]).values)


@pytest.mark.parametrize("path", [RERANK, "/v2/rerank"])
def test_rerank(server, reranker, path):
    documents = [*TEXTS, LONG] * 50
    scores, lengths, cut = reranker.run("rerank", [(QUERY, x) for x in documents])
    _, answer = server.call(path, {"query": QUERY, "documents": documents, "max_tokens_per_doc": 4000})
    ranked = sorted(range(len(documents)), key=lambda x: -scores[x])
    assert answer["results"] == [{"index": x, "relevance_score": scores[x]} for x in ranked]
    assert answer["meta"]["tokens"]["input_tokens"] == lengths.sum() and answer["truncated"] == cut >= 50
    assert f"{cut} of 300" in answer["meta"]["warnings"][0]
    assert server.call(path, {"query": QUERY, "documents": []})[1]["results"] == []


def test_documents_as_objects(server, reranker):
    def results(documents, **fields):
        return server.call(RERANK, {"query": QUERY, "documents": documents} | fields)[1]["results"]

    record = {"text": "the sky is blue", "title": "air", "id": 7}
    found = results(["grass", record], return_documents=True)
    assert {x["index"]: x["document"] for x in found} == {0: {"text": "grass"}, 1: record}
    assert results(["grass", record], return_documents=True, top_n=1) == found[:1]
    assert results([record], rank_fields=["title", "text"]) == results(["title: air\ntext: the sky is blue"])
    assert results([record], max_tokens_per_doc=2) == results(["the sky"]) != results([record])


@pytest.mark.parametrize(
    ("path", "body", "param", "cause"),
    [
        (EMBEDDINGS, {"input": []}, "input", "length >= 1"),
        (EMBEDDINGS, {"input": ["a", 5]}, "input", "all strings"),
        (EMBEDDINGS, {"input": [[2, 3], [40, 50]]}, "input", r"input\[1\].*\[2, \.\.\., 3\].*check_embedding_ctx"),
        (EMBEDDINGS, {"input": [[]]}, "input", "special tokens"),
        (EMBEDDINGS, {"input": [2, 100_000, 3]}, "input", r"`input\[0\]` has a token id outside"),
        (EMBEDDINGS, {"input": [2, *[9] * CONTEXT, 3]}, "input", f"context is {CONTEXT}"),
        (EMBEDDINGS, {"input": [""] * 10_001}, "input", "may have 10,000"),
        (EMBEDDINGS, {"input": [1] * 2_200_000}, None, "more than 2,100,000 items"),
        (RERANK, {"query": "a" * 100_000, "documents": ["b"] * 161}, "documents", "over 16,000,000 characters"),
        (EMBEDDINGS, {"input": "\ud800"}, None, "JSON"),
        (EMBEDDINGS, {"input": "a", "dimensions": WIDTH + 1}, "dimensions", f"has {WIDTH}"),
        (EMBEDDINGS, {"input": "a", "encoding_format": "int8"}, "encoding_format", "does not support"),
        (EMBEDDINGS, {"input": "a", "prompt_name": "other"}, "prompt_name", "`query`"),
        (EMBEDDINGS, {"input": [2, 3], "prompt_name": "query"}, "prompt_name", "goes with text"),
        (EMBEDDINGS, {"input": "a", "model": "chat"}, "model", "Use `org/embedder`"),
        (RERANK, {"query": "a", "documents": [{"body": "b"}]}, "documents[0]", "rank_fields"),
        (RERANK, {"query": "a", "documents": ["b"], "max_chunks_per_doc": 5}, "max_chunks_per_doc", "split it"),
        (RERANK, {"query": "a", "documents": ["b"], "top_n": 0}, "top_n", ">= 1"),
        (RERANK, {"query": "a" * 100_001, "documents": ["b"]}, "query", "100000"),
        (CHAT, {"messages": HELLO, "model": "reranker"}, "model", "Use `org/chat`"),
        ("/tokenize", {"messages": HELLO, "model": "embedder"}, "model", "Use `org/chat`"),
    ],
    ids=range(21),
)
def test_refusals(server, path, body, param, cause):
    status, answer = server.call(path, body)
    assert (status, answer["error"]["param"]) == (400, param) and re.search(cause, answer["error"]["message"])


def test_models_are_listed_and_found(server, models):
    cards = server.call("/v1/models")[1]["data"]
    assert [(x["id"], x["task"]) for x in cards] == list(zip(NAMES, ("embed", "generate", "rerank"), strict=True))
    assert server.call("/v1/models/embedder")[1] == cards[0] and cards[0]["dimensions"] == WIDTH
    _, answer = server.call(CHAT, {"messages": HELLO, "max_tokens": 5, "temperature": 0})
    assert answer["choices"][0]["message"]["content"] == models["org/chat"].generate(HELLO, 5).text
    status, answer = server.call(EMBEDDINGS, {"input": "a", "model": "text-embedding-3-small"})
    assert status == 404 and "`org/embedder`, `org/chat` and `reranker`" in answer["error"]["message"]
    assert {EMBEDDINGS, RERANK} <= server.call("/openapi.json")[1]["paths"].keys()
    assert len({x.engine.executable.team for x in models.values()}) == 1


def test_language_models_share_the_memory_and_need_names_that_differ(models):
    with serving(dict.fromkeys(("a/chat", "b/chat"), models["org/chat"]), api_key="k") as server:
        assert server.call(EMBEDDINGS, {"input": "a"})[0] == 401
        call = lambda path, **body: server.call(path, body, Authorization="Bearer k")[1]  # noqa: E731
        assert [call(TEXT, prompt="x", model=x)["model"] for x in ("b/chat", None)] == ["b/chat", "a/chat"]
        assert "could mean `a/chat` or `b/chat`" in call(TEXT, prompt="x", model="chat")["error"]["message"]
        assert "has no embedder" in call(EMBEDDINGS, input="a")["error"]["message"]
    catalog = Catalog.of(dict.fromkeys("ab", models["org/chat"]), Settings("", memory_mb=8))
    assert [x.runner.budget.bytes for x in catalog] == [4 << 20] * 2


@contextmanager
def held(engine):
    """Keeps each batch's lengths. The first waits until the event is set."""
    batches, may_run, encode = [], Event(), engine.encode

    def waiting(lengths, ids, **marks):
        batches.append(lengths.tolist())
        may_run.wait()
        return encode(lengths, ids, **marks)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(engine, "encode", waiting)
        try:
            yield batches, may_run
        finally:
            may_run.set()


def test_smaller_requests_overtake_larger_ones_and_share_a_batch(embedder, monkeypatch):
    monkeypatch.setattr(encoder_runner, "SMALL_REQUEST_TOKENS", 10**6)
    with serving({"e": embedder}) as server, ThreadPoolExecutor(6) as pool, held(embedder.engine) as (batches, may_run):
        large = [pool.submit(vectors, server, input=[LONG] * 200) for _ in range(3)]
        wait_for(server, encoding=3)
        small = [pool.submit(vectors, server, input="a " * count) for count in (1, 2, 3)]
        wait_for(server, encoding=6)
        may_run.set()
        results = [x.result() for x in (*small, *large)]
    assert {3, 4, 5} <= set(batches[1]) and len(batches) > 10
    np.testing.assert_array_equal(np.concatenate(results[:3]), embedder.embed(["a", "a a", "a a a"]))
    assert (np.concatenate(results[3:]) == embedder.run("embed", [LONG]).values).all()


def test_a_query_and_a_reply_pass_a_long_text_between_its_steps(models, tmp_path, monkeypatch):
    encoder, text = tensorlift.load_encoder(write_embedder(tmp_path, context=2100), threads=2), "the sky " * 1040
    expected, has_begun, may_go_on, narrow = encoder.embed([QUERY, text]), Event(), Event(), PassTables.narrow
    monkeypatch.setattr(PassTables, "narrow", lambda *rows: (has_begun.set(), may_go_on.wait(), narrow(*rows)))
    with serving({"chat": models["org/chat"], "e": encoder}) as server, ThreadPoolExecutor(1) as pool:
        long = pool.submit(vectors, server, input=text)
        try:
            assert has_begun.wait(60) and server.call(TEXT, {"prompt": "x"})[0] == 200
            short = vectors(server, input=QUERY)
        finally:
            may_go_on.set()
        np.testing.assert_array_equal([*short, *long.result()], expected)


def test_a_client_that_leaves_stops_its_work_and_frees_its_place(embedder):
    with serving({"e": embedder}, slots=1, queue=0) as server, held(embedder.engine) as (batches, may_run):
        with server.connect() as connection:
            send(connection, EMBEDDINGS, {"input": [LONG] * 1000})
            wait_for(server, encoding=1)
            assert server.call(EMBEDDINGS, {"input": "a"})[0] == 429
        wait_for(server, encoding=0)
        may_run.set()
        wait_for(server, cancelled_total=1)
        assert len(vectors(server, input="a")) == 1 and len(batches) <= 2


@pytest.mark.parametrize("encode", [None, lambda lengths, *_, **__: np.full((len(lengths), WIDTH), np.nan)])
def test_a_failed_pass_ends_only_its_requests(server, embedder, monkeypatch, encode):
    with monkeypatch.context() as patch:
        patch.setattr(embedder.engine, "encode", encode)
        assert server.call(EMBEDDINGS, {"input": "a"})[0] == 500
    assert len(vectors(server, input="a")) == 1


def test_a_stop_answers_the_open_requests(embedder):
    async def stopped():
        (served,) = Catalog.of({"e": embedder}, Settings(""))
        waiting = asyncio.ensure_future(served.runner.rows(next(embedder.tokenize("embed", TEXTS))))
        await asyncio.sleep(0)
        served.runner.stop()
        await waiting

    with pytest.raises(TensorliftError, match="shutting down"):
        asyncio.run(stopped())


@pytest.mark.parametrize(("waited", "steps", "longest_pass"), [(0, 1, 1), (0.055, 5, 0.2), (9, 24, 0.2)])
def test_a_language_model_keeps_the_threads_for_as_long_as_it_waited(models, monkeypatch, waited, steps, longest_pass):
    own, taken = runner.Runner(model := models["org/chat"], Settings("", memory_mb=1), [None]), []
    monkeypatch.setattr(model.engine, "longest_pass", None)
    monkeypatch.setattr(runner, "perf_counter", lambda: 0.0101 * len(taken))
    own.scheduler.step, own.scheduler.running = lambda: taken.append(None), [None]
    with model.engine.turns:
        model.engine.turns.waited_seconds = waited
        own._take_turn(None)
    assert (len(taken), model.engine.longest_pass) == (steps, longest_pass)


def test_the_command(folders, models):
    names = [word for name in NAMES for word in ("--name", name)]
    with tensorlift_server(*folders, *names, "--threads", 2) as server:
        np.testing.assert_array_equal(vectors(server, input=[QUERY, LONG])[0], models[NAMES[0]].embed(QUERY))
        assert server.call(RERANK, {"query": "a", "documents": ["b"]})[0] == 200
        assert server.call(TEXT, {"prompt": "x"})[0] == 200
        assert of(NAMES[0], encoded_texts_total=2, truncated_texts_total=1).items() <= server.metrics().items()
        assert server.metrics()['computed_prompt_tokens_total{model="org/chat"}'] == 1
        server.process.send_signal(signal.SIGTERM)
        assert server.process.wait(60) == 0
        assert re.search(rf"{EMBEDDINGS} 200 \S+ model=org/embedder texts=2 tokens=\d+ truncated=1\n", server.log)


def test_which_flags_go_to_which_model(folders, monkeypatch):
    def loaded(*order, **flags):
        found = []

        def record(name, weights, *_, context, **more):
            found.append((weights, context, more.get("adapter"), more.get("draft")))

        monkeypatch.setattr("tensorlift.cli.output.load_encoder", record)
        monkeypatch.setattr("tensorlift.cli.output.load", record)
        serve([str(folders[x]) for x in order], port=0, **flags)
        return found

    monkeypatch.setattr("tensorlift.server.listener.serve", lambda *_: None)
    assert loaded(1, 0, 1, name=list("abc"), weights="int4", context=9, adapter="x", draft="self") == [
        ("int4", 9, "x", "self"),
        ("int8", None, None, None),
        ("int4", 9, None, None),
    ]
    assert loaded(0, weights="int8", encoder_weights="auto", context=9) == [("auto", 9, None, None)]
    for order, flags, cause in [
        ((0, 1), {"draft": "self"}, "is an encoder"),
        ((0, 2), {"kv": "int8"}, "--kv is for language models"),
        ((0, 1), {"name": ["a"]}, "2 times, not 1"),
        ((0, 0), {}, "2 models are named"),
        ((0,), {"encoder_weights": "int4"}, "not 'int4'"),
    ]:
        with pytest.raises(TensorliftError, match=cause):
            loaded(*order, **flags)


def test_a_classifier_is_refused_at_the_start(reranker, monkeypatch):
    monkeypatch.setattr(reranker, "methods", ("classify",))
    with pytest.raises(TensorliftError, match="sst2 is a classifier"):
        Catalog.of({"sst2": reranker}, Settings(""))


@pytest.mark.filterwarnings("ignore::tensorlift.errors.TruncationWarning")
def test_the_example_answers_from_the_best_passages(folders, reranker, tmp_path, capsys):
    texts = {f"{number}.md": text for number, text in enumerate(filter(None, TEXTS))}
    for name, text in (texts | {"other.json": json.dumps(QUERY)}).items():
        (tmp_path / name).write_text(text, encoding="utf-8")
    flags = [f"--{flag}={x}" for flag, x in zip(("embedder", "model", "reranker"), folders, strict=True)]
    ask_documents.main([str(tmp_path), QUERY, *flags, "--max-tokens=3"])
    best = [list(texts)[x] for x in np.argsort(-reranker.rerank(QUERY, texts.values()))[:3]]
    assert capsys.readouterr().out.endswith(f"Sources: {', '.join(best)}\n\n")
    document = "Short.\n\n" * 200 + "long " * 500
    passages = list(ask_documents.passages_of(document))
    assert " ".join(passages).split() == document.split() and max(map(len, passages)) <= 702
