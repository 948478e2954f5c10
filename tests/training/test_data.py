import csv
import json
from datetime import datetime

import numpy as np
import pytest
from datasets import Dataset
from hypothesis import given
from hypothesis import strategies as st

from tensorlift import TensorliftError
from tensorlift.training import batches
from tensorlift.training.examples import Example, Reader
from tensorlift.training.ranks import Ranks
from tests.training.support import TEMPLATE

PAIRS = [
    {"prompt": "007", "completion": "NA"},
    {"prompt": "2024-01-02", "completion": "1.50"},
    {"prompt": 'Grüße, "you";\n\nand {{ 7 }}', "completion": "null"},
]
CHAT = [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(["a", "b|c", "d", "e|f"])]


@pytest.fixture
def read(checkpoint):
    def read(path, template=TEMPLATE, max_length=200, notes=None):
        """Each example as text, with what is learnt in brackets."""
        reader = Reader(checkpoint("llama", template=template), max_length, datetime(2001, 2, 3))
        runs = (
            zip(*(np.split(x, np.flatnonzero(np.diff(learnt)) + 1) for x in (ids, learnt)), strict=True)
            for ids, learnt in reader.examples(path, (notes if notes is not None else []).append)
        )
        return [
            "".join(("[{}]" if x[0] else "{}").format(reader.tokenizer.decode(ids)) for ids, x in run) for run in runs
        ]

    return read


def write_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def write_typed_csv(path, rows):
    lines = [rows[0], *(['"{}"'.format(text.replace('"', '""')) for text in row.values()] for row in rows)]
    path.write_text("".join(", ".join(line) + "\n" for line in lines))


def write_csv(path, rows, encoding="utf-8", **dialect):
    with path.open("w", newline="", encoding=encoding) as file:
        writer = csv.DictWriter(file, list(rows[0]), **dialect)
        writer.writeheader()
        writer.writerows(rows)


WRITERS = {
    "data.jsonl": write_lines,
    "lines.json": write_lines,
    "list [1].json": lambda path, rows: path.write_text(json.dumps(rows, indent=2)),
    "windows.JSONL": lambda path, rows: path.write_bytes(
        "\r\n\r\n".join(json.dumps(row, ensure_ascii=False) for row in rows).encode("utf-8-sig")
    ),
    "data.csv": write_csv,
    "typed.csv": write_typed_csv,
    "spreadsheet.csv": lambda path, rows: write_csv(path, rows, "utf-8-sig", delimiter=";"),
    "data.parquet": lambda path, rows: Dataset.from_list(rows).to_parquet(path),
}


@pytest.mark.parametrize("name", WRITERS)
def test_every_format_keeps_the_text(read, tmp_path, name):
    WRITERS[name](tmp_path / name, PAIRS)
    assert read(tmp_path / name) == [f"<user>{x['prompt']}</s>\n<assistant>[{x['completion']}</s>]\n" for x in PAIRS]


def test_the_loss_falls_on_replies_and_on_all_of_a_text(read, tmp_path):
    rows = [{"messages": CHAT}, {"prompt": CHAT[:3], "completion": CHAT[3:]}, {"text": "plain"}]
    assert read(write_lines(tmp_path / "x.jsonl", rows)) == [
        "<user>a</s>\n<assistant>[b|c</s>]\n<user>d</s>\n<assistant>[e|f</s>]\n",
        "<user>a</s>\n<assistant>b|c</s>\n<user>d</s>\n<assistant>[e|f</s>]\n",
        "[plain</s>]",
    ]
    write_csv(tmp_path / "x.csv", [{"messages": json.dumps(CHAT)}])
    assert read(tmp_path / "x.csv") == read(tmp_path / "x.jsonl")[:1]


def test_a_reply_that_the_template_later_rewrites_stands_alone(read, tmp_path):
    template = "{{ strftime_now('%Y') }}" + TEMPLATE.replace("m.content", "m.content if loop.last else m.content[-1]")
    assert read(write_lines(tmp_path / "x.jsonl", [{"messages": CHAT}]), template) == [
        "2001<user>a</s>\n<assistant>[b|c</s>]\n",
        "2001<user>a</s>\n<assistant>c</s>\n<user>d</s>\n<assistant>[e|f</s>]\n",
    ]


def test_a_reply_ends_in_a_stop_token_even_if_only_the_next_turn_writes_one(read, tmp_path):
    template = TEMPLATE.replace("</s>\n", "").replace(
        "<{{ m.role }}>", "{{ '</s>' if m.role == 'user' else '<assistant>' }}"
    )
    assert read(write_lines(tmp_path / "x.jsonl", [{"messages": CHAT}]), template) == [
        "</s>a<assistant>[b|c</s>]d<assistant>[e|f</s>]"
    ]


def test_a_reply_of_weight_zero_is_not_learnt(read, tmp_path):
    rows = [{"messages": [CHAT[0], CHAT[1] | {"weight": 0}, *CHAT[2:]]}]
    assert read(write_lines(tmp_path / "x.jsonl", rows))[0].count("[") == 1


