"""Each function writes one idiom as source text that computes y [1, T, ...], in any spelling and with mutations."""

import torch

from benchmarks.mutants.draft import Draft

# Square shapes let a wrong axis run, and odd ones leave a vector half full.
SHAPES = ((3,), (8,), (16,), (21,), (67,), (4, 4), (8, 8), (3, 10), (5, 1))


def x_and_z(d: Draft) -> tuple[int, ...]:
    """The operand, and another of its shape for mutations to read in its place."""
    shape = d.any(*SHAPES)
    d.rows("x", "a", *shape)
    d.rows("z", "b", *shape)
    return shape


def axis(d: Draft) -> str:
    return d.site(-1, -2, 2, 0, (-2, -1))


def eps(d: Draft) -> str:
    return d.site(d.any(1e-5, 1e-6), 0.0, 1e-12, 1e-8, 1.1e-5, 1e-3, 0.5, -1e-9)


def square(d: Draft, x: str, other: str) -> str:
    power = d.site(2, 4, 3, 1)
    return d.any(f"{x}.pow({power})", f"({x} * {d.site(x, other)})", f"{x}.square()", f"{x}.abs().pow({power})")


def over_root(d: Draft, x: str, total: str) -> str:
    e = eps(d)
    inside = d.site(f"{total} + {e}", f"{total}.clamp(min={e})", f"{total} * {e}", f"({total} + {e}) * 0.125", total)
    spelled = d.any(
        f"{x} * torch.rsqrt({inside})",
        f"{x} / ({inside}).sqrt()",
        f"({inside}).pow({d.site(-0.5, 0.5, -1, -0.25)}) * {x}",
    )
    return d.site(spelled, f"{x} / ({total}.sqrt() + {e})", f"{x} * ({total}.rsqrt() + {e})")


def swiglu(d: Draft) -> list[str]:
    shape = d.any(*SHAPES)
    d.rows("g", "a", *shape)
    d.rows("u", d.any("a", "b", "b"), *shape)
    gate, c = d.site("g", "u"), d.site(1, 2, 0.5, 1.001)
    inner = d.site("g", "u", "(1.702 * g)", "(g + 0.01)", "(-g)", "g.flip(-1)")
    silu = d.any(
        f"F.silu({inner})",
        f"{gate} * torch.sigmoid({inner})",
        f"{gate} / ({c} + torch.exp({d.site('-', '')}{inner}))",
        f"{gate} * {inner}.exp() / ({c} + g.exp())",
        f"{inner}.sigmoid() * {gate}",
    )
    silu = d.site(silu, "F.gelu(g)", "F.gelu(g, approximate='tanh')", "F.softplus(g)", "g.relu()", "F.elu(g)")
    up = d.site("u", "g", "u[..., :1]", "(u + 1)", "u.clamp(-0.5, 0.7)", "u.mT", "2.5")
    product = d.any(f"{silu} {d.site('*', '+', '-')} {up}", f"{up} * ({silu})")
    return [f"y = {d.site(product, f'({silu}).mul_({up})')}", d.tail(shape[-1])]


def l2_norm(d: Draft) -> list[str]:
    shape = x_and_z(d)
    squares, along = square(d, "x", "z"), axis(d)
    total = d.any(
        f"{squares}.{d.site('sum', 'mean', 'amax')}({along}, keepdim={d.site(True, False)})",
        f"{squares}.sum({along}).unsqueeze({d.site(-1, -2)})",
        f"x.norm({d.site(2, 1, 3)}, {along}, True).pow(2)",
    )
    normed = d.site(over_root(d, d.site("x", "z", "x.flip(-1)"), "s"), f"F.normalize(x, dim={along}, eps={eps(d)})")
    return [f"s = {total}", f"y = {normed}{d.site('', ' + s', ' * 0.3')}", d.tail(shape[-1])]


