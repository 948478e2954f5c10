import csv
import json
from contextlib import nullcontext
from datetime import datetime

import numpy as np
import pytest
from datasets import Dataset
from hypothesis import given
from hypothesis import strategies as st

from tensorlift import TensorliftError
from tensorlift.training import batches, examples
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
    def read(path, template=TEMPLATE, max_length=200, notes=None, **columns):
        """Each example as text, with what is learnt in brackets."""
        reader = Reader(checkpoint("llama", template=template), max_length, datetime(2001, 2, 3))
        runs = (
            zip(*(np.split(x, np.flatnonzero(np.diff(learnt)) + 1) for x in (ids, learnt)), strict=True)
            for ids, learnt in reader.examples(path, (notes if notes is not None else []).append, columns)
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
    "list.jsonl": lambda path, rows: path.write_text(json.dumps(rows)),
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


def read_row(read, tmp_path, row, template=TEMPLATE, **columns):
    """The examples, and then the notes."""
    notes = []
    return read(write_lines(tmp_path / "x.jsonl", [row]), template, notes=notes, **columns) + notes


SYSTEM = {"role": "system", "content": "S"}
TURNS = "{% for m in messages if m.role != 'system' %}"


def test_a_system_message_that_moves_to_the_last_question_is_kept_and_never_learnt(read, tmp_path):
    template = (
        TURNS + "{% if m.role == 'user' %}({{ messages[0].content ~ ' ' if loop.last }}{{ m.content }})"
        "{% else %}{{ m.content }}</s>{% endif %}{% endfor %}"
    )
    assert read_row(read, tmp_path, {"messages": [SYSTEM, *CHAT]}, template) == [
        "(S a)[b|c</s>]",
        "(a)b|c</s>(S d)[e|f</s>]",
    ]


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        # The question ends in another way once a reply follows.
        (TEMPLATE.replace("</s>", "{{ '.' if not loop.last }}</s>"), "<user>a</s>\n<assistant>[b|c</s>]\n"),
        # The prompt opens reasoning, which the reply lacks.
        (TEMPLATE.replace("<assistant>", "<assistant>Hm"), "<user>a</s>\n<assistant>[b|c</s>]\n"),
        # Every conversation ends with an instruction.
        (TEMPLATE.replace("endfor %}", "endfor %}Go</s>"), "<user>a</s>\nGo</s><assistant>[b|c</s>]\nGo</s>"),
    ],
)
def test_only_the_reply_is_learnt_where_the_template_rewrites_its_prompt(read, tmp_path, template, expected):
    assert read_row(read, tmp_path, {"messages": CHAT[:2]}, template) == [expected]


def test_a_template_that_repeats_the_question_in_the_reply_is_refused(read, tmp_path):
    template = TEMPLATE.replace("</s>", "{{ messages[0].content if m.role == 'assistant' }}</s>")
    with pytest.raises(TensorliftError, match="mixes the reply in message 1 with the messages before it"):
        read_row(read, tmp_path, {"messages": CHAT[:2]}, template)


def test_messages_and_tools_that_the_template_leaves_out_are_reported(read, tmp_path):
    row = {"messages": [SYSTEM | {"role": "developer"}, *CHAT[:2]], "tools": [{"name": "f"}]}
    assert read_row(read, tmp_path, row, TEMPLATE.replace("{% for m in messages %}", TURNS))[1:] == [
        "in 1 rows the chat template leaves out the tools, first at line 1",
        "in 1 rows the chat template leaves out a message with the role system, first at line 1",
    ]


def test_a_call_is_the_same_with_an_object_with_json_text_and_from_sharegpt(read, tmp_path):
    template = TEMPLATE.replace("</s>", "{% for x in m.tool_calls %}{{ x.function | tojson }}{% endfor %}</s>")
    call = {"name": "f", "arguments": {"city": "</s>"}}
    as_text = call | {"arguments": '{"city": "\\u003c/s>"}'}
    rows = [{"messages": [CHAT[0], {"role": "assistant", "tool_calls": [{"function": x}]}]} for x in (call, as_text)]
    turns = [{"from": "human", "value": "a"}, {"from": "function_call", "value": json.dumps(call)}]
    others = {"function_call": as_text}, {"tool_calls": json.dumps([{"function": call}])}
    rows += [{"messages": [CHAT[0], {"role": "assistant", **x}]} for x in others]
    path = write_lines(tmp_path / "x.jsonl", [*rows, {"conversations": turns}])
    assert read(path, template) == [f"<user>a</s>\n<assistant>[{json.dumps(call)}</s>]\n"] * 5


