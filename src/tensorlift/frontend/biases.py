"""Whatever attention adds to its scores, beyond a plain mask, becomes one node with the biases of an AttentionSpec.

The addends are split into terms. Fixed terms are read off their values. Any other term keeps its ops, and only the
fixed values for pairs of tokens in it are replaced: by a table over distances, or by what every visible pair has.
Nothing is then left that grows with the square of the context, or that depends on the total length.
"""

import math
from bisect import bisect_left
from collections.abc import Callable, Iterator
from functools import partial, reduce
from itertools import product

import numpy as np

from tensorlift.frontend import ops
from tensorlift.frontend.constants import stored
from tensorlift.frontend.evaluate import evaluate, evaluate_in_blocks
from tensorlift.frontend.graph import LAYOUT_OPS, MAP_OPS, Node, ancestors, apply
from tensorlift.frontend.lengths import TRACED_TOKENS, Limit, exact_length
from tensorlift.frontend.lowering.layout import diagonal_offsets
from tensorlift.frontend.pairs import Profile, check_steady, is_pair, key_profile, profile
from tensorlift.frontend.rewriting import NotResizable, resized, rewritten
from tensorlift.frontend.rule import NearMiss, NoMatch
from tensorlift.frontend.rules.masks import HIDING, classify
from tensorlift.frontend.scores import Addend, Scores, before_softmax, head_count, regrouped, split_scores
from tensorlift.reference.pointwise import apply_map
from tensorlift.specs import Mask, Refusal, RefusedError, Size, Tokens, token_axes

T = Tokens()
# The large inputs of the rule's probe would outweigh a milder filler.
_PLAIN_FILLER = -65504.0
# Beside a larger number, float32 no longer tells scores apart.
_MOST_SHIFT = 2.0**20
# Each token of a pass holds this many numbers for each head.
MOST_OWN_DISTANCES = 4096
_MOST_KEY_OPERANDS = 4


def with_biases(outputs: list[Node], limit: Limit) -> tuple[list[Node], Limit]:
    nodes = ancestors(outputs)
    if not any(map(_biased, nodes)):
        return outputs, limit
    limit = _defined_length(nodes, limit)
    return rewritten(outputs, partial(_with_one_bias, limit.tokens)), limit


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
    if any(x.op == "unlowered" for addend in parts.addends for x in _pairs_and_operands(addend.node)):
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
        known[key] = ((values == 0) | (values <= _PLAIN_FILLER)).all()
    return bool(known[key])


def _defined_length(nodes: list[Node], limit: Limit) -> Limit:
    """As `exact_length`, but what goes by the distance is only tried for the nearest and the furthest pairs."""
    lookups = {x: x.inputs[1] for x in nodes if x.op in ("embedding", "gather")}
    lookups = {x: ids for x, ids in lookups.items() if ids.fixed and is_pair(ids)}
    masks = [x for x in nodes if x.op == "constant" and is_pair(x)]
    limit, _ = exact_length([x for x in nodes if x not in lookups and x not in masks], limit, long_rope=True)
    pairwise = [x for x in masks if x.attr.is_pairwise(limit.tokens)]
    limit, _ = exact_length([x for x in masks if x not in pairwise], limit)

    def fault(length: int) -> Refusal | None:
        for node in [*pairwise, *lookups]:
            try:
                read = evaluate(lookups.get(node, node), {}, np.array([0, length - 1]), length)
            except (IndexError, RuntimeError):
                return Refusal("a table of distances is read outside its rows.", node.location)
            size = node.inputs[0].shape[0 if node.op == "embedding" else -1] if node in lookups else None
            if isinstance(size, int) and not -size <= read.min() <= read.max() < size:
                return Refusal(f"a table of distances is read outside its {size:,} rows.", node.location)
        return None

    if not fault(limit.tokens):
        return limit
    length = bisect_left(range(1, limit.tokens), True, key=lambda length: bool(fault(length)))
    if (cause := fault(length + 1)) and not length:
        raise RefusedError([cause])
    return Limit(length, cause)


