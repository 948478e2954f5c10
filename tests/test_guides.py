"""The guides' worked examples hold for today's source."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import tensorlift
from tensorlift.specs import LayoutSpec

ROOT = Path(__file__).parents[1]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(encoding="utf-8"), re.DOTALL)


def apply_diffs(page, root):
    """Returns the files that changed."""
    changed = set()
    for name, hunk in re.findall(r"^\+\+\+ (\S+)\n((?:(?!\+\+\+).*\n)+)", "".join(blocks(page, "diff")), re.MULTILINE):
        before, after = ("".join(x[1:] for x in hunk.splitlines(True) if x[0] in kept) for kept in (" -", " +"))
        text = (root / name).read_text(encoding="utf-8")
        assert text.count(before) == 1, name
        (root / name).write_text(text.replace(before, after), encoding="utf-8")
        changed.add(name)
    return changed


def test_the_architectures_layer_has_the_specs_and_kernels_that_it_shows():
    page, names = (ROOT / "docs/architecture.md").read_text(encoding="utf-8"), {}
    (code,) = blocks("architecture.md", "python")
    exec(code, names)
    model = tensorlift.load(names["Tiny"]())
    assert f"    {', '.join(x.title for x in model.program.specs if not isinstance(x, LayoutSpec))}\n" in page
    shown = re.findall(r"`(\w+)`", " ".join(re.findall(r"^\| `\w+Step` .*\|(.*)\|$", page, re.MULTILINE)))
    assert shown == [call.kernel.partition(".")[0] for call in model.engine.image.calls]


def test_log_softmax_takes_four_files_and_no_kernel(tmp_path):
    for folder in "src", "tests", "benchmarks", "examples":
        shutil.copytree(ROOT / folder, tmp_path / folder)
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    changed = apply_diffs("idioms.md", tmp_path)
    sources = {name for name in changed if name.startswith("src/")}
    assert len(sources) <= 4 and not any("backends" in name for name in sources)
    command = [sys.executable, "-m", "pytest", "-q", "-k", "test_log_softmax", *sorted(changed - sources)]
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "src")}
    result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout
