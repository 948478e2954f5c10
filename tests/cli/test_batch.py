import json
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tensorlift
from tensorlift.cli.asking import Asker
from tensorlift.cli.batch import _answer, lines
from tensorlift.cli.batch.lines import Line, Lines
from tensorlift.cli.batch.results import Results
from tensorlift.decoding.options import Options
from tensorlift.errors import TensorliftError

PROMPTS = [{"id": f"q{n}", "prompt": f"Café {n}", "max_tokens": 1 + 5 * n % 7} for n in range(8)]


def jsonl(rows):
    return "".join(json.dumps(x, ensure_ascii=False) + "\n" for x in rows).encode()


def rows_in(path):
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


def user(text):
    return {"role": "user", "content": text}


@pytest.fixture(scope="module")
def model(folder):
    return tensorlift.load(folder, threads=1)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.jsonl"


@pytest.fixture
def batch(command, folder, tmp_path, out):
    def run(data, *flags, model=folder):
        (path := tmp_path / "in.jsonl").write_bytes(data)
        return command("batch", model, path, "--out", out, "--threads", 1, "--max-tokens", 3, *flags)[0]

    return run


def test_rows_are_generates_replies_and_a_line_overrides_the_flags(batch, out, model):
    system, own = ({"role": "system", "content": text} for text in ("Be brief.", "Rhyme."))
    sampled = {"temperature": 1.0, "seed": 3, "max_tokens": 5}
    cases = [
        ({"id": 7, "prompt": "Hi"}, [system, user("Hi")], {}),
        ({"messages": [user("Hi")], "prompt": None, **sampled, "seed": 3.0}, [system, user("Hi")], sampled),
        ({"id": {"a": "é\u2028"}, "messages": [own, user("Hi")]}, [own, user("Hi")], {}),
        ({"prompt": "Hi", "logit_bias": {"99": 50}, "logprobs": 2}, [system, user("Hi")], {"logit_bias": {99: 50}}),
    ]
    assert batch(jsonl(line for line, _, _ in cases), "--system", "Be brief.") == 0
    for number, (row, (line, messages, options)) in enumerate(zip(rows_in(out), cases, strict=True), 1):
        reply = model.generate(messages, **{"max_tokens": 3} | options)
        assert (row["line"], row.get("id")) == (number, line.get("id"))
        assert (row["text"], row["token_ids"], row["finish_reason"]) == (reply.text, reply.token_ids, "length")
        assert row["prompt_tokens"] == len(model.encode(messages))
    assert [(x["token_id"], len(x["alternatives"])) for x in row["logprobs"]] == [(99, 2)] * 3


def test_raw_prompts_and_a_lines_own_shape(batch, out, model):
    assert batch(jsonl([{"prompt": "Hi"}, {"prompt": "Hi", "schema": {"const": 5}}]), "--raw", "--regex", "[ab]") == 0
    assert [(x["text"], x["prompt_tokens"]) for x in rows_in(out)] == [
        (model.generate("Hi", regex="[ab]").text, 1),
        ("5", 1),
    ]


def test_a_model_may_draft_for_itself(batch, out, model):
    assert batch(jsonl(PROMPTS), "--raw", "--draft", "self") == 0
    expected = [model.generate(x["prompt"], x["max_tokens"], decode="causal").token_ids for x in PROMPTS]
    assert [row["token_ids"] for row in rows_in(out)] == expected


def test_a_call_is_in_its_row(batch, out, tmp_path):
    parameters = {"type": "object", "properties": {"on": {"const": True}}, "required": ["on"]}
    tools = [{"type": "function", "function": {"name": "lamp", "parameters": parameters}}]
    (path := tmp_path / "tools.json").write_text(json.dumps(tools))
    line = {"prompt": "Hi", "tool_choice": "required", "parallel_tool_calls": False, "max_tokens": 100}
    assert "tools" in batch(jsonl([line]), "--tools", path) and not out.exists()
    assert batch(jsonl([line]), "--tools", path, "--generic-tools") == 0
    (row,) = rows_in(out)
    assert [(x["name"], x["arguments"]) for x in row["tool_calls"]] == [("lamp", {"on": True})]
    assert row["finish_reason"] == "tool_calls"


