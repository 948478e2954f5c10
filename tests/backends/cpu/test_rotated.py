"""Quantised panels to a `Coded` and back."""

import numpy as np
import pytest

from tensorlift.backends.cpu.kernels.lookup import LookupKernel
from tensorlift.backends.cpu.quantiser import Quantiser
from tensorlift.backends.cpu.standalone import Standalone
from tensorlift.weights.quantised import column_factors
from tensorlift.weights.rotated import pack_rotated, rotated_format
from tensorlift.weights.store import Placed
from tensorlift.weights.unpacking import unpacked

OUTPUTS = 37


def joined(pieces):
    return np.concatenate([piece.view(np.uint8).ravel() for piece in pieces])


def quantised(target, cubes, panels):
    factors, quantise = column_factors(cubes), Quantiser(target, 1)
    experts = zip(*cubes, strict=True)
    return joined([factors, *(piece for expert in experts for piece in quantise(expert, panels, factors))])


@pytest.mark.parametrize(("bits", "blocks", "depth"), [(4, 1, 100), (4, 3, 380), (6, 2, 256), (8, 5, 300)])
def test_no_bit_is_lost_and_the_values_are_those_that_the_kernels_read(target, bits, blocks, depth):
    cubes = list(np.random.default_rng(0).standard_normal((2, 3, OUTPUTS, depth), np.float32))
    place = Placed("matrices", 0, "bfloat16", 3, OUTPUTS, depth, None, rotated_format(bits, blocks))
    panels = place.panels(target)
    assert panels.blocks == blocks
    stored = quantised(target, cubes, panels)
    coded = unpacked(stored, place, 2, target)
    assert coded[0].format == place.format
    np.testing.assert_array_equal(joined(pack_rotated(coded, panels)), stored)

    narrow, matrix = panels._replace(width=8), coded[1].rearranged(lambda x: x[2])
    table, rows = joined(pack_rotated([matrix], narrow)), np.zeros((OUTPUTS, depth), np.float32)
    look_up = Standalone(target, 1, LookupKernel(narrow, per_row=1, ids_stride=1).emit)
    look_up(rows=OUTPUTS, y=rows, ids=np.arange(OUTPUTS, dtype=np.int32), table=table)
    np.testing.assert_allclose(matrix.values(), rows, atol=1e-5)
    assert np.std(rows - cubes[1][2]) < 2.0 ** (1 - bits)