def _with_one_bias(context: int, node: Node) -> Node | None:
    if not (found := _biased(node)):
        return None
    (scores, parts, has_sinks), (weights, values) = found, node.inputs
    try:
        bias = _Reader(parts, has_sinks, context).score_bias()
    except NearMiss as reason:
        raise RefusedError([Refusal(f"not attention: {reason}.", node.location, "AttentionSpec")]) from None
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
        # Without sinks, a softmax is blind to what is added to a whole row.
        self._shifts_rows = not has_sinks
        self._shifts = [0.0]
        self._slopes: list[Node] = []
        self._by_distance: list[Node] = []
        self._by_key: list[Node] = []
        self._terms = [term for addend in parts.addends for term in _terms(addend)]

    def score_bias(self) -> Node:
        fixed = [_by_head(term) for term in self._terms if term.node.fixed]
        pairs = sum((x for x in fixed if not self._takes_fixed(x)), self._graph.lift(0))
        pairs = ops.expand(pairs, (pairs.shape[0] if pairs.shape else 1, T, T))
        others = [term for term in self._terms if not term.node.fixed]
        keyed = [_by_head(term) for term in others if _reads_keys(_by_head(term))]
        highest = sum(map(_highest, keyed), pairs)
        mask = self._mask(highest - _diagonal(pairs) if self._shifts_rows else highest, HIDING)

        self._add_profile(profile(pairs, mask, self._context, self._shifts_rows))
        for term in others:
            if _by_head(term) not in keyed:
                self._add_relative(term, mask)
        self._by_key += [self._for_visible_pairs(x, mask) for x in keyed]
        self._check_hiding(highest, mask)
        return self._node(mask)

    def _takes_fixed(self, term: Node) -> bool:
        """Whether a term that is not for pairs could be dealt with on its own."""
        if is_pair(term):
            return False
        if term.shape[-1] == T and self._shifts_rows and (line := key_profile(term, self._context)):
            self._add_profile(line)
            return True
        check_steady(term, self._context)
        extremes = [f(block) for block in evaluate_in_blocks(term, self._context) for f in (np.min, np.max)]
        if term.shape[-1] == T and min(extremes) > HIDING:
            self._by_key.append(term)
        elif term.shape[-1] == 1 and self._shifts_rows and np.abs(extremes).max() <= _MOST_SHIFT:
            self._shifts += extremes
        else:
            return False
        return True

    def _mask(self, bias: Node, hiding: float) -> Mask:
        check_steady(bias, self._context)
        best = ops.fold("amax", bias, 0)
        mask = classify(ops.where(apply("le", best, hiding), -math.inf, best * 0), T, T, self._context)
        if not mask.causal:
            raise NearMiss("it has a bias, and lets tokens see later ones")
        if mask.window:
            # A bias that only sinks so low is no window, and the keys beyond count where nearer ones are hidden.
            oldest = evaluate(best, {}, np.array([0, mask.window - 1]), self._context)[0, 1, 0]
            return Mask(True) if oldest <= hiding / 2 else mask
        return mask

    def _add_profile(self, found: Profile) -> None:
        self._shifts += found.shifts
        if found.slopes is None:
            self._by_distance.append(self._constant(found.values[:, None]))
        elif found.slopes.any():
            self._slopes.append(self._constant(found.slopes))

    def _add_relative(self, term: Addend, mask: Mask) -> None:
        """A term that may read parameters and the query's values, and of the key only its distance."""
        node = _by_head(term)
        if node.shape[-1] == 1:
            if any(value <= HIDING for value in _possible_values(node)):
                raise NearMiss("it hides whole queries, which then see later tokens. Hide only the keys")
            self._by_distance += [] if self._shifts_rows else [node]
        elif slopes := self._learned_slopes(term, mask):
            self._slopes.append(slopes)
        else:
            self._by_distance.append(self._over_distances(node, mask))

    def _learned_slopes(self, term: Addend, mask: Mask) -> Node | None:
        factors = list(_factors(term.node))
        line = reduce(Node.__mul__, [x for x in factors if x.fixed], self._graph.lift(term.factor))
        learned = reduce(Node.__mul__, [x for x in factors if not x.fixed])
        if not is_pair(line) or token_axes(learned.shape):
            return None
        slopes = profile(_by_head(Addend(line, 1, term.heads)), mask, self._context).slopes
        return None if slopes is None else _flat(_by_head(Addend(learned, 1, term.heads))) * self._constant(slopes)

    def _over_distances(self, term: Node, mask: Mask) -> Node:
        counts = [self._table(x, axis, mask).shape[axis] for x, axis in _fixed_pairs(term)]
        count, operands = max(counts, default=1), [x for x in _operands(term) if not is_pair(x)]
        is_per_query = any(token_axes(x.shape) for x in operands)
        if is_per_query and count > MOST_OWN_DISTANCES:
            raise NearMiss(
                f"each query has a bias of its own for more than {MOST_OWN_DISTANCES:,} distances. Clamp them"
            )

        def tabulated(x: Node, axis: int) -> Node:
            values = self._table(x, axis, mask)
            return self._constant(values.take(np.arange(count), axis, mode="clip"), x.dtype)

        (table,) = rewritten([_with_pairs_replaced(term, -1, count, tabulated)], _gather_as_take, stop_at=operands)
        if is_per_query or table.shape[-2] == 1:
            return table
        return resized(table, -2, 1, lambda x, axis: None)

    def _table(self, pairs: Node, key_axis: int, mask: Mask) -> np.ndarray:
        """Shaped as the node, but with one query and with distances for keys."""
        (query_axis,) = set(token_axes(pairs.shape)) - {key_axis}
        order = [*(axis for axis in range(pairs.rank) if axis not in (query_axis, key_axis)), query_axis, key_axis]
        ordered = ops.permute(pairs, order)
        values = profile(ordered, mask, self._context).values
        return values.reshape(*ordered.shape[:-2], 1, -1).transpose(np.argsort(order))

    def _for_visible_pairs(self, term: Node, mask: Mask) -> Node:
        """A term that reads the keys' values, once its own masks are known to hide only what the whole mask does."""

        def shown(x: Node, query_axis: int) -> Node:
            (key_axis,) = set(token_axes(x.shape)) - {query_axis}
            values = self._table(x, key_axis, mask)
            if values.shape[key_axis] > 1:
                raise NotResizable
            return self._constant(values, x.dtype)

        try:
            return term if term.shape[-2] == 1 else _with_pairs_replaced(term, -2, 1, shown)
        except NotResizable:
            raise NearMiss("its bias goes neither by the distance from query to key nor by the key alone") from None

    def _check_hiding(self, highest: Node, mask: Mask) -> None:
        """A finite filler hides a key only beside a score that is far above it."""
        fillers = [x for term in self._terms for x in _fillers(term)]
        if not np.abs(self._shifts).max() <= _MOST_SHIFT or min(self._shifts) + HIDING < max(
            fillers, default=-math.inf
        ):
            raise NearMiss("it lowers whole rows of scores about as far as its mask does")
        hiding = [value for x in self._by_key for value in _possible_values(x) if value <= HIDING]
        # A sink takes all the weight from a query that sees no key.
        if hiding and self._shifts_rows and not (max(hiding) == -math.inf and self._hides_wholly(highest, mask)):
            raise NearMiss(
                "it hides keys by their values with a finite number, so a query that sees no other key would see the "
                "later ones. Fill its masks with -inf, and use scaled_dot_product_attention"
            )

    def _hides_wholly(self, highest: Node, mask: Mask) -> bool:
        try:
            return self._mask(highest, -math.inf) == mask
        except NearMiss:
            return False

    def _node(self, mask: Mask) -> Node:
        self._graph.dtype, operands = "float32", {}
        if self._slopes:
            operands["slopes"] = ops.expand(reduce(Node.__add__, self._slopes), (self._heads,))
        if self._by_distance:
            count = max(x.shape[-1] for x in self._by_distance)
            total = reduce(Node.__add__, (_lengthened(x, count) for x in self._by_distance))
            operands["distance_bias"] = ops.expand(total, (self._heads, *total.shape[1:]))
        if self._by_key:
            operands["key_bias"] = ops.expand(reduce(Node.__add__, self._by_key), (self._heads, 1, T))
        return self._graph.node("score_bias", operands.values(), (self._heads, T, T), (mask, tuple(operands)))

    def _constant(self, values: np.ndarray, dtype: str = "float32") -> Node:
        """Layers with equal tables share one."""
        known, key = self._graph.facts, (stored, values.shape, values.tobytes(), dtype)
        if key not in known:
            self._graph.dtype = dtype
            known[key] = self._graph.node("constant", (), values.shape, stored(values))
        self._graph.dtype = "float32"
        return known[key]