def test_what_a_template_leaves_out_of_a_reply_is_reported(read, tmp_path):
    call, notes = {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "f"}}]}, []
    with pytest.raises(TensorliftError, match=r"line 1: .* writes nothing of the reply"):
        read(write_lines(tmp_path / "x.jsonl", [{"messages": [CHAT[0], call]}]))
    replies = CHAT[1], call | {"content": "wait"}, {"role": "assistant", "content": "<think>a</think>b"}
    template = TEMPLATE.replace("m.content", "m.content.split('</think>')[-1]")
    read(write_lines(tmp_path / "x.jsonl", [{"messages": [CHAT[0], x]} for x in replies]), template, notes=notes)
    assert notes == ["in 2 rows the chat template leaves out a part of a reply, first at line 2"]


def test_tools_are_the_same_in_every_format(read, tmp_path):
    rows = [{"messages": CHAT[:2], "tools": [{"name": "f", key: "1"}]} for key in "ab"]
    write_csv(tmp_path / "x.csv", [{name: json.dumps(x) for name, x in row.items()} for row in rows])
    Dataset.from_list(rows).to_parquet(tmp_path / "x.parquet")
    paths = write_lines(tmp_path / "x.jsonl", rows), tmp_path / "x.csv", tmp_path / "x.parquet"
    assert len({tuple(read(path, "{{ tools[0] | dictsort }}" + TEMPLATE)) for path in paths}) == 1


def test_without_a_template_a_completion_continues_its_prompt(read, tmp_path):
    assert read(write_lines(tmp_path / "x.jsonl", PAIRS[:1]), None) == ["007[NA</s>]"]


def test_truncated_examples_are_counted(read, tmp_path):
    rows, notes = [{"text": "short"}, {"text": "long" * 9}, {"prompt": "long" * 9, "completion": "lost"}], []
    assert read(write_lines(tmp_path / "x.jsonl", rows), max_length=8, notes=notes) == ["[short</s>]", "[longlong]"]
    assert notes[0].startswith("2 examples are truncated to 8 tokens, first at line 2")
    assert notes[1] == "1 examples have no token of a reply left and are dropped, first at line 3"


GOOD = b'{"text": "fine"}'


@pytest.mark.parametrize(
    ("name", "contents", "message"),
    [
        ("x.jsonl", GOOD + b"\n\n{'text': 1}", "line 3: not JSON"),
        ("x.jsonl", GOOD + b'\n{"text": 5}', "line 2: text must be text"),
        ("x.jsonl", GOOD + b'\n{"prompt": "a"}', "line 2: a row holds either .* has prompt"),
        ("x.jsonl", GOOD + b"\n[]", "line 2: a row must be an object"),
        ("x.jsonl", GOOD + b"\n" + b"[" * 99999, "line 2: nested too deeply"),
        ("x.jsonl", b'{"text": "\\ud83d"}', "line 1: .* surrogate"),
        ("x.jsonl", b'{"messages": [{"role": "user", "content": "a"}]}', "line 1: a conversation needs a reply"),
        ("x.jsonl", b'{"messages": [{"from": "human"}]}', r'line 1: messages\[0\] needs a "role"'),
        ("x.json", b'{"prompt": [{"role": "user", "content": [{"text": "a"}]}], "completion": "b"}', "list of parts"),
        ("x.jsonl", '{"text": "é"}'.encode("cp1252"), "is not UTF-8"),
        ("x.jsonl", b"", "holds no example"),
        ("x.json", b"[\n" + GOOD + b',\n\n{"txet": "a"}]', "line 4: a row holds either"),
        ("x.csv", b'prompt,completion\n"a\nb",c\n\nd,\n', "line 5: a row holds either"),
        ("x.csv", b"prompt,completion\na,b\nc,d,e\n", "line 3"),
        ("x.csv", b"question,answer\na,b\n", "line 1: the header must name"),
        ("x.tsv", b'text\na, b\n"Hello" she said\n', "line 3: a cell that starts with a quote"),
        ("x.parquet", b"PAR1", "cannot read"),
        ("x.txt", b"text", "must end in"),
    ],
    ids=lambda x: str(x)[:20],
)
def test_a_bad_row_is_reported_with_its_line(read, tmp_path, name, contents, message):
    (tmp_path / name).write_bytes(contents)
    with pytest.raises(TensorliftError, match=message):
        read(tmp_path / name)


@given(st.lists(st.integers(2, 40), min_size=1, max_size=30), st.integers(1, 4), st.integers(0, 90))
def test_ranks_take_equally_many_passes_and_every_token_once(lengths, size, most):
    examples = [Example(np.full(length, number + 1), np.ones(length, bool)) for number, length in enumerate(lengths)]
    shares = [batches.passes(examples, Ranks(rank, size), most) for rank in range(size)]
    busy = [one for share in shares for one in share if not one.is_idle]
    assert len(set(map(len, shares))) == 1
    assert np.bincount(np.concatenate([one.targets for one in busy]))[1:].tolist() == [x - 1 for x in lengths]
    assert all(len(one.ids) <= most or len(one.ids.unique()) == 1 for one in busy)


def test_the_order_of_examples_is_that_of_stored_runs():
    assert batches.of_step(range(10), 1, 6, seed=5) == [0, 7, 9, 4, 1, 6]


def test_each_epoch_takes_every_example_in_a_new_order():
    taken = [x for step in range(1, 8) for x in batches.of_step(range(14), step, 4, seed=0)]
    assert sorted(taken[:14]) == sorted(taken[14:]) == list(range(14))
    assert taken[:14] != taken[14:]