def rms_norm(d: Draft) -> list[str]:
    shape = x_and_z(d)
    cols = shape[-1]
    d.weight("w", cols)
    squares, along, count = square(d, "x", "z"), axis(d), d.site(cols, cols + 1, cols - 1, 1, cols * 1.001)
    mean = d.any(
        f"{squares}.{d.site('mean', 'sum')}({along}, keepdim=True)",
        f"({squares}.sum({along}, keepdim=True) / {count})",
        f"({squares} / {count}).sum({along}, keepdim=True)",
    )
    normed = over_root(d, d.site("x", "z"), d.site(mean, f"x.var({along}, keepdim=True)"))
    w = d.site("w", "w[:, None]", "w[:1]", "z", "(w * w)")
    weighted = d.any(f"({normed}) * {w}", f"({d.site(1, 2, 0.999, -1)} + {w}) * ({normed})", normed)
    fused = f"F.rms_norm(x, {d.site((cols,), shape)}, {d.site('w', None, '1 + w')}, {d.site(eps(d), None)})"
    return [f"y = {d.any(weighted, weighted, fused)}{d.site('', ' + x', ' + w')}", d.tail(cols)]


def layer_norm(d: Draft) -> list[str]:
    shape = x_and_z(d)
    cols = shape[-1]
    d.weight("w", cols)
    d.weight("bias", cols)
    w, bias = d.site("w", "bias", "(1 + w)"), d.site("bias", "w", "(-bias)")
    if d.any(True, False):
        vectors = d.any(f"{w}, {bias}", f"{w}, None", f"None, {bias}", "None, None")
        return [f"y = F.layer_norm(x, {d.site((cols,), shape)}, {vectors}, {eps(d)})", d.tail(cols)]
    centre = f"{d.site('x', 'z')}.{d.site('mean', 'sum', 'amax')}({axis(d)}, keepdim=True)"
    variance = d.any(
        f"{square(d, 'm', 'x')}.mean({axis(d)}, keepdim=True)",
        f"x.var({axis(d)}, keepdim=True, correction={d.site(0, 1)})",
    )
    affine = d.any("", f" * {w}", f" * {w} + {d.site(bias, 'z', 'bias[:, None]')}")
    normed = over_root(d, d.site("m", "x"), variance)
    return [f"m = x {d.site('-', '+')} {centre}", f"y = ({normed}){affine}", d.tail(cols)]


def softmax(d: Draft) -> list[str]:
    shape = x_and_z(d)
    x = d.site("x", "(x * 0.3)", "(-x)", "(x + z)", "x.masked_fill(z > 1, -1e9)")
    peak = f"{d.site('x', 'z')}.{d.site('amax', 'amin', 'mean')}({axis(d)}, keepdim=True)"
    total = f"{d.site('e', 'z.exp()', '(e * e)')}.{d.site('sum', 'mean', 'amax')}({axis(d)}, keepdim=True)"
    quotient = f"y = e {d.site('/', '*')} ({total}{d.site('', ' + 1', ' + 1e-3', ' * 2')})"
    lines = d.any(
        [f"y = {x}.{d.site('softmax', 'log_softmax')}({axis(d)})"],
        [f"y = {x}.log_softmax({axis(d)}).exp()"],
        [f"y = ({x} - {d.site('x', 'z')}.logsumexp({axis(d)}, keepdim={d.site(True, False)})).exp()"],
        [f"e = ({x} {d.site('-', '+')} {peak}).exp()", quotient + d.site("", " + e")],
        [f"e = {x}.{d.site('exp', 'expm1', 'sigmoid')}()", quotient],
    )
    return [*lines, d.tail(shape[-1])]


def linear(d: Draft) -> list[str]:
    shape, outputs = d.any(((8,), 8), ((21,), 34), ((4, 4), 4), ((3, 10), 6))
    d.rows("x", "a", *shape)
    d.rows("z", "b", *shape[:-1], outputs)
    d.weight("w", outputs, shape[-1])
    d.weight("bias", outputs)
    x, w = (
        d.site("x", "x.mT", "(x * 0.5)", "x.flip(-1)"),
        d.site("w", "w.T", "(w * 2)", "w.tril()", "(w + bias[:, None])"),
    )
    product = d.any(
        f"F.linear({x}, {w})",
        f"F.linear({x}, {w}, {d.site('bias', 'bias[:1]', '-bias')})",
        f"{x} @ {w}.T",
        f"torch.einsum('...i,{d.site('oi', 'io')}->...o', {x}, {w})",
    )
    product = d.site(product, doubtful=(f"{w} @ {x}",))
    bias = d.site(d.any("", " + bias"), " - bias", " * bias", " + bias[:, None]", " + z", " * z", " + 0.5")
    half = outputs // 2
    gate, up = d.any((f":{half}", f"{half}:"), ("::2", "1::2"))
    gated = f"y = F.silu(y[..., {d.site(gate, up, f'1:{half + 1}')}]) * y[..., {d.site(up, gate, ':1')}]"
    return [f"y = {product}{bias}", d.any("", "", gated, "y = y.flip(-1).relu()")]