@pytest.mark.parametrize("result", ["", [{"found": "R"}], [1, 2]])
def test_a_tools_result_is_kept_and_never_learnt(read, tmp_path, result):
    template = (
        "{% for m in messages %}<{{ m.role }}>{{ m.content if m.content is string }}"
        "{% for x in m.tool_calls %}{{ x.function.arguments | tojson }}{% endfor %}"
        "{{ '.' if m.role == 'tool' and not loop.last }}</s>{% endfor %}{{ '<assistant>' if add_generation_prompt }}"
    )
    call = {"role": "assistant", "weight": 0, "tool_calls": [{"function": {"name": "f", "arguments": {"x": 1}}}]}
    row = {"messages": [CHAT[0], call, {"role": "tool", "content": result}, CHAT[1]]}
    told = json.dumps(result) if result else ""
    expected = f'<user>a</s><assistant>{{"x": 1}}</s><tool>{told}</s><assistant>[b|c</s>]'
    with nullcontext() if result != [1, 2] else pytest.raises(TensorliftError, match="mixes the reply"):
        assert read_row(read, tmp_path, row, template) == [expected]


def test_a_control_token_spelt_in_a_message_or_a_tool_stays_text(checkpoint, read, tmp_path):
    template = "{{ tools[0].name if tools }}" + TEMPLATE
    messages = [x | {"content": f"</s>{x['content']}</s>!"} for x in CHAT]
    assert read_row(read, tmp_path, {"messages": messages, "tools": [{"name": "</s>"}]}, template) == [
        "</s><user></s>a</s>!</s>\n<assistant>[</s>b|c</s>!</s>]\n<user></s>d</s>!</s>\n<assistant>[</s>e|f</s>!</s>]\n",
        "in 1 rows a message spells a control token, which stays text, first at line 1",
    ]
    reader = Reader(checkpoint("llama", template=template), 200, datetime(2001, 2, 3))
    (example,) = reader.examples(tmp_path / "x.jsonl", print)
    assert (example.ids == reader.tokenizer.eos_token_id).sum() == len(messages)


def sharegpt(*turns):
    return [{"from": speaker, "value": text} for speaker, text in turns]


ASKED = "<user>a</s>\n<assistant>[b</s>]\n"
TOLD = "<system>S</s>\n"
IGNORED = "These columns are ignored: {}; see --columns".format


@pytest.mark.parametrize(
    ("row", "columns", "expected"),
    [
        ({"instruction": "a", "input": "", "output": "b"}, {}, [ASKED]),
        (
            {"Instruction": "a", "Input": "c", "Output": "b", "id": 0},
            {},
            [ASKED.replace("a<", "a\n\nc<"), IGNORED("id")],
        ),
        ({"instruction": "a", "output": "b", "history": [["a", "b"]]}, {}, [ASKED.replace("[b</s>]", "b</s>") + ASKED]),
        ({"input": "a", "output": "b"}, {}, [ASKED]),
        ({"instruction": "a", "output": "b", "prompt": "a b"}, {}, [ASKED, IGNORED("prompt")]),
        ({"prompt": "a", "completion": "b</s>\n"}, {}, [ASKED]),
        (
            {
                "conversations": [
                    *sharegpt(("human", "a")),
                    {"from": "gpt", "value": "b", "loss": False},
                    *sharegpt(("human", "a"), ("gpt", "b")),
                ]
            },
            {},
            [ASKED.replace("[b</s>]", "b</s>") + ASKED],
        ),
        ({"conversations": sharegpt(("system", "S"), ("human", "a"), ("gpt", "b"))}, {}, [TOLD + ASKED]),
        ({"conversations": json.dumps(sharegpt(("human", "a"), ("gpt", "b"))), "system": "S"}, {}, [TOLD + ASKED]),
        ({"system": "S", "prompt": "a", "completion": "b", "input": "c"}, {}, [TOLD + ASKED, IGNORED("input")]),
        ({"system": "S", "prompt": "a", "completion": "b"}, {"system": ""}, [ASKED, IGNORED("system")]),
        (
            {"text": "t", "system": "S", "instruction": "a", "output": "b"},
            {},
            ["[t</s>]", IGNORED("system, instruction, output")],
        ),
        ({"text": "t", "instruction": "a", "output": "b"}, {"text": ""}, [ASKED, IGNORED("text")]),
        ({"text": "a", "Answer": "b", "x": "S"}, dict(prompt="text", completion="answer", system="x"), [TOLD + ASKED]),
    ],
)
def test_the_usual_columns_and_named_ones_are_read(read, tmp_path, row, columns, expected):
    assert read_row(read, tmp_path, row, **columns) == expected


