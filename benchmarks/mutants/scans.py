"""Mutants of loops over tokens, of shifts and of running sums."""

from benchmarks.mutants.draft import Draft


def _loop(d: Draft, start: list[str], turn: list[str], output: str) -> list[str]:
    """Around a turn that reads the rows q, k, v and g. Some mutations make the turns differ, late or by the length."""
    names = "q", "k", "v", "g"
    token = d.site("t", doubtful=("t - 1", "(t + 1) % T", "T - 1 - t", "0"))
    indexed = [f"q, k, v, g = qs[:, t], ks.select(1, t), vs[:, {token}], gs[:, t : t + 1][:, 0]"]
    zipped = f"zip({', '.join(f'{x}s.unbind(1)' for x in names)})"
    head, rows = d.any(
        (f"for t in range({d.site('T', doubtful=('T - 1, -1, -1',))}):", indexed),
        (f"for t, (q, k, v, g) in enumerate({zipped}):", []),
    )
    drift = d.site(
        "",
        "v = v * 0.99**t",
        "v = v / (t + 1)",
        "v = v * (t % 3 > 0)",
        "v = v * (t < 100)",
        "v, old = old, v",
        doubtful=(
            "v = v if t < 100 else -v",
            "v = v * (count < 100); count += 1",
            "v = v * (len(ys) < 100)",
            "v = v * (t / T)",
        ),
    )
    keep, join = d.any(
        (f"ys.append({output})", "torch.stack(ys, 1)"),
        (f"ys.append(({output})[:, None])", "torch.cat(ys, 1)"),
        (f"out[:, t] {d.site('=', '+=', '*=')} {output}", "out"),
    )
    before = [*start, "ys, count, old, out = [], 0, torch.ones_like(vs.sum(1)), vs.clone()", head]
    inside = [f"    {line}" for line in (*rows, drift, *turn, keep) if line]
    return ["def mix():", *(f"    {line}" for line in (*before, *inside, f"return {join}")), "y = mix()"]


def _rows(d: Draft, *shape: int) -> None:
    d.rows("qs", "a", *shape)
    d.rows("ks", "r", *shape, then=".tanh() / 4")
    d.rows("vs", "c", *shape)
    d.rows("gs", "r", *shape, then=".sigmoid()")


def _matrix_state(d: Draft) -> list[str]:
    heads, size = d.any((4, 4), (1, 21), (3, 10))
    _rows(d, heads, size)
    d.weight("first", 1, heads, size, size)
    decay = d.site("g[..., None]", "g[:, :, None]", "g.mean(-1)[..., None, None]", "0.5")
    recalled = f"torch.einsum('{d.site('bhk,bhkv->bhv', 'bhv,bhkv->bhk')}', k, state)"
    written = f"k[..., None] * {d.any('v', f'(v - {recalled})')}[:, :, None]"
    state = d.site("state", "state.mT", "state.flip(1)", "state.tanh()")
    update = d.any([f"state = {state} * {decay} + {written}"], [f"state *= {decay}", f"state += {written}"])
    read = d.any(
        f"o = (q[..., None] * state).{d.site('sum', 'amax')}({d.site(2, 3)})", "o = (q[:, :, None] @ state)[:, :, 0]"
    )
    start = f"state = {d.any('torch.zeros_like(first)', 'first.clone()')}"
    return _loop(d, [start], [*update, read] if d.any(True, True, False) else [read, *update], "o")


def _vector_states(d: Draft) -> list[str]:
    size = d.any(3, 8, 67)
    _rows(d, size)
    d.weight("w", size, size)
    mixed = d.site("c", f"F.linear(c, w).tanh() / {size}", "c.flip(-1)", "c.softmax(-1) * c", "h")
    turn = [f"h = g * h + {d.site('(1 - g)', 'k', 'g')} * v", f"c = {mixed} * k + {d.site('h', 'q', 'h.abs()')}"]
    start = f"h, c = torch.zeros_like(w[:1]), {d.any('torch.zeros_like(w[:1])', 'w[:1]')}"
    return _loop(
        d, [start], turn[:: d.any(1, 1, -1)], d.site("c * g", "h + c", "F.linear(c, w)", "c - c.mean(-1, True)")
    )


def _shift(d: Draft) -> list[str]:
    size, by = d.any(3, 21), d.any(1, 1, 2, 3)
    d.rows("x", "a", size)
    d.weight("first", 1, by, size)
    cut = d.site(f":-{by}", doubtful=(f"{by}:",))
    shifted = d.any(
        f"F.pad(x, (0, 0, {d.site(f'{by}, -{by}', doubtful=(f'-{by}, {by}',))}), value={d.site(0.0, 0.5)})",
        f"torch.cat([first, x], 1)[:, {d.site(':T', '1 : T + 1', doubtful=('-T:',))}]",
        f"torch.cat([first, x], 1)[:, {cut}]",
        f"x.abs().cumsum({d.site(1, -2, doubtful=(2,))})",
    )
    return [f"y = {shifted} {d.site('+', '*')} x"]


def scan(d: Draft) -> list[str]:
    return d.any(_matrix_state, _matrix_state, _vector_states, _vector_states, _shift)(d)
