"""Adds attention's biases to a row of scores, which are in bits."""

from typing import NamedTuple

from tensorlift.backends.cpu.builder import Kernel
from tensorlift.backends.cpu.kernels.page_softmax import BITS_PER_NAT
from tensorlift.backends.cpu.values import I32, Int, Lanes, Pointer
from tensorlift.backends.image import PAGE_TOKENS


class DistanceTable(NamedTuple):
    """[heads, distances] for each token, `stride` apart."""

    stride: int = 0
    distances: int = 0


class Biases(NamedTuple):
    slopes: Pointer | None
    by_distance: Pointer | None
    table: DistanceTable

    def add(self, k: Kernel, scores: Pointer, keys: Int, row: Int, head: Int, ago: Int, by_key: Pointer | None) -> None:
        """The page's first key lies `ago` before the query. Whatever this leaves in hidden keys' scores is masked."""

        def distances(lanes: Lanes) -> Int:
            return (ago - lanes.start).resized(I32) - k.lane_numbers()

        if self.slopes:
            slope = self.slopes[head] * -BITS_PER_NAT
            for lanes in map(Lanes, k.range(0, keys, k.lanes)):
                scores[lanes] = distances(lanes).to_float().fma(slope, scores[lanes])
        if self.by_distance:
            own = self.by_distance + (row * self.table.stride + head * self.table.distances)
            furthest = self.table.distances - 1
            is_far = ago - (PAGE_TOKENS - 1) >= furthest
            for lanes in map(Lanes, k.range(0, is_far.select(keys, 0), k.lanes)):
                scores[lanes] = own[furthest].fma(BITS_PER_NAT, scores[lanes])
            for lanes in map(Lanes, k.range(0, is_far.select(0, keys), k.lanes)):
                near = k.gather(own, distances(lanes).max(0).min(furthest), None)
                scores[lanes] = near.fma(BITS_PER_NAT, scores[lanes])
        if by_key:
            for lanes in map(Lanes, k.range(0, keys, k.lanes)):
                scores[lanes] = by_key[lanes].fma(BITS_PER_NAT, scores[lanes])
