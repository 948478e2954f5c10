"""A server in this process, whose model says what a test tells it to."""

import socket
import threading
from collections import deque
from contextlib import contextmanager

import anthropic
import numpy as np
import openai
import pytest
import tokenizers
import uvicorn

from benchmarks.servers import Server
from tensorlift import Model
from tensorlift.checkpoint.text import TextSettings
from tensorlift.decoding.tokenizer import Tokenizer
from tensorlift.server.app import build_app
from tensorlift.server.gate import Gate
from tensorlift.server.served import Served
from tensorlift.server.settings import Settings
from tests.decoding.scripted import END, ScriptedEngine

TEMPLATE = """\
{% if tools %}<|im_start|>tools
{% for tool in tools %}{{ tool | tojson }}
{% endfor %}<|im_end|>
{% endif %}
{% for document in documents or [] %}<|im_start|>document
{{ document.text }}<|im_end|>
{% endfor %}
{% if reasoning_effort %}<|im_start|>effort
{{ reasoning_effort }}<|im_end|>
{% endif %}
{% for m in messages %}<|im_start|>{{ m.role }}
{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}
{%- for call in m.tool_calls or [] %}<call>{{ call.function | tojson }}</call>{% endfor %}<|im_end|>
{% endfor %}
{% if add_generation_prompt %}<|im_start|>assistant
{% if enable_thinking is false %}<think></think>{% endif %}
{% endif %}"""


class _Engine(ScriptedEngine):
    """Its other logits fall with the id, so that a grammar has one best way out of the script."""

    def __init__(self):
        super().__init__([], context=2000)
        self.may_run = threading.Event()
        self.may_run.set()

    def commit(self, work):
        self.may_run.wait()
        return 50 * super().commit(work) - np.linspace(0, 1, self.image.vocabulary, dtype=np.float32)


class Actor(Model):
    """Gives its replies in turn, and keeps each prompt's text and options."""

    def __init__(self, tokenizer):
        super().__init__(_Engine(), tokenizer, {END}, checkpoint_sampling={"temperature": 0.3, "top_k": 7})
        self.will_say()

    def will_say(self, *replies):
        self.replies, self.prompts, self.options = deque(replies), [], []

    def request(self, prompt, options):
        request = super().request(prompt, options)
        self.prompts.append(self.tokenizer.decode(request.ids))
        self.options.append(options)
        reply = self.tokenizer.encode(self.replies.popleft() if self.replies else "")
        self.engine.script = [*request.ids, *reply, *[END] * self.context]
        return request


@pytest.fixture(scope="session")
def actor(smollm_tokenizer_folder):
    backend = tokenizers.Tokenizer.from_file(str(smollm_tokenizer_folder / "tokenizer.json"))
    return Actor(Tokenizer(backend, TextSettings(frozenset({END}), True, TEMPLATE)))


@contextmanager
def in_this_process(app):
    server = uvicorn.Server(uvicorn.Config(app, log_level="error", ws="none"))
    with socket.create_server(("127.0.0.1", 0)) as bound:
        (thread := threading.Thread(target=server.run, args=([bound],))).start()
        try:
            yield Server(None, bound.getsockname()[1], None)
        finally:
            server.should_exit = True
            thread.join()


@pytest.fixture(scope="module")
def staging(actor):
    def staged(**chosen):
        settings = Settings("actor", **{"memory_mb": 1, "prefix_cache_mb": 0, "request_log": False} | chosen)
        return in_this_process(build_app(Served(actor, settings), settings, Gate(settings.api_key)))

    return staged


@pytest.fixture(scope="module")
def stage(staging):
    with staging() as server:
        yield server


@pytest.fixture(scope="module")
def openai_sdk(stage):
    """It checks every answer against the SDK's types."""
    options = {"api_key": "unused", "max_retries": 0, "_strict_response_validation": True}
    with openai.OpenAI(base_url=f"{stage.url}/v1", **options) as client:
        yield client


@pytest.fixture(scope="module")
def anthropic_sdk(stage):
    options = {"api_key": "unused", "max_retries": 0, "_strict_response_validation": True}
    with anthropic.Anthropic(base_url=stage.url, **options) as client:
        yield client
