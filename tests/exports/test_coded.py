"""A publisher's matrices go through a loaded model to an export, and come out as they went in."""

import numpy as np

import tensorlift
from tensorlift import specs
from tensorlift.backends.cpu.targets import select_target
from tensorlift.checkpoint.text import TextSettings
from tensorlift.compiler.cache import uncached
from tensorlift.compiler.generate import build_image
from tensorlift.compiler.held import Held
from tensorlift.compiler.settings import Settings, backend_for
from tensorlift.compiler.traced import write_trace
from tensorlift.exports.reading import Export
from tensorlift.runtime.engine import Engine
from tests.formats import FORMATS, CodedSketch, random_coded
from tests.sketch import T


def test_fused_and_shared_matrices_keep_their_codes(tmp_path):
    sketch = CodedSketch(5)
    x = sketch.rows(64)
    matrices = {sketch.coded(x): x for x in (random_coded(FORMATS["nvfp4"], 20, 64, seed=n) for n in range(2))}
    first, second = (sketch.times(x, weight) for weight in matrices)
    # The first is in a stack of its own too.
    third = sketch.times(sketch.map("tanh", x), next(iter(matrices)))
    sketch.add(lambda y: specs.ConcatSpec((first, second, third), y, 2), 1, T, 60)
    settings = Settings(backend_for("cpu", select_target(), 1))
    write_trace(tmp_path, sketch.program(), constants={}, tables={}, context_note=None)
    build_image(tmp_path, sketch.reader(), tmp_path, settings, uncached(tmp_path))
    engine = Engine(tmp_path, settings.backend)
    model = tensorlift.Model(engine, held=Held(tmp_path, engine.image, settings), text=TextSettings(frozenset()))
    model.save(folder := tmp_path / "export")

    export = Export(folder, "export")
    assert len(export.manifest.coded) == 3
    for name in export.manifest.coded:
        found, expected = export.read(specs.Symbol(name)), matrices[specs.Symbol(name.partition("#")[0])]
        assert found.format == expected.format
        np.testing.assert_array_equal(found.codes, expected.codes)
        np.testing.assert_array_equal(found.values(), expected.values())
    before, after = (x.sequence().commit(sketch.ids) for x in (model, tensorlift.load(folder, threads=1)))
    np.testing.assert_array_equal(after, before)
