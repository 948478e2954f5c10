"""Whatever attention adds to its scores, beyond a plain mask, becomes one node with the biases of an AttentionSpec.

The addends are split into terms. Fixed terms are read off their values. Any other term keeps its ops, and only the
fixed values for pairs of tokens in it are replaced: by a table over distances, or by what every visible pair has.
Nothing is then left that grows with the square of the context, or that depends on the total length.
"""

import math
from functools import partial, reduce

import numpy as np
from msgspec.structs import replace

from tensorlift.frontend import ops
from tensorlift.frontend.distances import Buckets, other_axis, over_distances, shared_constant, table_of
from tensorlift.frontend.evaluate import evaluate, evaluate_in_blocks
from tensorlift.frontend.graph import MAP_OPS, BiasForm, Graph, Node, ancestors, apply, lookups
from tensorlift.frontend.lengths import TRACED_TOKENS, Limit
from tensorlift.frontend.lowering.layout import diagonal_offsets
from tensorlift.frontend.pairs import Profile, check_steady, defined_length, is_pair, key_profile, profile
from tensorlift.frontend.rewriting import NotResizable, rewritten
from tensorlift.frontend.rule import NearMiss, NoMatch
from tensorlift.frontend.rules.masks import HIDING, SURELY_HIDING, classify
from tensorlift.frontend.scores import Addend, Scores, before_softmax, head_count, split_scores
from tensorlift.frontend.terms import (
    by_head,
    factors_of,
    fillers_of,
    own_mask,
    pairs_and_operands,
    possible_values,
    reads_keys,
    terms_of,
    with_pairs_replaced,
)
from tensorlift.specs import Mask, Refusal, RefusedError, Tokens, size_at, token_axes

T = Tokens()
# Beside a larger number, float32 no longer tells scores apart.
_MOST_SHIFT = 2.0**20
_OF_ONE_ID = MAP_OPS | {"input", "constant", "scalar", "reshape", "expand", "permute"}
_MILD = (
    f"this attention hides keys with a number above {SURELY_HIDING:g}. Here they never count, and in PyTorch they do "
    "where scores differ by about that number."
)


def with_biases(outputs: list[Node], limit: Limit) -> tuple[list[Node], Limit]:
    nodes = ancestors(outputs)
    if not any(map(_biased, nodes)):
        return outputs, limit
    limit = defined_length(nodes, limit)
    return rewritten(outputs, partial(_with_one_bias, limit.tokens)), limit


def mild_masks(graph: Graph) -> list[Refusal]:
    """The notices of the masks that `with_biases` read, and that large scores would get past."""
    return graph.facts.setdefault(mild_masks, [])


def _biased(node: Node) -> tuple[Node, Scores, bool] | None:
    """The scores, their parts, and whether they meet sinks. The rule gets all else as it is, to take or to refuse."""
    if node.op != "matmul" or node.inputs[0].shape[-2:] != (T, T):
        return None
    try:
        scores, sinks = before_softmax(node.inputs[0])
        parts = split_scores(scores)
    except (NoMatch, NearMiss):
        return None
    batches = scores.shape[:-2], parts.product.shape[:-2]
    if any(map(token_axes, batches)) or len(set(map(head_count, batches))) > 1 or parts.product.shape[-2:] != (T, T):
        return None
    if any(x.op == "unlowered" for addend in parts.addends for x in pairs_and_operands(addend.node)):
        return None
    return None if all(map(_is_plain_mask, parts.addends)) else (scores, parts, sinks is not None)


def _is_plain_mask(addend: Addend) -> bool:
    if not addend.node.fixed:
        return False
    known, key = addend.node.graph.facts, (_is_plain_mask, addend)
    if key not in known:
        try:
            values = evaluate(addend.node, {}, np.arange(TRACED_TOKENS), TRACED_TOKENS) * addend.factor
        except (IndexError, RuntimeError):  # Its tables are shorter still.
            values = np.zeros(1)
        known[key] = ((values == 0) | (values <= SURELY_HIDING)).all()
    return bool(known[key])