def test_a_flag_that_would_fail_every_line_stops_the_batch(batch, out):
    assert "regex cannot be enforced" in batch(jsonl(PROMPTS), "--regex", "(") and not out.exists()


def test_a_bad_line_gets_an_error_row(batch, out, monkeypatch):
    monkeypatch.setattr(lines, "MAX_PROMPT_BYTES", 200_000)
    bad = {
        b'{"prompt": "Hi"': "not JSON",
        b'{"prompt": "caf\xe9"}': "not UTF-8",
        b'{"prompt": "\\ud800"}': "not JSON",
        b'["Hi"]': "one JSON object",
        b"[" * 100_000: "not JSON",
        b'{"prompt": "%b"}' % (b"x" * 500_000): "longer than",
        b'{"prompt": "%b"}' % (b"1" * 150_000): "context",
        b'{"text": "Hi"}': "neither prompt nor messages",
        b'{"prompt": "Hi", "messages": []}': "both",
        b'{"prompt": [1]}': "must be a string",
        b'{"messages": "Hi"}': "list of objects",
        b'{"prompt": "Hi", "draft": "other"}': "cannot be set",
        b'{"prompt": "Hi", "logit_bias": {"a": 1}}': "logit_bias",
        b'{"prompt": "Hi", "cls": "spam"}': "no option 'cls'",
        b'{"id": 5, "prompt": "Hi", "max_new_tokens": 1}': "Use max_tokens",
    }
    assert batch(b"\n".join([*bad, b'{"prompt": "Hi"}'])) == 0
    *failed, last = rows_in(out)
    for row, message in zip(failed, bad.values(), strict=True):
        assert message in row["error"]
    assert failed[-1]["id"] == 5 and (last["line"], len(last["token_ids"])) == (len(bad) + 1, 3)


SCALARS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text("ab1", max_size=2)
KEYS = st.sampled_from(["role", "content", "type", "function", "name", "1"])
VALUES = st.recursive(SCALARS, lambda x: st.lists(x, max_size=2) | st.dictionaries(KEYS, x, max_size=2), max_leaves=4)


@settings(max_examples=150)
@given(st.sampled_from([*Options.__annotations__, "id", "messages"]), VALUES)
def test_any_value_of_any_field_gives_one_row(model, name, value):
    fields = {"messages": [user("Hi")], "regex": "a", "temperature": 1, name: value}
    kept = []
    _answer(Asker(model, {"max_tokens": 2}), [Line(0, 1, jsonl([fields]))], 1, lambda _, row: kept.append(row))
    assert len(kept) == 1 and ("error" in kept[0]) != ("text" in kept[0])


def test_a_long_reply_holds_up_no_other_and_lines_are_read_only_for_a_free_slot(model):
    taken, kept = [], []

    def read():
        for place in range(12):
            taken.append(place)
            assert len(taken) - len(kept) <= 2
            yield Line(place, place + 1, jsonl([{"prompt": "Hi", "max_tokens": 1 if place else 40}]))

    _answer(Asker(model, {"decode": "causal"}), read(), 2, lambda line, _: kept.append(line.place))
    assert kept == [*range(1, 12), 0]


def test_files_as_people_save_them(tmp_path):
    def read(data):
        (path := tmp_path / "in.jsonl").write_bytes(data)
        with closing(Lines(path)) as found:
            return [line.fields() for line in found]

    clean = jsonl(PROMPTS)
    for saved in b"\xef\xbb\xbf" + clean, clean[:-1], *(clean.replace(b"\n", x) for x in (b"\r\n", b"\r", b"\n \n")):
        assert read(saved) == PROMPTS
    for encoding in "utf-16", "utf-16-le", "utf-16-be":
        with pytest.raises(TensorliftError, match="UTF-16"):
            read(clean.decode().encode(encoding))
    with pytest.raises(TensorliftError, match="Save it as JSON Lines"):
        read(json.dumps(PROMPTS, indent=2).encode())


