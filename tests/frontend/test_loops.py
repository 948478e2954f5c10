"""Loops over tokens become scans, or are refused with the line and a change that works."""

import dataclasses
import functools
import itertools
import math

import numpy as np
import pytest
import torch
from torch import nn
from torch._higher_order_ops.scan import scan
from torch.nn import functional as F

import tensorlift
from examples.recurrent_mixers import MIXERS, LanguageModel
from tensorlift import Program, RefusedError
from tensorlift.frontend.trace import trace
from tests.support import assert_matches_eager, eager_logits, random_ids, titled

WIDTH = 22


class Mixer(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.steps = function, 0
        self.linear, self.rate = nn.Linear(WIDTH, WIDTH), nn.Parameter(torch.rand(WIDTH))

    def forward(self, x):
        return self.function(self, x)


def model_of(mixer, width=WIDTH):
    torch.manual_seed(0)
    return LanguageModel(mixer(width) if isinstance(mixer, type) else Mixer(mixer), width).eval()


def checked(mixer, width=WIDTH):
    model = tensorlift.load(module := model_of(mixer, width), context=300)
    assert model.context == 300
    assert_matches_eager(model, module, random_ids(90))
    assert Program.from_json(model.program.to_json()) == model.program
    return model


@pytest.mark.parametrize("mixer", MIXERS)
def test_the_examples_load(mixer):
    assert titled(checked(mixer, 74).program, "Scan")


def test_a_recurrence_that_threads_cannot_share_says_so():
    with pytest.warns(UserWarning, match=r"recurrent_mixers\.py:\d+ .*one thread"):
        tensorlift.load(model_of(MIXERS[-1], 128))


def test_a_scan_rewinds_and_forks():
    model, ids = tensorlift.load(module := model_of(MIXERS[0])), random_ids(280)
    whole, sequence = model.sequence().commit(ids, all_logits=True), model.sequence()
    sequence.commit(ids)
    for length in 277, 250, 130, 3, 0:
        sequence.rewind(length)
        sequence.fork().commit(ids[::-1][:9])
        np.testing.assert_array_equal(sequence.commit(ids[length : length + 2], all_logits=True), whole[length:][:2])
    np.testing.assert_allclose(whole, eager_logits(module, ids), atol=1e-4)


def earlier_state_in_blocks_of_one(self, x):
    tokens, h, outputs = x.shape[1], self.rate.expand(1, 1, WIDTH), []
    for block in range(tokens):
        start = block * 1
        end = min(start + 1, tokens)
        outputs.append(h)
        h = torch.tanh(self.linear(h) * (end - start) + x[:, start:end])
    return torch.cat(outputs, 1)


def running_mean_from_a_number(self, x):
    total, y = 0, torch.zeros_like(x)
    for t, row in enumerate(x.split(1, dim=1)):
        total = row[:, 0] + total
        y[:, t] += total / (t + 1)
        y[:, t, :3] = 0.9**t
    return self.linear(y)


def window_and_two_outputs(self, x):
    window, previous, first, second = x.new_zeros(1, 3, WIDTH), x.new_ones(1, WIDTH), [], []
    for t in range(len(x[0])):
        window = torch.cat([window[:, 1:], x[:, t, None] * previous], 1)
        previous = x.select(1, t)
        first.append(window.softmax(1).amax(1))
        second.append(self.linear(F.layer_norm(window.flip(-1).mT.reshape(1, 3, WIDTH)[:, 1], [WIDTH])))
    return torch.stack(first).transpose(0, 1) + torch.stack(second, dim=-1).mT


def without_state(self, x):
    return torch.stack([self.linear(x[:, t]).relu() for t in range(x.shape[1])], 1)


def mask_from_a_loop(self, x):
    mask = torch.full((x.shape[1], x.shape[1]), -math.inf)
    for i in range(x.shape[1]):
        mask[i, max(0, i - 9) : i + 1] = 0
    return (x @ self.linear(x).mT + mask).softmax(-1) @ x


def scan_op(self, x):
    def step(h, row):
        h = h * self.rate + row
        return h, h.tanh()

    return scan(step, x.new_zeros(1, WIDTH), x.transpose(0, 1))[1].transpose(0, 1)


def counts_and_truths(self, x):
    run, square, outputs = torch.zeros(1, WIDTH, dtype=torch.long), x.new_ones(4, 4), []
    for t in range(x.shape[1]):
        run = torch.where(x[:, t] > 1, 0, run + 1)
        square = (square.T * 0.5 + x[0, t, :16].view(4, 4) @ square * 0.1).tanh()
        outputs.append(run / 9 * ((t > 5) + (t > 10)) + square.amax())
    return torch.stack(outputs, 1)


def shifts_and_running_sums(self, x):
    written = torch.zeros_like(x)
    written[:, 1:] = x[:, :-1]
    joined = torch.cat([self.rate.expand(1, 1, WIDTH), x[:, :-1]], 1)
    padded = F.pad(x, (0, 0, 3, 0), value=0.5)
    tokens = x.shape[1]
    return written * joined + padded[:, :tokens] * padded[:, 1:-2] + x.cumsum(1) / 9 + x.sigmoid().cumprod(1)


@pytest.mark.parametrize(
    ("function", "scans"),
    [
        (earlier_state_in_blocks_of_one, 1),
        (running_mean_from_a_number, 1),
        (window_and_two_outputs, 2),
        (without_state, 0),
        (mask_from_a_loop, 0),
        (scan_op, 1),
        (counts_and_truths, 1),
        (shifts_and_running_sums, 6),
    ],
)
def test_spellings(function, scans):
    assert len(titled(checked(function).program, "Scan")) == scans


class Layers(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.lstm, self.gru = nn.LSTM(width, 30, 2, proj_size=9, batch_first=True), nn.GRU(9, 17, bias=False)
        self.rnn, self.cell = nn.RNN(17, 5), nn.LSTMCell(5, width)

    def forward(self, x):
        x, _ = self.rnn(self.gru(self.lstm(x)[0].transpose(0, 1))[0])
        state, outputs = (x.new_zeros(1, self.cell.hidden_size), x.new_ones(1, self.cell.hidden_size)), []
        for row in x:
            state = self.cell(row, state)
            outputs.append(state[0])
        return torch.stack(outputs, 1)


def test_pytorchs_own_layers():
    assert len(titled(checked(Layers).program, "Scan")) == 5


def looping(turn, steps=lambda tokens: range(tokens), after=lambda y, h: y):
    def function(self, x):
        h, outputs = x.new_zeros(1, WIDTH), []
        for t in steps(x.shape[1]):
            h = turn(self, x, h, t)
            outputs.append(h)
        return after(torch.stack(outputs, 1), h)

    return function


def plain(self, x, h, t):
    return h * self.rate + x[:, t]


def counting(self, x, h, t):
    self.steps += 1
    return h * (self.steps < 100) + x[:, t]


def measuring_its_list(self, x):
    h, outputs = x.new_zeros(1, WIDTH), []
    for t in range(x.shape[1]):
        h = h * (len(outputs) < 100) + x[:, t]
        outputs.append(h)
    return torch.stack(outputs, 1)


def measuring_a_comprehension(self, x):
    rows = [x[:, t] for t in range(x.shape[1])]
    return torch.stack(rows, 1) / len(rows)


def changing_what_it_kept(self, x):
    h, outputs = x.new_zeros(1, WIDTH), []
    for t in range(x.shape[1]):
        h += 1
        h = h + x[:, t]
        outputs.append(h)
    return torch.stack(outputs, 1)


def reading_what_it_fills(self, x):
    y = torch.zeros_like(x)
    for t in range(x.shape[1]):
        y[:, t] = y.sum(1) + x[:, t]
    return y


def counting_in_an_iterator(self, x):
    self.counter = itertools.count()
    return looping(lambda self, x, h, t: h * (next(self.counter) < 100) + x[:, t])(self, x)


def reading_the_last_turn_but_one(self, x):
    power = self.rate
    for _ in range(x.shape[1]):
        earlier, power = power, power * 0.9
    return x * earlier


def stacking_what_never_changes(self, x):
    rates = [self.rate for _ in range(x.shape[1])]
    return x * torch.stack(rates).sum(0)


def changing_a_view_of_its_state(self, x):
    h, y = x.new_ones(1, WIDTH), torch.zeros_like(x)
    half = h[:, :11]
    for t in range(x.shape[1]):
        half *= 0.5
        y[:, t] = h + x[:, t]
    return y


def tripling_an_integer(self, x):
    h, outputs = torch.ones(1, WIDTH, dtype=torch.long), []
    for t in range(x.shape[1]):
        h = 3 * h + (x[:, t] > 0)
        outputs.append(x[:, t] * (h > 0))
    return torch.stack(outputs, 1)


def leaving_early(self, x):
    y = torch.zeros_like(x)
    for t in range(x.shape[1]):
        y[:, t] = x[:, t]
        break
    return y


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (looping(lambda self, x, h, t: h + x[:, t] if t < 100 else h), "reads the loop's index"),
        (looping(lambda self, x, h, t: h * (t in {50, 60}) + x[:, t]), "reads the loop's index"),
        (looping(lambda self, x, h, t: h + x[:, (t + 1) % x.shape[1]]), "only its own token"),
        (looping(lambda self, x, h, t: h + x[:, t - 1]), "only its own token"),
        (looping(lambda self, x, h, t: h + x[:, t] * x.sum(1)), "over the tokens"),
        (looping(lambda self, x, h, t: h + x[:, t] * (t == x.shape[1] - 1)), "total number of tokens"),
        (looping(plain, steps=lambda tokens: itertools.islice(range(tokens), 100)), "only by `for`"),
        (looping(plain, steps=lambda tokens: range(tokens - 1, -1, -1)), "each token in turn"),
        (looping(plain, after=lambda y, h: y + h), "what its last token left"),
        (looping(lambda self, x, h, t: h + x[:, t] * (3**t % 7)), "divides exactly"),
        (looping(counting), "`self` changes in Python"),
        (measuring_its_list, "the list `outputs` grows"),
        (measuring_a_comprehension, "depends on the number of tokens"),
        (tripling_an_integer, "too large to be exact"),
        (changing_what_it_kept, "changed in place after it is appended"),
        (reading_what_it_fills, "a tensor that it fills"),
        (counting_in_an_iterator, "could give each turn something else"),
        (reading_the_last_turn_but_one, "what its last token left"),
        (stacking_what_never_changes, "something else than repeat"),
        (changing_a_view_of_its_state, "shares its memory"),
        (leaving_early, "left early"),
    ],
)
def test_a_loop_whose_turns_could_differ_is_refused(function, reason):
    with pytest.raises(RefusedError, match=rf"test_loops\.py:\d+ .*{reason}"):
        tensorlift.load(model_of(function), context=300)
    assert "range" not in globals()