def rope(d: Draft) -> list[str]:
    heads, cols = d.any((1, 8), (4, 4), (3, 10), (2, 32))
    half, form = cols // 2, d.any("turned halves", "turned pairs", "halves", "pairs", "complex")
    d.rows("x", "a", heads, cols)
    d.rows("z", "b", heads, cols)
    angles = f"(i[:, None] * {d.site(100.0, 1e4)} ** -(torch.arange({half}) / {half}))"
    if form.startswith("turned"):
        widened = [f"{angles}.repeat(1, 1, 2)", f"{angles}.repeat_interleave(2, -1)"]
        angles = d.site(*(widened if form == "turned halves" else widened[::-1]))
    d.operands |= {"cos": f"{angles}.cos()", "sin": f"{angles}.sin()"}
    splits = [(f":{half}", f"{half}:"), ("::2", "1::2")]
    (one, two), (other, _) = splits if form.endswith("halves") else splits[::-1]
    d.operands["p"] = f"{d.operands['x']}[..., {d.site(one, two, other)}]"
    d.operands["q"] = f"{d.operands[d.any(*'xxxxxxxz')]}[..., {d.site(two, one, f'1:{half + 1}')}]"
    cos, sin = (lambda: d.site("cos", "sin", "cos[..., :1]")), (lambda: d.site("sin", "cos", 0.5))
    p, q = (lambda: d.site("p", "q")), (lambda: d.site("q", "p"))

    def joined(first: str, second: str) -> str:
        joins = [
            f"torch.cat([{first}, {second}], -1)",
            f"torch.stack([{first}, {second}], {d.site(-1, -2)}).flatten(3)",
        ]
        return d.site(*(joins if form.endswith("halves") else joins[::-1]))

    if form.startswith("turned"):
        turned = joined(f"{d.site('-', '', '-2 * ')}{q()}", f"{d.site('', '-')}{p()}")
        y = f"{d.site('x', 'z')} * {cos()} {d.site('+', '-')} {d.site(turned, f'x.roll({half}, -1)')} * {sin()}"
    elif form == "complex":
        d.operands["turn"] = f"torch.polar(torch.ones(()), {d.site('', '-')}{angles})"
        y = f"torch.view_as_real(torch.view_as_complex(torch.stack([{p()}, {q()}], -1)) * turn).flatten(3)"
    else:
        first = f"{p()} * {cos()} {d.site('-', '+')} {q()} * {sin()}"
        y = joined(first, f"{q()} * {cos()} {d.site('+', '-')} {p()} * {sin()}")
    return [f"y = {y}", d.tail(cols)]


def visible(d: Draft) -> str:
    """[T, T]: whether query i sees key j."""
    causal, reach = d.site("(j <= i)", doubtful=("(j < i)", "(j <= i + 1)", "(j >= i)")), d.any(1, 6, 24, 130)
    window = d.site(f"(i - j < {reach})", f"(i - j <= {reach})", doubtful=(f"(i - j != {reach})", f"(j < {reach})"))
    chunk = d.site(f"(i // {reach} == j // {reach})", doubtful=(f"(i // {reach} <= j // {reach} + 1)",))
    return d.any(causal, f"({causal} & {window})", f"({causal} & {window})", f"({causal} & {chunk})")


