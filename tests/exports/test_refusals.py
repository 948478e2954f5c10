"""A damaged or hostile export gets one clear message."""

import json
import shutil
import sys
from contextlib import contextmanager
from pathlib import Path

import ml_dtypes  # noqa: F401 (NumPy learns of bfloat16)
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import tensorlift
from tensorlift import TensorliftError, specs
from tensorlift.backends.cpu import system
from tensorlift.exports.limits import check_limits
from tensorlift.specs.validation import check_indices, check_program
from tests.backends.guards.fence import HAS_GUARDS
from tests.sketch import Sketch, T

RELEASED = Path(__file__).with_name("format1")
SHARD = "weights-00001.safetensors"


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(RELEASED, tmp_path / "export")


@contextmanager
def editing(path):
    is_json = path.suffix == ".json"
    yield (contents := json.loads(path.read_bytes()) if is_json else load_file(path))
    path.write_text(json.dumps(contents)) if is_json else save_file(contents, path)


def assert_refused(folder, message):
    with pytest.raises(TensorliftError, match=message) as raised:
        tensorlift.load(folder, threads=1)
    assert str(raised.value).isprintable()


def first(program, kind):
    return next(spec for spec in program["specs"] if spec["spec"] == kind)


@pytest.mark.parametrize("name", [SHARD, "program.json", "tensorlift.json", "tokenizer.json"])
def test_a_truncated_or_missing_file(folder, name):
    (folder / name).write_bytes((folder / name).read_bytes()[:-20])
    assert_refused(folder, f"In {name}: .*(truncated|EOF)")
    (folder / name).unlink()
    assert_refused(folder, f"its {name} is missing" if name == "tensorlift.json" else f"In {name}: it is missing")


@pytest.mark.parametrize(
    ("field", "change", "message"),
    [
        ("scales", lambda x: x[:-1], r"/scales is BF16 \[\d+, 1\], but must be BF16"),
        ("scales", lambda x: x.astype(np.float32), "/scales is F32"),
        ("scales", lambda x: np.full_like(x, np.nan), "`scales` holds NaN"),
        ("factors", lambda x: x * np.inf, "`factors` holds NaN or infinity"),
        ("codes", lambda x: x[1:], "/codes is U8 .* bit-packed"),
        ("codes", lambda x: np.full((len(x), 8), 255, np.uint8), "a code takes more than"),
    ],
)
def test_a_wrong_array_of_a_quantised_matrix(folder, field, change, message):
    with editing(folder / SHARD) as tensors:
        name = min(x for x in tensors if x.endswith(field))
        tensors[name] = change(tensors[name])
    assert_refused(folder, f"In {SHARD}: .*{message}")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: x.update(format=3, written_by="9.1", more=1), "format 3, written by tensorlift '9.1'.* upgrade"),
        (lambda x: x.update(shards=2), "weights-00002.safetensors: it is missing"),
        (lambda x: x.update(shards=["../x"]), r"Expected `int`.*\$.shards"),
        (lambda x: x.update({"\x1b[2J": 1}), "unknown field"),
        (lambda x: x.update(context_note="\x1b[2J"), "holds a control character"),
        (lambda x: x.update(formats=[]), "has the format 0, but there are 0"),
        (lambda x: x["text"].update(stop_ids=[259]), "token id 259 is outside the vocabulary, 0 to 258"),
    ],
)
def test_a_wrong_manifest(folder, change, message):
    with editing(folder / "tensorlift.json") as manifest:
        change(manifest)
    assert_refused(folder, message)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: x.update(context=65), r"\[64, \d+\], but must be F32 or F16 \[65, "),
        (lambda x: x["tensors"][-1].update(shape=[1, {}, 1 << 40]), "a size is 1 to 16777216"),
        (lambda x: first(x, "Attention").update(group=7), r"\(Attention\): .* groups of 7"),
        (lambda x: first(x, "Attention").update(mask={}), "lets tokens see later ones"),
        (lambda x: first(x, "Attention")["mask"].update(window=0), "its window is 0 tokens"),
        (lambda x: first(x, "Attention")["mask"].update(later=1), "In program.json: .* unknown field `later`"),
        (lambda x: first(x, "Permute").update(axes=[0, 1, 1, 9]), "its axes do not name each"),
        (lambda x: first(x, "Reduction").update(cols=1), r"\(RmsNorm\): .* must have T elements"),
    ],
)
def test_a_wrong_program(folder, change, message):
    with editing(folder / "program.json") as program:
        change(program)
    assert_refused(folder, message)


def test_a_tokenizer_with_a_huge_id(folder):
    with editing(folder / "tokenizer.json") as tokenizer:
        tokenizer["model"]["vocab"]["far"] = 4_000_000_000
    assert_refused(folder, "In tokenizer.json: its ids go far beyond")