def keeping_an_index(self, x):
    first, y = None, torch.zeros_like(x)
    for t in range(x.shape[1]):
        first = t if first is None else first
        y[:, t] = x[:, t] * first
    return y


def joining_old_outputs(self, x):
    outputs = []
    for t in range(x.shape[1]):
        outputs.append(torch.stack(outputs[-9:-8] + [x[:, t]]).sum(0))  # noqa: RUF005
    return torch.stack(outputs, 1)


@dataclasses.dataclass(slots=True)
class Clock:
    ticks: int = 0

    def tick(self):
        self.ticks += 1
        return self.ticks


def tick_in_a_default(ticks=[]):  # noqa: B006
    ticks.append(None)
    return len(ticks)


TICKS = []


def tick_in_a_global(room=0, for_three=0, operands=0):
    TICKS.append(None)
    return len(TICKS)


def ticking(tick):
    return looping(lambda self, x, h, t: h * (tick() < 1000) + x[:, t])


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (keeping_an_index, "index of an earlier turn"),
        (joining_old_outputs, "the list `outputs` grows"),
        (looping(lambda self, x, h, t: h * (str(t) != "50") + x[:, t]), "reads the loop's index"),
        (ticking(Clock().tick), "changes in Python"),
        (ticking(functools.partial(Clock.tick, Clock())), "changes in Python"),
        (ticking(tick_in_a_default), "changes in Python"),
        (ticking(tick_in_a_global), "changes in Python"),
    ],
)
def test_what_python_keeps_between_turns_is_noticed(function, reason):
    traced = trace(Mixer(function), [torch.zeros(1, 3, WIDTH)], token_axis=1)
    assert not traced.has_token_axis and reason in traced.why_fixed.reason


def test_the_scan_op_is_found_under_any_name():
    def function(self, x, alias=scan):
        return alias(lambda h, row: (h + row, h * row), x.new_zeros(1, WIDTH), x, dim=1)[1]

    code = scan.__code__
    assert trace(Mixer(function), [torch.zeros(1, 3, WIDTH)], token_axis=1).has_token_axis and scan.__code__ is code


def rescaling(times):
    def function(self, x):
        if self.steps < times:
            self.linear.weight.div_(4)
            self.steps += 1
        return self.linear(x)

    return function


def test_weights_that_the_first_call_rescales_are_read_so_and_left_alone():
    model = tensorlift.load(module := model_of(rescaling(times=1)))
    assert torch.equal(module.mixer.linear.weight, model_of(plain).mixer.linear.weight)
    assert_matches_eager(model, module, random_ids(9))
    with pytest.raises(RefusedError, match=r"changes \S+weight in place"):
        tensorlift.load(model_of(rescaling(times=2)))