def _terms(addend: Addend) -> Iterator[Addend]:
    """Its sum, where a key that is filled with a hiding number counts as one that has that number added."""
    node, factor, heads = addend
    match node:
        case Node("expand", (inner,)):
            yield from _terms(Addend(inner, factor, heads))
        case Node("reshape", (inner,)) if regrouped(node) is inner:
            for term in _terms(Addend(inner, factor, inner.shape[:-2])):
                if head_count(term.node.shape[:-2]) > 1 and head_count(inner.shape[:-2]) < head_count(heads):
                    own = _by_head(term)
                    term = Addend(ops.reshape(own, (*node.shape[:-2], *own.shape[1:])), 1, heads)
                yield term
        case Node("add", (first, second)) if second.op != "scalar":
            yield from (term for x in (first, second) for term in _terms(Addend(x, factor, heads)))
        case Node("where", (shown, inner, Node("scalar", (), filler))) if (
            filler * factor <= HIDING and inner.op != "scalar"
        ):
            yield from (Addend(ops.where(shown, 0, filler), factor, heads), *_terms(Addend(inner, factor, heads)))
        case Node("where", (hidden, Node("scalar", (), filler), inner)) if (
            filler * factor <= HIDING and inner.op != "scalar"
        ):
            yield from (Addend(ops.where(hidden, filler, 0), factor, heads), *_terms(Addend(inner, factor, heads)))
        case _:
            yield addend