def _with_one_bias(context: int, node: Node) -> Node | None:
    if not (found := _biased(node)):
        return None
    (scores, parts, has_sinks), (weights, values) = found, node.inputs
    try:
        bias = (reader := _Reader(parts, has_sinks, context)).score_bias()
    except NearMiss as reason:
        raise RefusedError([Refusal(f"not attention: {reason}.", node.location, "AttentionSpec")]) from None
    if reader.is_mild:
        mild_masks(node.graph).append(Refusal(_MILD, node.location, "AttentionSpec", "Fill its masks with -inf."))
    capped = parts.product * parts.scale
    if parts.softcap:
        capped = ops.tanh(capped * (1 / parts.softcap)) * parts.softcap
    biased = ops.reshape(capped, scores.shape) + ops.reshape(bias, scores.shape)
    (weights,) = rewritten([weights], {scores: biased}.get, stop_at=[scores])
    node.graph.location, node.graph.dtype = node.location, node.dtype
    return weights @ values


class _Reader:
    """Here every term is [heads or 1, queries or 1, keys or 1]."""

    def __init__(self, parts: Scores, has_sinks: bool, context: int) -> None:
        self._graph, self._heads, self._context = parts.product.graph, head_count(parts.product.shape[:-2]), context
        self._product = parts.product
        # Without sinks, a softmax is blind to what is added to a whole row.
        self._shifts_rows = not has_sinks
        self._shifts = [0.0]
        self._rise = 0.0  # the most by which fixed biases of the keys favour one over another
        self.is_mild = False
        self._slopes: list[Node] = []
        self._by_distance: list[Node] = []
        self._by_key: list[Node] = []
        self._by_key_distance: list[Node] = []
        self._key_lines: list[tuple[Node, Profile]] = []
        # What needs buckets, since the mask shows both sides: fixed tables, and terms that may read the query's values.
        self._tables: list[np.ndarray] = []
        self._of_queries: list[Node] = []
        self._terms = [term for addend in parts.addends for term in terms_of(addend)]

    def score_bias(self) -> Node:
        fixed = [by_head(term) for term in self._terms if term.node.fixed]
        pairs = sum((x for x in fixed if not self._takes_fixed(x)), self._graph.lift(0))
        pairs = ops.expand(pairs, (pairs.shape[0] if pairs.shape else 1, T, T))
        others = [term for term in self._terms if not term.node.fixed]
        keyed = [by_head(term) for term in others if reads_keys(by_head(term))]
        of_keys = [x for x in keyed if self._graph.is_encoder and _goes_by_key_and_distance(x)]
        highest = sum((own_mask(x) for x in keyed if x not in of_keys), pairs)
        relative = highest - _diagonal(pairs) if self._shifts_rows else highest
        mask = self._mask(relative, HIDING)

        for node, line in self._key_lines:
            self._add_key_line(node, line, mask)
        self._add_profile(profile(pairs, mask, self._context, self._shifts_rows), mask)
        for term in others:
            if by_head(term) not in keyed:
                self._add_relative(term, mask)
        self._by_key += [self._for_visible_pairs(x, mask) for x in keyed if mask.causal or x not in of_keys]
        buckets = () if mask.causal else self._add_buckets(of_keys, mask)
        self._check_shifts()
        self._check_depth(relative, mask)
        return self._node(mask, self._padding(highest, mask), buckets)

    def _takes_fixed(self, term: Node) -> bool:
        """Whether a term that is not for pairs could be dealt with on its own."""
        if is_pair(term):
            return False
        if term.shape[-1] == T and self._shifts_rows and (line := key_profile(term, self._context)):
            self._key_lines.append((term, line))
            self._rise += line.shifts[1] - line.shifts[0]
            return True
        check_steady(term, self._context)
        extremes = [f(block) for block in evaluate_in_blocks(term, self._context) for f in (np.min, np.max)]
        if term.shape[-1] == T and min(extremes) > HIDING:
            self._by_key.append(term)
            self._rise += max(extremes) - min(extremes)
        elif term.shape[-1] == 1 and self._shifts_rows and np.abs(extremes).max() <= _MOST_SHIFT:
            self._shifts += extremes
        else:
            return False
        return True

    def _mask(self, bias: Node, hiding: float) -> Mask:
        check_steady(bias, self._context)
        best = ops.fold("amax", bias, 0)
        mask = classify(ops.where(apply("le", best, hiding), -math.inf, best * 0), T, T, self._context)
        if not (mask.causal or self._graph.is_encoder):
            raise NearMiss("it has a bias, and lets tokens see later ones")

        def at_edge(reach: int) -> np.ndarray:
            return evaluate(best, {}, np.array([0, reach - 1]), self._context)[0]

        # A bias that only sinks so low is no window, and the keys beyond count where nearer ones are hidden.
        if mask.window and at_edge(mask.window)[1, 0] <= hiding / 2:
            mask = replace(mask, window=None)
        if mask.ahead and at_edge(mask.ahead)[0, 1] <= hiding / 2:
            mask = replace(mask, ahead=None)
        return mask

    def _add_key_line(self, term: Node, line: Profile, mask: Mask) -> None:
        """A bias that rises along the keys falls with their distance only on the side of the earlier ones."""
        if mask.causal or (line.slopes is not None and not line.slopes.any()):
            self._add_profile(line, mask)
        else:
            check_steady(term, self._context)
            self._shifts += line.shifts
            self._by_key.append(term)

    def _add_profile(self, found: Profile, mask: Mask) -> None:
        self._shifts += found.shifts
        if found.slopes is None and not mask.causal:
            self._tables.append(found.values)
        elif found.slopes is None:
            self._by_distance.append(self._constant(found.values[:, None]))
        elif found.slopes.any():
            self._slopes.append(self._constant(found.slopes))

    def _add_relative(self, term: Addend, mask: Mask) -> None:
        """A term that may read parameters and the query's values, and of the key only its distance."""
        node = by_head(term)
        if node.shape[-1] == 1:
            if any(value <= HIDING for value in possible_values(node)):
                raise NearMiss("it hides whole queries, which then see later tokens. Hide only the keys")
            self._by_distance += [] if self._shifts_rows else [node]
        elif slopes := self._learned_slopes(term, mask):
            self._slopes.append(slopes)
        elif mask.causal:
            self._by_distance.append(over_distances(node, mask, self._context))
        else:
            self._of_queries.append(node)

    def _add_buckets(self, of_keys: list[Node], mask: Mask) -> tuple[int, ...]:
        if not (self._tables or self._of_queries or of_keys or self._by_distance):
            return ()
        buckets = Buckets(self._tables, self._of_queries, of_keys, mask, self._context)
        self._by_distance += [self._constant(buckets.of_table(x)[:, None]) for x in self._tables]
        self._by_distance += map(buckets.of_queries, self._of_queries)
        self._by_key_distance += map(buckets.of_keys, of_keys)
        return buckets.of_distances

    def _learned_slopes(self, term: Addend, mask: Mask) -> Node | None:
        factors = list(factors_of(term.node))
        line = reduce(Node.__mul__, [x for x in factors if x.fixed], self._graph.lift(term.factor))
        learned = reduce(Node.__mul__, [x for x in factors if not x.fixed])
        if not is_pair(line) or token_axes(learned.shape):
            return None
        slopes = profile(by_head(Addend(line, 1, term.heads)), mask, self._context).slopes
        return None if slopes is None else _flat(by_head(Addend(learned, 1, term.heads))) * self._constant(slopes)

    def _for_visible_pairs(self, term: Node, mask: Mask) -> Node:
        """A term that reads the keys' values, once its own masks are known to hide only what the whole mask does."""

        def shown(x: Node, query_axis: int) -> Node:
            key_axis = other_axis(x, query_axis)
            values = table_of(x, key_axis, mask, self._context)
            if values.shape[key_axis] > 1:
                raise NotResizable
            return self._constant(values, x.dtype)

        try:
            return term if term.shape[-2] == 1 else with_pairs_replaced(term, -2, 1, shown)
        except NotResizable:
            raise NearMiss("its bias goes neither by the distance from query to key nor by the key alone") from None

    def _check_shifts(self) -> None:
        """A finite filler hides a key only beside a score that is far above it."""
        fillers = [x for term in self._terms for x in fillers_of(term)]
        if not np.abs(self._shifts).max() <= _MOST_SHIFT or min(self._shifts) + HIDING < max(
            fillers, default=-math.inf
        ):
            raise NearMiss("it lowers whole rows of scores about as far as its mask does")

    def _check_depth(self, bias: Node, mask: Mask) -> None:
        """The mask was read without the keys' own biases, which may lift a hidden key back into sight."""
        needed = HIDING - self._rise
        is_deep = self._hides_with(min(needed, SURELY_HIDING), bias, mask)
        if not is_deep and not self._hides_with(needed, bias, mask):
            raise NearMiss("its bias raises some keys about as far as its mask lowers them. Fill its masks with -inf")
        self.is_mild = not is_deep or any(x > SURELY_HIDING for term in self._terms for x in fillers_of(term))

    def _padding(self, highest: Node, mask: Mask) -> tuple[int, ...]:
        """The ids that must not come first. With finite fillers, a query that sees no key would see the later ones."""
        lowest = {x: [value for value in possible_values(x) if value <= HIDING] for x in self._by_key}
        hiding = [x for x in self._by_key if lowest[x]]
        # A sink takes all the weight from such a query.
        if not hiding or not self._shifts_rows:
            return ()
        if max(max(lowest[x]) for x in hiding) == -math.inf and self._hides_with(-math.inf, highest, mask):
            return ()
        if self._graph.is_encoder:
            raise NearMiss("it hides keys by their values with a finite number. Fill its masks with -inf")
        sees_first = mask == Mask(True) and all(evaluate(x, {}).min() > HIDING for x in self._by_distance if x.fixed)
        if not sees_first or not all(x.op in _OF_ONE_ID for x in ancestors(hiding)):
            raise NearMiss(
                "it hides keys by their values with a finite number, so a query that sees no other key would see the "
                "later ones. Fill its masks with -inf, and use scaled_dot_product_attention"
            )
        tables = (table.shape[0] for _, table, ids in lookups(ancestors([self._product])) if not ids.fixed)
        ids = np.arange(max((rows for rows in tables if isinstance(rows, int)), default=0))
        given = {x: ids[None] for x in ancestors(hiding) if x.op == "input"}
        at_first = evaluate(reduce(Node.__add__, hiding), given, np.zeros_like(ids), self._context)
        return tuple(ids[(at_first <= HIDING).any(axis=(0, 1))].tolist())

    def _hides_with(self, hiding: float, bias: Node, mask: Mask) -> bool:
        """Whether the bias is at most that number for all that the mask hides."""
        if mask == Mask():
            return True
        try:
            found = self._mask(bias, hiding)
        except NearMiss:
            return False
        return found == mask or (found.causal and mask == Mask(True))

    def _node(self, mask: Mask, padding: tuple[int, ...], buckets: tuple[int, ...]) -> Node:
        self._graph.dtype, operands = "float32", {}
        if self._slopes:
            operands["slopes"] = ops.expand(reduce(Node.__add__, self._slopes), (self._heads,))
        if self._by_distance:
            count = max(size_at(x.shape[-1], 1) for x in self._by_distance + self._by_key_distance)
            total = reduce(Node.__add__, (_lengthened(x, count) for x in self._by_distance))
            operands["distance_bias"] = ops.expand(total, (self._heads, total.shape[1], count))
        if self._by_key_distance:
            total = reduce(Node.__add__, self._by_key_distance)
            operands["key_distance_bias"] = ops.expand(total, (self._heads, T, total.shape[2]))
        if self._by_key:
            operands["key_bias"] = ops.expand(reduce(Node.__add__, self._by_key), (self._heads, 1, T))
        form = BiasForm(mask, tuple(operands), padding, buckets)
        return self._graph.node("score_bias", operands.values(), (self._heads, T, T), form)

    def _constant(self, values: np.ndarray, dtype: str = "float32") -> Node:
        return shared_constant(self._graph, values, dtype)


def _goes_by_key_and_distance(term: Node) -> bool:
    """Whether a term that hides no key reads nothing of the query but its distance."""
    return is_pair(term) and not reads_keys(ops.transpose(term)) and min(possible_values(term), default=0) > HIDING


def _flat(per_head: Node) -> Node:
    return ops.reshape(per_head, per_head.shape[:1])


def _diagonal(pairs: Node) -> Node:
    return ops.fold("amax", ops.where(apply("eq", diagonal_offsets(pairs, T, T), 0), pairs, -math.inf), -1)


def _lengthened(table: Node, count: int) -> Node:
    """With its last distance repeated."""
    own = size_at(table.shape[-1], 1)
    return table if own in (1, count) else ops.take(table, -1, (min(x, own - 1) for x in range(count)))
