"""What holds for every op: PyTorch's rules for custom ops, errors, threads and the cache."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.data import DataLoader

from tensorlift import TensorliftError, ops
from tensorlift.pytorch.ops import launch

# The experts are made of several registered ops, and have tests of their own.
NAMES = ["swiglu", "l2norm", "rms_norm", "softmax", "causal_conv", "gated_delta"]


def arguments(name, tokens=5):
    shapes = {
        "swiglu": {"gate": (tokens, 24), "up": (tokens, 24)},
        "l2norm": {"x": (tokens, 24)},
        "rms_norm": {"x": (tokens, 24), "weight": (24,)},
        "softmax": {"x": (tokens, 24)},
        "causal_conv": {"x": (2, 600, tokens), "weight": (600, 4), "bias": (600,)},
        "gated_delta": dict.fromkeys("qkv", (2, tokens, 2, 4))
        | {"g": (2, tokens, 2), "beta": (2, tokens, 2), "initial_state": (2, 2, 4, 4)},
    }
    return {key: (-0.5 * torch.rand(shape)).requires_grad_() for key, shape in shapes[name].items()}


def result(name, given):
    y = getattr(ops, name)(**given)
    return y[0] if isinstance(y, tuple) else y


def result_and_gradients(name, given):
    y = result(name, given)
    return y.detach(), *torch.autograd.grad(y.square().sum(), list(given.values()))


class Calls(torch.utils._python_dispatch.TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.seen.append((op, args))
        return op(*args, **kwargs or {})


every_op = pytest.mark.parametrize("name", NAMES)


@every_op
def test_opcheck(name):
    with Calls() as calls:
        result_and_gradients(name, arguments(name))
    forward, backward = (call for call in calls.seen if call[0].namespace == "tensorlift")
    for (op, args), differentiable in ((forward, True), (backward, False)):
        leaves = [x.detach().requires_grad_(differentiable) if torch.is_tensor(x) else x for x in args]
        torch.library.opcheck(op, tuple(leaves))


@every_op
def test_double_backward_and_tangents_are_refused(name):
    given = arguments(name)
    key, first = next(iter(given.items()))
    (gradient,) = torch.autograd.grad(result(name, given).square().sum(), first, create_graph=True)
    with pytest.raises(TensorliftError, match=f"{name} has no double backward"):
        gradient.sum().backward()
    with forward_ad.dual_level(), pytest.raises(TensorliftError, match=f"`{key}` has a tangent"):
        result(name, given | {key: forward_ad.make_dual(first, first.detach())})


@every_op
def test_a_wrong_argument_is_named(name):
    given = arguments(name)
    for position, (key, x) in enumerate(given.items()):
        wrong = [x.double(), x.long(), x.tolist(), x.detach().to_sparse()]
        wrong += [x[1:], x[None], x.to("meta")] if position else [] if name == "swiglu" else [x.sum()]
        for value in wrong:
            with pytest.raises(TensorliftError, match=f"^`{key}`"):
                result(name, given | {key: value})


@every_op
def test_a_tensor_on_another_device_is_named(name):
    with torch._subclasses.FakeTensorMode():
        given = {key: torch.empty(x.shape, device="xla") for key, x in arguments(name).items()}
        with pytest.raises(TensorliftError, match=f"`{next(iter(given))}` must be on the CPU or a CUDA device"):
            result(name, given)


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("l2norm", "heads", 5),
        ("l2norm", "heads", 0),
        ("l2norm", "heads", 2.0),
        ("l2norm", "eps", -1),
        ("rms_norm", "eps", float("nan")),
        ("rms_norm", "offset", "1"),
        ("causal_conv", "activation", "gelu"),
        ("causal_conv", "weight", torch.zeros(600, 65)),
        ("causal_conv", "seq_idx", torch.zeros(2, 5)),
        ("gated_delta", "scale", float("inf")),
        ("gated_delta", "v", torch.zeros(2, 5, 3, 4)),
        ("gated_delta", "cu_seqlens", torch.tensor([0, 5])),
    ],
)
def test_a_wrong_option_is_named(name, key, value):
    with pytest.raises(TensorliftError, match=f"^`{key}`"):
        result(name, arguments(name) | {key: value})


@pytest.mark.parametrize("bounds", [[1, 5], [0, 4], [0, 9], [0, 7, 5], [0, -1, 5], []])
def test_bounds_outside_the_tokens_are_refused(bounds):
    given = {key: x[:1] for key, x in arguments("gated_delta").items() if key != "initial_state"}
    with pytest.raises(TensorliftError, match=r"^`cu_seqlens`"):
        ops.gated_delta(**given, cu_seqlens=torch.tensor(bounds, dtype=torch.int64))


@every_op
def test_a_new_length_compiles_nothing_and_nothing_is_copied(name):
    result_and_gradients(name, arguments(name))
    kernels = len(launch._kernels)
    for tokens in (64, 256, 1024):
        given = arguments(name, tokens)
        with torch.profiler.profile() as profile:
            y = result(name, given)
            torch.autograd.grad(y, list(given.values()), y.detach())
        assert not {"aten::clone", "aten::copy_"} & {event.name for event in profile.events()}
    assert len(launch._kernels) == kernels


@pytest.mark.parametrize(
    ("name", "wanted", "saved"),
    [
        ("swiglu", "up", {"gate"}),
        ("rms_norm", "weight", {"x"}),
        ("causal_conv", "x", {"weight"}),
        ("causal_conv", "bias", set()),
        ("gated_delta", "v", {"q", "k", "g", "beta"}),
        ("gated_delta", "q", {"q", "k", "v", "g", "beta", "initial_state"}),
    ],
)
def test_only_what_the_gradient_needs_is_saved(name, wanted, saved):
    given, kept = {key: x.detach().requires_grad_(key == wanted) for key, x in arguments(name).items()}, []
    with torch.autograd.graph.saved_tensors_hooks(kept.append, lambda x: x):
        result(name, given)
    assert sorted(x.data_ptr() for x in kept) == sorted(given[key].data_ptr() for key in saved)


@every_op
def test_any_number_of_threads(name, threads, monkeypatch):
    teams, call = [], launch.LoadedKernel.__call__
    monkeypatch.setattr(launch.LoadedKernel, "__call__", lambda *x: (teams.append(x[1]), call(*x)))
    given, results = arguments(name, 1500), []
    for count in (1, 2, 5):
        threads(count)
        results.append(result_and_gradients(name, given))
    assert teams == [1, 1, 2, 2, 5, 5]
    for other in results[1:]:
        assert torch.equal(other[0], results[0][0])
        torch.testing.assert_close(other, results[0], rtol=1e-4, atol=1e-4)


def test_calls_from_several_threads(monkeypatch):
    jobs = [(name, arguments(name, 700 + tokens)) for name in NAMES for tokens in range(4)]
    expected = [result_and_gradients(*job) for job in jobs]
    monkeypatch.setattr(launch, "_kernels", {})
    with ThreadPoolExecutor(4) as pool:
        torch.testing.assert_close(list(pool.map(lambda job: result_and_gradients(*job), jobs)), expected)


def test_a_forked_data_loader():
    batches = torch.randn(4, 300, 100)
    expected = [ops.softmax(x) for x in batches]

    def collate(x):
        return ops.softmax(x), ops.l2norm(x.half())  # One kernel is inherited, and one is new.

    loader = DataLoader(batches, None, num_workers=2, collate_fn=collate, multiprocessing_context="fork", timeout=60)
    assert all(torch.equal(y, wanted) for (y, _), wanted in zip(loader, expected, strict=True))


def test_another_process_finds_the_kernel_on_disk():
    ops.softmax(torch.zeros(2, 3))
    script = """
import sys, tensorlift
assert "torch" not in sys.modules
tensorlift.ops
import torch
sys.modules["tensorlift.pytorch.ops.launch"].compile_kernel = None
print(tensorlift.ops.softmax(torch.zeros(2, 2)).tolist())
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, env=os.environ | {"PATH": ""})
    assert done.stdout == "[[0.5, 0.5], [0.5, 0.5]]\n", done.stderr