def _fillers(term: Addend) -> list[float]:
    match term.node:
        case Node("where", (_, *choices)):
            return [x.attr * term.factor for x in choices if x.op == "scalar" and x.attr * term.factor <= HIDING]
    return []


def _factors(node: Node) -> Iterator[Node]:
    if node.op == "mul" and not node.fixed:
        yield from (factor for x in node.inputs for factor in _factors(x))
    else:
        yield node


def _by_head(term: Addend) -> Node:
    node, factor, heads = term
    node.graph.dtype = "float32"
    pair = (1, 1, *node.shape)[-2:]
    if head_count(node.shape[:-2]) == 1:
        return ops.reshape(node, (1, *pair)) * factor
    return ops.reshape(ops.expand(node, (*heads, *pair)), (head_count(heads), *pair)) * factor


def _flat(per_head: Node) -> Node:
    return ops.reshape(per_head, per_head.shape[:1])


def _diagonal(pairs: Node) -> Node:
    return ops.fold("amax", ops.where(apply("eq", diagonal_offsets(pairs, T, T), 0), pairs, -math.inf), -1)


def _lengthened(table: Node, count: Size) -> Node:
    """With its last distance repeated."""
    own = table.shape[-1]
    assert isinstance(own, int) and isinstance(count, int)
    return table if own in (1, count) else ops.take(table, -1, (min(x, own - 1) for x in range(count)))


class _Operands:
    """Where the work for each pair of tokens starts: at what is fixed, or is not for pairs."""

    def __contains__(self, node: object) -> bool:
        return isinstance(node, Node) and (not is_pair(node) or (node.fixed and node.op != "expand"))


def _pairs_and_operands(term: Node) -> list[Node]:
    return ancestors([term], stop_at=_Operands())


def _operands(term: Node) -> list[Node]:
    return [x for x in _pairs_and_operands(term) if x in _Operands()]


def _with_pairs_replaced(term: Node, axis: int, size: int, replacement: Callable[[Node, int], Node]) -> Node:
    """Resizes one of the token axes, along which only fixed values for pairs may vary."""

    def leaf(x: Node, own_axis: int) -> Node | None:
        if not is_pair(x):
            raise NotResizable
        return ops.expand(replacement(x, own_axis), ops.resized(x, own_axis, size)) if x in _Operands() else None

    return resized(term, axis, size, leaf)


def _fixed_pairs(term: Node) -> list[tuple[Node, int]]:
    """Each with its key axis."""
    found: list[tuple[Node, int]] = []

    def note(x: Node, axis: int) -> Node:
        found.append((x, axis))
        return x.graph.lift(0)

    _with_pairs_replaced(term, -1, 1, note)
    return found


def _reads_keys(term: Node) -> bool:
    """Whether it reads more of a key than its distance."""
    try:
        _fixed_pairs(term)
    except NotResizable:
        return term.shape[-1] != 1
    return False


def _highest(term: Node) -> Node:
    """The term's own mask: its most, whichever of the keys' values are true or false."""
    operands = _operands(term)
    free = [x for x in operands if not x.fixed]
    if not any(is_pair(x) for x in operands):
        return term.graph.lift(0)
    if len(free) > _MOST_KEY_OPERANDS:
        raise NearMiss("its mask is none of causal, windowed and chunked")
    cases = (
        rewritten(
            [term], {x: ops.expand(x.graph.lift(t), x.shape) for x, t in zip(free, truths, strict=True)}.get, operands
        )[0]
        for truths in product((0, 1), repeat=len(free))
    )
    return reduce(ops.maximum, cases)


def _possible_values(node: Node, depth: int = 12) -> set[float]:
    """What its numbers and truths can make of it, if every other value is 1."""
    if node.op == "scalar":
        return {node.attr}
    if node.dtype == "bool" or node.op in ("lt", "le", "eq"):
        return {0, 1}
    if not depth or node.op not in MAP_OPS | LAYOUT_OPS:
        return {0, 1} if "int" in node.dtype else {1}
    operands = [_possible_values(x, depth - 1) for x in node.inputs]
    if node.op in LAYOUT_OPS:
        return set().union(*operands)
    values = {float(apply_map(node.op, *choice)) for choice in product(*operands)}
    ordered = sorted(value for value in values if not math.isnan(value))
    return {*ordered[:4], *ordered[-4:]}


def _gather_as_take(node: Node) -> Node | None:
    match node:
        case Node("gather", (x, Node("expand", (indices,)))) if indices.fixed:
            values = evaluate(indices, {}).reshape(-1, node.shape[-1])
            if (values != values[0]).any() or not 0 <= values.min() <= values.max() < x.shape[-1]:
                raise NearMiss("its table of distances is read differently in each head, or outside its rows")
            return ops.take(x, -1, values[0].astype(int).tolist())
    return None