def attention(d: Draft) -> list[str]:
    key_heads, group, size = d.any((4, 1, 4), (2, 2, 4), (1, 3, 10))
    heads = key_heads * group
    for name, table, count in (("q", "a", heads), ("k", "b", key_heads), ("v", "c", key_heads)):
        d.rows(name, table, count, size, then=".transpose(1, 2)")
    d.operands["seen"] = visible(d)
    q, k, v = d.site("q", "q.flip(1)", "(q * 0.5)"), d.site("k", "v", "(-k)"), d.site("v", "k", "(v * 2)")
    scale, form = d.site(size**-0.5, 0.3, 1.0, -0.5), d.any("fused", "fused", "matmul", "einsum")
    options = f"{d.any('seen', 'seen', 'is_causal=True')}, scale={scale}"
    if form == "fused" and d.any(True, False):
        return [f"y = F.scaled_dot_product_attention({q}, {k}, {v}, {options}, enable_gqa=True).transpose(1, 2)"]
    if group > 1:
        k, v = (x + d.site(f".repeat_interleave({group}, 1)", f".repeat(1, {group}, 1, 1)") for x in (k, v))
    if form == "fused":
        return [f"y = F.scaled_dot_product_attention({q}, {k}, {v}, {options}).transpose(1, 2)"]
    product = f"{q} @ {k}.mT" if form == "matmul" else f"torch.einsum('bhid,bhjd->bh{d.site('ij', 'ji')}', {q}, {k})"
    cap = f"s = (s / 2).tanh() * {d.site(2, 5, doubtful=(-2,))}"
    filler = d.site(d.any("-torch.inf", -1e30), -1e9, doubtful=(-10.0, 0.0))
    d.operands |= {"hidden": f"~{d.operands['seen']}", "bias": f"torch.where({d.operands['seen']}, 0.0, {filler})"}
    masked = d.any(f"s = s.masked_fill(hidden, {filler})", "s = s + bias", f"s = torch.where(seen, s, {filler})")
    steps = [d.any("", "", cap), masked, d.site("", "s = s * 0.7", doubtful=("s = s - 1", "s = s.mT", cap))]
    d.operands["sinks"] = f"parameter('sinks', (1, {heads}, 1, 1)){d.site('', '.flip(1)')}.expand(1, -1, T, 1)"
    plain = f"s.softmax({d.site(-1, doubtful=(-2, 1))})"
    sunk = f"torch.cat([s, sinks], -1).softmax(-1)[..., {d.site(':-1', doubtful=('1:',))}]"
    weights = d.any(plain, plain, plain, sunk) + d.site("", doubtful=(".mT", ".flip(1)"))
    return [f"s = {product} * {scale}", *steps, f"y = ({weights} @ {v}).transpose(1, 2)"]