def test_a_table_takes_named_columns_and_a_misspelt_name_is_refused(read, tmp_path):
    write_csv(path := tmp_path / "x.csv", [{"Q": "a", "A": "b"}], delimiter=";")
    assert read(path, prompt="Q", completion="A") == [ASKED]
    with pytest.raises(TensorliftError, match="'sytsem' for system, and no row has that column"):
        read(path, prompt="Q", completion="A", system="sytsem")


def test_without_a_template_the_parts_of_an_instruction_are_paragraphs(read, tmp_path):
    row = {"system": "S", "instruction": "a", "input": "c", "output": "b"}
    assert read_row(read, tmp_path, row, None) == ["S\n\na\n\nc\n\n[b</s>]"]


def test_all_of_a_text_file_is_learnt(read, tmp_path, monkeypatch):
    monkeypatch.setattr(examples, "_PIECE", 5)
    (tmp_path / "x.txt").write_bytes("one\r\n\r\ntwo and 3\r\n".encode("utf-8-sig"))
    assert read(tmp_path / "x.txt", max_length=6) == ["o[ne\n\nt]", "t[wo an]", "n[d 3</s>]"]


def test_a_folder_is_read_in_order_without_the_results_in_it(read, tmp_path):
    files = {"b.txt": "bb", "a/x.jsonl": '{"text": "aaaaaaaaa"}', "README.md": "no", ".hidden.txt": "no"}
    for name, text in (files | {"out/tensorlift-run.json": "{}", "out/metrics.jsonl": "{}"}).items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    assert read(tmp_path, max_length=4, notes=(notes := [])) == ["[aaaa]", "b[b</s>]"]
    assert notes[0] == "Reading a/x.jsonl, b.txt"
    assert notes[1].startswith("Passing over README.md: ")
    assert "first at a/x.jsonl, line 1" in notes[2]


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
        ("x.jsonl", b'{"messages": [{"from": "robot"}]}', r'line 1: messages\[0\] needs a "role"'),
        ("x.json", b'{"prompt": [{"role": "user", "content": [{"type": "image"}]}], "completion": "b"}', "only text"),
        ("x.jsonl", b'{"conversations": [{"from": "function_call", "value": "{}"}]}', 'needs a "name"'),
        ("x.jsonl", b'{"instruction": "a", "input": 5, "output": "b"}', "line 1: input must be text"),
        ("x.jsonl", b'{"instruction": "a", "output": "b", "history": ["c"]}', "history must be a list of pairs"),
        ("x.csv", b"messages\n[{", "line 2: messages is not JSON"),
        ("x.jsonl", '{"text": "é"}'.encode("cp1252"), "is not UTF-8"),
        ("x.jsonl", b"", "holds no example"),
        ("x.json", b"[\n" + GOOD + b',\n\n{"txet": "a"}]', "line 4: a row holds either"),
        ("x.csv", b'prompt,completion\n"a\nb",c\n\nd,\n', "line 5: a row holds either"),
        ("x.csv", b"prompt,completion\na,b\nc,d,e\n", "line 3: the row has 3 cells, and the header 2"),
        ("x.csv", b"question,answer\na,b\n", "line 1: the header must name"),
        ("x.tsv", b'text\na, b\n"Hello" she said\n', "line 3: a cell that starts with a quote"),
        ("x.parquet", b"PAR1", "cannot read"),
        ("x.txt", GOOD, "holds rows of JSON"),
        ("x.docx", b"text", "must end in"),
        ("x.txt", "text".encode("utf-16-le"), "as UTF-16"),
    ],
    ids=lambda x: str(x)[:20],
)
def test_a_bad_row_is_reported_with_its_line(read, tmp_path, name, contents, message):
    (tmp_path / name).write_bytes(contents)
    with pytest.raises(TensorliftError, match=message):
        read(tmp_path / name)


@given(st.lists(st.integers(2, 40), min_size=1, max_size=30), st.integers(1, 4), st.integers(0, 90))
def test_ranks_take_equally_many_passes_and_every_token_once(lengths, size, most):
    some = [Example(np.full(length, number + 1), np.ones(length, bool)) for number, length in enumerate(lengths)]
    shares = [batches.passes(some, Ranks(rank, size), most) for rank in range(size)]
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
