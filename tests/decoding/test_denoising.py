"""The rules of denoising, on previews that the tests write."""

import numpy as np
import pytest

from tensorlift import Model
from tensorlift.checkpoint.blocks import BlockSettings, Denoising
from tests.decoding import templates
from tests.decoding.scripted import END, ScriptedEngine, generation

MASK = 9


class Previewer(ScriptedEngine):
    """`rows(n)` gives the probabilities of some ids for token n of the reply. The mask id is always the likeliest."""

    def __init__(self, rows, context=100):
        super().__init__([0] * 101, context, vocabulary=10)
        self.image.previews = True
        self.rows, self.previews = rows, []

    def preview(self, work):
        ids = work.ids
        self.previews.append(list(ids))
        logits = np.full((len(ids), 10), -np.inf, np.float32)
        for row in range(len(ids)):
            for token_id, p in (self.rows(work.state.length + row - 1) | {MASK: 5}).items():
                logits[row, token_id] = np.log(p)
        return logits


def denoised(engine, max_tokens=4, sampling=None, on_block=None, **settings):
    blocks = BlockSettings(4, MASK, **settings)
    return generation(engine, [1], max_tokens, None, blocks, "denoise", on_block=on_block, **sampling or {}).result()


def test_a_preview_drafts_from_the_right_place_after_forced_tokens():
    tokenizer = templates.tokenizer_of(templates.PLAIN)
    text = tokenizer.encode("1 and then 2345")
    engine = ScriptedEngine([7, *text, templates.END, *[0] * 4], vocabulary=tokenizer.size)
    engine.image.previews, starts = True, []

    def preview(work):
        starts.append((work.state.length, work.ids[0]))
        return np.eye(tokenizer.size, dtype=np.float32)[engine.script[work.state.length :][: len(work.ids)]]

    engine.preview = preview
    model = Model(engine, tokenizer, {templates.END}, BlockSettings(4, MASK))
    assert model.generate([7], regex=r"\d and then \d{4}", decode="draft", draft_width=3).token_ids == text
    assert starts and all(engine.script[place] == token for place, token in starts)


def test_confident_rows_are_fixed_together_and_others_one_by_one():
    engine, shown = Previewer(lambda n: {3 + n: (p := [0.6, 0.96, 0.6, 0.99][n]), 0: 1 - p}), []
    reply = denoised(engine, on_block=shown.append)
    assert engine.previews == [[MASK] * 4, [MASK, 4, MASK, 6], [3, 4, MASK, 6]]
    assert shown == [[None, 4, None, 6], [3, 4, None, 6], [3, 4, 5, 6]]
    assert (reply.token_ids, reply.timings.tokens_per_pass) == ([3, 4, 5, 6], 4 / 3)


def test_the_threshold_is_strict_and_ignores_temperature_and_filters():
    certain, likely = Previewer(lambda n: {3: 1}), Previewer(lambda n: {3: 0.8, 4: 0.2})
    denoised(certain, denoising_config=Denoising(threshold=1.0))
    denoised(likely, sampling=dict(temperature=0.01, top_k=1))
    assert len(certain.previews) == len(likely.previews) == 4


@pytest.mark.parametrize(
    ("stop_at", "max_tokens", "context", "length", "reason"),
    [(5, 50, 100, 5, "stop"), (4, 50, 100, 4, "stop"), (6, 6, 100, 6, "length"), (50, 50, 7, 6, "length")],
)
def test_a_block_ends_with_a_stop_token_the_budget_or_the_context(stop_at, max_tokens, context, length, reason):
    engine = Previewer(lambda n: {END if n == stop_at else 3: 1} if n <= length else {4: 0.5, 5: 0.5}, context)
    reply = denoised(engine, max_tokens)
    assert (reply.token_ids, reply.finish_reason) == ([3] * length, reason)
    assert (engine.passes, len(engine.previews), reply.timings.decode_steps) == ([[1], [3] * 4], 2, 3)


def test_penalties_count_earlier_blocks_only():
    engine = Previewer(lambda n: {3: 0.5, 4: 0.3, 5: 0.2})
    assert denoised(engine, 12, dict(frequency_penalty=0.3)).token_ids == [3] * 4 + [4] * 4 + [5] * 4


@pytest.mark.parametrize(("ending", "reply"), [(END, [3] * 5), (7, [3] * 5 + [7] * 3)])
def test_the_length_ramp_raises_the_stop_and_pad_ids(ending, reply):
    ramp = {"dllm_length_penalty": 2.0, "dllm_length_penalty_start": 2, "dllm_length_penalty_window": 8}
    engine = Previewer(lambda n: {3: np.exp(0.9), ending: 1})
    assert denoised(engine, 8, pad_token_id=7, **ramp).token_ids == reply


@pytest.mark.parametrize(("lead", "reply"), [(0.6, [3, 3, 8, 8, 3, 3, 3, 3]), (1.1, [3] * 8)])
def test_the_thinking_ramp_is_clipped_and_ends_when_its_token_has_come(lead, reply):
    ramp = {"dllm_think_end_bias": 1.0, "dllm_think_end_start": 1, "dllm_think_end_window": 2}
    engine = Previewer(lambda n: {3: np.exp(lead), 8: 1})
    assert denoised(engine, 8, dllm_think_end_token_id=8, **ramp).token_ids == reply