def test_an_input_that_changes_during_the_run_stops_it(tmp_path):
    (path := tmp_path / "in.jsonl").write_bytes(jsonl(PROMPTS))
    with closing(Lines(path)) as found, pytest.raises(TensorliftError, match="changed while"):
        for _ in found:
            path.write_bytes(jsonl(PROMPTS[1:]))


@settings(max_examples=25)
@given(st.permutations(range(6)), st.integers(0, 6), st.integers(0, 120), st.booleans())
def test_any_order_and_any_cut_end_in_the_same_file(tmp_path_factory, order, done, cut, is_empty):
    rows = [{"line": n + 1, "error" if n % 3 else "text": "é" * n} for n in range(6)]
    out = tmp_path_factory.mktemp("cut") / "out.jsonl"
    with Results(out, {}) as results:
        for place in order[:done]:
            results.add(place, rows[place])
    out.write_bytes(b"" if is_empty else out.read_bytes()[:cut])
    with Results(out, {}) as results:
        for place in order:
            if not results.has(place):
                results.add(place, rows[place])
        assert (results.finish(), results.count) == (4, 6)
    assert out.read_bytes() == jsonl(rows)


def test_a_killed_batch_goes_on_without_making_a_reply_twice(batch, folder, tmp_path, out, monkeypatch):
    data = jsonl([{"prompt": "Slow", "max_tokens": 12}, *PROMPTS])
    batch(data)
    expected = out.read_bytes()
    out.unlink()
    script = """if True:
        import os, signal
        from tensorlift import cli
        from tensorlift.cli.batch.results import Results
        add = Results.add
        def add_and_die(self, *row):
            add(self, *row)
            if self.count == 4:
                os.kill(os.getpid(), signal.SIGKILL)
        Results.add = add_and_die
        cli.main()"""
    flags = "batch", folder, tmp_path / "in.jsonl", "--out", out, "--threads", "1", "--max-tokens", "3"
    assert subprocess.run([sys.executable, "-c", script, *flags]).returncode == -9
    added, add = [], Results.add
    monkeypatch.setattr(Results, "add", lambda *arguments: added.append(add(*arguments)))
    assert batch(data, "--slots", 2) == 0 and out.read_bytes() == expected and len(added) == 5
    assert batch(data) == 0 and out.read_bytes() == expected and len(added) == 5


def test_another_job_is_refused_and_nothing_is_overwritten(batch, folder, tmp_path, out):
    data, journal = jsonl(PROMPTS), tmp_path / "out.jsonl.journal"
    batch(data)
    out.write_bytes(torn := out.read_bytes()[:-20])
    copy = shutil.copytree(folder, tmp_path / "model")
    (copy / "generation_config.json").write_text("{}")
    assert "in the input" in batch(jsonl(PROMPTS[::-1]))
    assert "in the model" in batch(data, model=copy)
    assert "in --temperature" in batch(data, "--temperature", 1)
    with closing(sqlite3.connect(journal)) as other:
        other.execute("PRAGMA locking_mode = EXCLUSIVE")
        other.execute("BEGIN EXCLUSIVE")
        assert "another batch is writing" in batch(data)
    assert out.read_bytes() == torn
    for foreign, line in (b"notes", 1), (torn.replace(b"q2", b"Q2"), 3), (torn + b"\n", 8):
        out.write_bytes(foreign)
        assert f"line {line} is not what this batch wrote" in batch(data) and out.read_bytes() == foreign
    with closing(sqlite3.connect(journal)) as other:
        other.execute("PRAGMA user_version = 2")
    assert "format 2" in batch(data)
    journal.write_text("someone's notes " * 20)
    assert "not a database" in batch(data) and journal.read_text() == "someone's notes " * 20
    journal.unlink()
    assert "no journal" in batch(data) and out.read_bytes() == foreign and not journal.exists()


def test_a_second_copy_is_refused_while_the_first_runs(out):
    for place in range(2):  # The journal is new, and then it is not.
        with Results(out, {}) as first:
            first.add(place, {"line": place + 1})
            with pytest.raises(TensorliftError, match="another batch"), Results(out, {}):
                pass
    assert rows_in(out) == [{"line": 1}, {"line": 2}]