@pytest.mark.parametrize(
    "part",
    [
        {"normalizer": {"type": "Precompiled", "precompiled_charsmap": "AAAA"}},
        {"decoder": {"type": "Strip", "content": "a", "start": 0, "stop": 9}},
    ],
)
def test_a_tokenizer_on_which_its_library_panics(folder, part):
    with editing(folder / "tokenizer.json") as tokenizer:
        tokenizer |= part
    assert_refused(folder, "In tokenizer.json: (Precompiled|index out of bounds)")


@pytest.mark.skipif(sys.platform == "win32", reason="It has no such device")
def test_a_link_to_an_endless_file(folder):
    (folder / SHARD).unlink()
    (folder / SHARD).symlink_to("/dev/zero")
    assert_refused(folder, "not a regular file")


@pytest.mark.parametrize("index", [4, 5, -1, 0.5, np.nan])
def test_stored_indices_are_checked_by_their_values(index):
    sketch = Sketch(3)
    stored, table = sketch.weight(2, values=[0, index]), sketch.weight(5, 7)
    ids = sketch.add(lambda y: specs.ExpandSpec(stored, y), T, 2)
    sketch.reshape(sketch.add(lambda y: specs.EmbeddingSpec(ids, table, y), T, 2, 7), T, 14)
    check_program(program := sketch.program())
    if index == 4:
        return check_indices(program, sketch._weights.get)
    with pytest.raises(TensorliftError, match="indices of this EmbeddingSpec may be out of range"):
        check_indices(program, sketch._weights.get)


def test_token_ids_must_fit_a_table_that_stored_indices_share():
    sketch = Sketch(100)
    sketch.rows(4)
    stored, small = sketch.weight(1, values=[0]), sketch.weight(2, 4)
    zeros = sketch.add(lambda y: specs.ExpandSpec(stored, y), 1, T)
    ids = sketch.add(lambda y: specs.ConcatSpec((sketch.input, zeros), y, 0), 2, T)
    sketch.add(lambda y: specs.EmbeddingSpec(ids, small, y), 2, T, 4)
    with pytest.raises(TensorliftError, match="indices of this EmbeddingSpec may be out of range"):
        check_indices(sketch.program(), sketch._weights.get)


def test_indices_that_are_computed_need_a_bound():
    sketch = Sketch(3)
    x = sketch.rows(4)
    sketch.add(lambda y: specs.GatherSpec(x, x, y), 1, T, 4)
    with pytest.raises(TensorliftError, match="indices of this GatherSpec may be out of range"):
        check_indices(sketch.program(), sketch._weights.get)


@pytest.mark.parametrize(("width", "unit"), [(1 << 23, "values"), (1 << 14, "products")])
def test_a_small_file_cannot_ask_for_much_work(width, unit):
    sketch = Sketch(3)
    x = sketch.rows(1)
    wide = sketch.add(lambda y: specs.ExpandSpec(x, y), 1, T, width)
    sketch.add(lambda y: specs.TopKSpec(wide, y, width), 1, T, width)
    check_program(program := sketch.program())
    with pytest.raises(TensorliftError, match=f"a token takes more than .* {unit}, the limit for 3 weights"):
        check_limits(program)


def test_a_small_file_cannot_have_its_experts_packed_many_times():
    sketch = Sketch(3)
    x, cube = sketch.reshape(sketch.rows(1), T, 1, 1), sketch.weight(1 << 20, 1, 1)
    ids = sketch.reshape(sketch.input, T)
    for _ in range(200):
        sketch.add(lambda y: specs.ExpertLinearSpec(x, ids, cube, y), T, 1, 1)
    with pytest.raises(TensorliftError, match=r"a token takes more than .* products"):
        check_limits(sketch.program())


def test_a_small_file_cannot_take_more_memory_than_there_is(folder, monkeypatch):
    monkeypatch.setattr(system, "available_memory", lambda: 2 * 10**9)
    sketch, heads = Sketch(3), 1 << 16
    x = sketch.rows(1)
    q = sketch.add(lambda y: specs.ExpandSpec(x, y), heads, T, 1)
    mixed = sketch.add(lambda y: specs.AttentionSpec(q, q, q, y, 1.0, mask=specs.Mask(causal=True)), heads, T, 1)
    sketch.permute(mixed, 2, 1, 0)
    (folder / "program.json").write_text(sketch.program().to_json())
    save_file({symbol.name: values for symbol, values in sketch._weights.items()}, folder / SHARD)
    with editing(folder / "tensorlift.json") as manifest:
        manifest["coded"] = {}
    assert_refused(folder, r"needs [\d.]+ GB besides its weights to run one sequence, and 2\.0 GB are available")


@pytest.mark.skipif(not HAS_GUARDS, reason="It needs guard pages")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_mutants_are_refused_or_run_between_guards():
    from benchmarks.export_mutants import SOUND, campaign

    outcomes = list(campaign(RELEASED, range(12)))
    assert {outcome.kind for _, _, outcome in outcomes} == set(SOUND), outcomes
