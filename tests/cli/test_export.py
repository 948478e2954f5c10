"""`tensorlift export`, and the other commands on its result."""

import json
from pathlib import Path

RELEASED = Path(__file__).parents[1] / "exports/format1"


def test_an_export_answers_as_its_checkpoint_does(command, folder, tmp_path):
    out = tmp_path / "new/export"
    code, printed, _ = command("export", folder, "--out", out, "--context", 64, "--json")
    assert not code and json.loads(printed) == {"out": str(out), "bytes": sum(x.stat().st_size for x in out.iterdir())}
    replies = [command("run", model, "Hi", "--context", 64, "--max-tokens", 6)[:2] for model in (folder, out)]
    assert replies[0] == replies[1] and replies[0][1].strip()
    assert "never overwrites" in command("export", folder, "--out", out)[0]


def test_each_command_works_on_an_export_or_says_why_not(command, tmp_path):
    (lines := tmp_path / "in.jsonl").write_text('{"prompt": "Hi"}\n')
    assert not command("batch", RELEASED, lines, "--out", tmp_path / "out.jsonl", "--max-tokens", 2)[0]
    assert "error" not in json.loads((tmp_path / "out.jsonl").read_text())
    assert "matmul_int4" in command("explain", RELEASED)[1]
    assert "is an export" in command("verify", RELEASED)[0]
    assert "is an export" in command("finetune", RELEASED, lines, "--out", tmp_path / "tuned")[0]