def causal_conv(d: Draft) -> list[str]:
    channels, taps = d.any((4, 4), (21, 2), (21, 4), (8, 1), (8, 7))
    d.rows("x", "a", channels, then=".mT")
    d.rows("z", "b", channels, then=".mT")
    d.weight("w", channels, 1, taps)
    d.weight("bias", channels)
    w = d.site("w", "w.flip(-1)", "w.transpose(0, 2)", "(w + 1)", doubtful=("w[..., 1:]",))
    options = f"{w}, {d.any('bias', None)}, groups={channels}{d.site('', doubtful=(', dilation=2',))}"
    before, x = d.site(taps - 1, doubtful=(taps, taps // 2)), d.site("x", "(x * z)", "x.flip(1)")
    cut = f"[..., {d.site(':T', doubtful=('-T:', '1:T + 1'))}]"
    pads = d.site(f"({before}, 0)", doubtful=(f"(0, {before})", f"({before}, 0), value=0.5"))
    conv = d.any(
        f"F.conv1d({x}, {options}, padding={before}){cut}",
        f"F.silu(F.conv1d({x}, {options}, padding={before})){cut}",
        f"F.conv1d(F.pad({x}, {pads}), {options})",
    )
    return [f"y = ({conv}{d.site('', ' * z', ' + x', '.flip(1) * z')}).mT"]


def experts(d: Draft) -> list[str]:
    return d.any(batched_experts, expert_loop, expert_loop, expert_loop)(d)


def expert_loop(d: Draft) -> list[str]:
    """Expert 1 seldom has tokens, so a skip that changes something shows in PyTorch's result."""
    count, cols = 3, 4
    d.rows("logits", "r", count, then=f"[0] - {d.any(9, 9, 0)} * (torch.arange({count}) == 1)")
    d.rows("x", "a", cols, then="[0]")
    d.weight("cube", count, cols, cols)
    d.weight("bias", count, cols)
    k, form = d.site(2, 1, count), d.any("where", "where", "mask", "sorted", "weighted", "bmm")
    label, own = d.site("e", "2 - e", "e + 1", "e // 2"), d.site("e", "e - 1", "0", "2 * e % 3")
    numbers = d.site(f"range({count})", f"range(1, {count})", "(2, 0, 1)", "(0, 2)", "(0, 1, 1, 2)")
    after = d.site(d.any("", ".tanh()", f" + bias[{own}]"), ".sigmoid()", ".softmax(-1)", " + e", " * e", ".flip(-1)")
    across = d.site("", doubtful=(".softmax(0)", ".cumsum(0)", "[:1]"))
    skip = d.site("continue", "pass", doubtful=("break", "y = y * 2; continue"))
    extra = d.site("", doubtful=("y = y + 1", "y = y * 0.5", "x = x * 2", "scale += 1"))

    def expert(rows: str) -> str:
        return f"(({rows} @ cube[{own}]{d.site('.T', '')}){after}){across}"

    def skipping(*tests: str) -> list[str]:
        return d.any([], [f"if {d.any(*tests)}:", f"    {skip}", extra])

    start, end = [f"y, scale = {d.site('torch.zeros_like(x)', 'x.clone()')}, 1"], "y * scale"
    gates = f"gates = torch.full_like(logits, {d.site(0.0, 0.1)}).scatter(1, ids, p)"
    if form == "where":
        rows = f"{expert(d.site('x[token]', '(x * 2)[token]'))} * p[token, {d.site('slot', 0, -1)}, None]"
        others = (f"not (ids[:, 0] == {label}).any()", "not (ids == 1).any()", "len(token) < 200")
        body = [
            f"token, slot = torch.where(ids {d.site('==', '!=', '<=')} {label})",
            *skipping(*(d.site(x, doubtful=others) for x in ("len(token) == 0", "not slot.numel()"))),
            d.site(f"y = y.index_add(0, token, {rows})", doubtful=(f"y[token] += {rows}", f"y[token] = {rows}")),
        ]
    elif form == "mask":
        rows = f"{expert('x[mask]')} * p[mask, :1]"
        body = [
            "mask = " + d.any(f"ids[:, {d.site(0, -1)}] == {label}", f"(ids == {label}).{d.site('any', 'all')}(-1)"),
            *skipping("not mask.any()", d.site("mask.sum() == 0", doubtful=("mask.sum() < 200", "not mask.all()"))),
            f"y = y.index_put((torch.where(mask)[0],), {rows}, {d.site(True, False)})",
        ]
    elif form == "sorted":
        counted = d.site("ids.flatten()", doubtful=("ids[:, 0]", "(2 - ids).flatten()"))
        order = d.site("ids.flatten()", doubtful=("ids.T.flatten()", "ids.flip(-1).flatten()"))
        start += [f"order, counts = {order}.argsort(), {counted}.bincount(minlength={count}).tolist()", "first = 0"]
        weights = d.site("p.flatten()", "p.flip(-1).flatten()")
        body = [
            *skipping(f"counts[{d.site('e', doubtful=('e - 1',))}] == 0"),
            f"part = order[first : first + counts[{d.site('e', doubtful=('0',))}]]",
            f"y = y.index_add(0, part // {k}, {expert(f'x[part // {k}]')} * {weights}[part, None])",
            f"first = first + counts[e]{d.site('', doubtful=(' + 1',))}",
        ]
    elif form == "weighted":
        start.append(gates)
        body = [
            *skipping(f"not (ids == {d.site('e', doubtful=('1',))}).any()"),
            f"y = y {d.site('+', '-')} {d.site('gates[:, e, None]', 'gates[:, e - 1, None]')} * ({expert('x')})",
        ]
    else:
        rows = f"(x.repeat({count}, 1) * gates.{d.site('T', 'flip(-1).T')}.reshape(-1, 1)).view({count}, -1, {cols})"
        middle = d.site(".tanh()", ".sigmoid()", ".relu()", " + bias[:, None]", ".flip(0)", ".softmax(0)")
        start.append(gates)
        body, end = [], f"torch.bmm(torch.bmm({rows}, cube){middle}, cube.mT).{d.site('sum', 'mean', 'amax')}(0)"
    loop = [f"for e in {numbers}:", *(f"    {line}" for line in body if line)] if body else []
    lines = [f"p, ids = logits.softmax(-1).topk({k})", *start, *loop, f"return {end}"]
    return ["def layer(x):", *(f"    {line}" for line in lines), "y = layer(x)[None]"]


def batched_experts(d: Draft) -> list[str]:
    count, cols, outputs = d.any((4, 4, 4), (6, 10, 7))
    # Equal scores have no defined order in PyTorch, so the router reads the table without tiny or zero rows.
    d.rows("logits", "r", count, then="[0]")
    d.rows("x", "a", cols, then="[0, :, None, None]")
    d.weight("cube", count, outputs, cols)
    d.weight("bias", count)
    k, ranked = d.site(2, 1, count), d.any("s", "(s + bias)")
    ranked = d.site(ranked, "(s - bias)", "s.flip(-1)", "(-s)")
    ids = d.site("ids", "ids.flip(-1)", "ids[:, :1]", doubtful=(f"({count - 1} - ids)",))
    normalised = f"p = p / (p.sum({d.site(-1, doubtful=(0,))}, keepdim=True) + {d.site(1e-20, 1e-2)})"
    product = d.any(f"x @ cube[{ids}]{d.site('.mT', '')}", f"(cube[{ids}]{d.site('', '.mT')} @ x.mT).mT")
    return [
        f"s = logits.{d.any('softmax(-1)', 'sigmoid()')}",
        f"ids = {ranked}.topk({k}, largest={d.site(True, False)}).indices",
        f"p = {d.site('s', 'logits', '(s + bias)')}.gather(-1, {d.site('ids', 'ids.flip(-1)')})",
        d.any("", normalised),
        f"y = (({product}) * p[..., None, None]).{d.site('sum', 'mean', 'amax')}({d.site(1, 2, 3)})[None]",
    ]


def recurrence(q, k, v, g, beta, scale=None, use_qk_l2norm_in_kernel=False, output_final_state=False, **faults):
    """The gated delta rule, under the names that make tensorlift hold it whole."""
    if use_qk_l2norm_in_kernel:
        q, k = (x * torch.rsqrt(x.square().sum(-1, keepdim=True) + faults.get("eps", 1e-6)) for x in (q, k))
    q, k = (x.repeat_interleave(v.shape[2] // x.shape[2], 2)[..., None, :] for x in (q, k))
    decays, writes = (g * faults.get("decay", 1)).exp()[..., None, None], (k * beta[..., None, None]).mT
    reads = k * faults.get("correction", 1)
    state, outputs = 0 * writes[:, 0] * v[:, 0, :, None], []
    for query, read, write, value, decay in zip(*(x.unbind(1) for x in (q, reads, writes, v[..., None, :], decays))):  # noqa: B905
        state = state * decay
        state = state + write * (value - read @ state)
        outputs.append(query @ state)
    return torch.stack(outputs, 1)[..., 0, :] * (q.shape[-1] ** -0.5 if scale is None else scale), None


def gated_delta(d: Draft) -> list[str]:
    key_heads, heads, size = d.any((4, 4, 4), (2, 4, 6))
    d.rows("q", "a", key_heads, size)
    d.rows("k", "b", key_heads, size)
    d.rows("v", "c", heads, size)
    d.rows("g", "r", heads, then=".sigmoid().log()")
    d.rows("beta", "b", heads, then=".sigmoid()")
    q, k, v = d.site("q", "k", "q.flip(2)"), d.site("k", "q", "k.mT"), d.site("v", "k", "v.mT", "v.flip(2)")
    gates = f"{d.site('g', '16 * g', '-beta', 'g.flip(-1)')}, {d.site('beta', '2 * beta', 'g.exp()')}"
    fault = d.site("", doubtful=(", eps=1e-5", ", decay=0.99", ", correction=0"))
    return [f"y = recurrence({q}, {k}, {v}, {gates}, {d.site(None, 0.3, 0.0)}, True{fault})[0]"]


# The title of each idiom's spec, and its share of the mutants. Those that are slow to trace get fewer.
IDIOMS = {
    "SwiGlu": (swiglu, 13),
    "L2Norm": (l2_norm, 13),
    "RmsNorm": (rms_norm, 15),
    "LayerNorm": (layer_norm, 7),
    "Softmax": (softmax, 12),
    "Linear": (linear, 7),
    "Rope": (rope, 4),
    "Attention": (attention, 4),
    "CausalConv": (causal_conv, 2),
    "ExpertLinear": (experts, 4),
    "GatedDelta": (gated_delta, 1),
}
