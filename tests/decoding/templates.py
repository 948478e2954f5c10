"""Small chat templates, and a tokenizer with one token for each byte and for each of their markers."""

import tokenizers
from tokenizers import decoders, models, pre_tokenizers

from tensorlift.checkpoint.text import TextSettings
from tensorlift.decoding.tokenizer import Tokenizer

SPECIAL = ["<|turn|>", "<|end|>", "<|use|>"]
MARKS = ["<call>", "</call>", "<think>", "</think>"]
END = 257

ASKS = "{{ '<|turn|>assistant\\n' if add_generation_prompt }}"
LISTS = "{% if tools %}<|turn|>tools {{ tools | tojson }}<|end|>{% endif %}"
CALLS = (
    "{% for call in m.tool_calls %}<call>"
    '{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}</call>{% endfor %}'
)


def turns(body):
    return "{% for m in messages %}{{ '<|turn|>' + m.role + '\\n' }}" + body + "<|end|>{% endfor %}" + ASKS


PLAIN = turns("{{ m.content }}")
CALLING = LISTS + turns("{{ m.content }}" + CALLS)
# It drops the reasoning from before the user's last message.
THINKING = LISTS + turns(
    "{% if m.reasoning_content and 'user' not in messages[loop.index:] | map(attribute='role') | list %}"
    "<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}" + CALLS
)
INSTRUCTION = "To use tools, write <|use|> and a JSON list. Never guess."
# It tells the model how to call, unless there is a system message, and writes no calls.
INSTRUCTING = (
    "{% if messages[0].role != 'system' %}<|turn|>system\nBe kind.{{ ' "
    + INSTRUCTION
    + "' if tools }}<|end|>{% endif %}"
) + (LISTS + PLAIN)


def tokenizer_of(template, **settings):
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(models.BPE({letter: number for number, letter in enumerate(letters)}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    backend.add_special_tokens(SPECIAL)
    backend.add_tokens(MARKS)
    return Tokenizer(backend, TextSettings(frozenset({END}), True, template, {"eos_token": "<|end|>"}, **settings))
