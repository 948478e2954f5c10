"""Guards for the ops' kernels. A call runs on guarded copies of its arrays first, and must give the same bits."""

from contextlib import contextmanager
from functools import cache
from itertools import chain
from unittest.mock import patch

import numpy as np
from numpy.lib.stride_tricks import as_strided

from tensorlift.backends.cpu import jit
from tensorlift.backends.cpu.ops import openmp
from tensorlift.backends.cpu.ops.grouped import Product, Sum, product_sums
from tensorlift.backends.cpu.values import SIZES
from tensorlift.pytorch.ops import launch
from tests.backends.guards.fence import SIDES, Fence, view
from tests.backends.guards.pieces import Pieces


@contextmanager
def guarded_ops(target):
    """The kernels hold addresses of this process, so they must stay out of the cache on disk."""
    with (
        patch.object(launch, "_kernels", {}),
        patch.object(launch, "_load", _GuardedKernel),
        patch.object(launch, "_target", lambda setting: target),
    ):
        yield


class _Strided:
    """An array's elements, whose guarded copy spans from the first to the last."""

    def __init__(self, address, dtype, shape, strides):
        self.address, self._size, self._shape, self._strides = address, SIZES[dtype], shape, strides
        self._count = all(shape) and 1 + sum((n - 1) * stride for n, stride in zip(shape, strides, strict=True))

    def copied(self, fence, name):
        return fence.copy(name, self.address, self._count * self._size)

    def read(self, address):
        elements = view(address, self._count, f"u{self._size}")
        return as_strided(elements, self._shape, [stride * self._size for stride in self._strides]).tobytes()


@cache
class _GuardedKernel:
    def __init__(self, emit, target, names, forms):
        self._emit, self._pieces, self._forms = emit, Pieces(), dict(zip(names, forms, strict=True))
        with self._pieces.movable():
            code = openmp.compile_kernel(target, emit, self._forms)
        self._body = jit.Library(code, [emit.__name__])
        self._loaded = openmp.LoadedKernel(code, self._forms, launch._openmp())

    def __call__(self, threads, slots):
        results = [self._run_guarded(Fence(side), threads, list(slots)) for side in SIDES]
        self._loaded(threads, slots)
        for name, array, found in chain(*results):
            # Each thread has its own replays, and which thread takes a head is a matter of timing.
            assert name == "replays" or found == array.read(array.address), f"{name} differs between guards"

    def _run_guarded(self, fence, threads, slots):
        copies, slot = [], 0

        def guarded(name, *description):
            array = _Strided(*description)
            copies.append((name, array, address := array.copied(fence, name)))
            return address

        tables = {}
        for name, form in _leaves(self._forms):
            if isinstance(form, openmp.ArrayForm):
                address, *sizes = slots[slot : slot + 1 + 2 * form.rank]
                slots[slot] = guarded(name, address, form.dtype, sizes[: form.rank], sizes[form.rank :])
                tables[name] = slots[slot], sizes[: form.rank]
                slot += 1 + 2 * form.rank
            else:
                slot += form in (int, float)
        if self._emit is product_sums:
            copies.clear()
            tables = {name: view(at, np.prod(shape), np.int64).reshape(shape) for name, (at, shape) in tables.items()}
            _guard_matrices(guarded, self._forms["storage"], **tables)
        packed = np.frombuffer(self._loaded._pack(*[0] * openmp._HEADER_SLOTS, *slots), np.uint8)
        with self._pieces.moved_into(fence):
            name = self._emit.__name__
            fence.run(name, self._body[name], fence.array("the arguments", packed), threads)
        return [(name, array, array.read(address)) for name, array, address in copies]


def _leaves(forms):
    """By name, with a record's fields in its place."""
    for name, form in forms.items():
        if isinstance(form, tuple) and not isinstance(form, openmp.ArrayForm):
            yield from _leaves({f"{name}.{field}": x for field, x in form._asdict().items()})
        else:
            yield name, form


def _guard_matrices(guarded, storage, sums, products):
    """These tables hold addresses, and each matrix that they lead to gets guards of its own."""

    def factor(name, address, stride, along_depth, lines, depth):
        return guarded(name, address, storage.factors, (lines, depth), (stride, 1) if along_depth else (1, stride))

    for row in sums:
        job = Sum(*row.tolist())
        row[:] = job._replace(address=guarded("a sum", job.address, storage.results, job[2:4], (job.stride, 1)))
        for entry in products[job.first : job.end]:
            term = Product(*entry.tolist())
            entry[:] = term._replace(
                left=factor(
                    "a left factor", term.left, term.left_stride, storage.left_along_depth, job.rows, term.depth
                ),
                right=factor(
                    "a right factor", term.right, term.right_stride, storage.right_along_depth, job.cols, term.depth
                ),
            )
