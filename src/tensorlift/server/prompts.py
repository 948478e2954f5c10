"""From a request to its jobs, with every check that needs the model."""

from typing import Any

from tensorlift.decoding.sampling import Sampler, Sampling
from tensorlift.decoding.transcript import Transcript
from tensorlift.errors import TensorliftError
from tensorlift.model import Model
from tensorlift.server.errors import ApiError
from tensorlift.server.job import Job
from tensorlift.server.requests import Request
from tensorlift.server.settings import MAX_CHARACTERS_PER_TOKEN


def jobs_of(request: Request, prompts: list[Any], model: Model) -> list[Job]:
    """`n` for each prompt. The k-th of them samples with the seed plus k."""
    stop = [text for text in ([request.stop] if isinstance(request.stop, str) else request.stop) if text]
    stop_ids = frozenset() if request.ignore_eos else model.stop_ids
    stop += () if request.ignore_eos else model.stop_strings
    jobs: list[Job] = []
    for prompt in prompts:
        ids = _encode(prompt, model, request.prompt_field)
        budget = min(request.token_limit or model.context, model.context - len(ids))
        for choice in range(request.n):
            sampler = Sampler(_sampling(request, choice), model.engine.draw_rows, model.suppress_tokens)
            transcript = Transcript(model.tokenizer, ids[-1], budget, stop, stop_ids)
            leader = jobs[-choice] if choice else None
            jobs.append(Job(len(jobs), ids, sampler, transcript, request.alternatives, leader))
    return jobs


def _sampling(request: Request, choice: int) -> Sampling:
    return Sampling(
        temperature=request.temperature,
        top_k=max(request.top_k, 0),
        top_p=request.top_p,
        min_p=request.min_p,
        repetition_penalty=request.repetition_penalty,
        presence_penalty=request.presence_penalty,
        frequency_penalty=request.frequency_penalty,
        seed=None if request.seed is None else request.seed + choice,
    )


def _encode(prompt: Any, model: Model, field: str) -> list[int]:
    if (characters := _characters(prompt)) > MAX_CHARACTERS_PER_TOKEN * model.context:
        raise _too_long(f"{characters} characters", model, field)
    try:
        ids = model.encode(prompt)
        ids = ids and model.engine.checked_ids(ids)
    except TensorliftError as error:
        raise ApiError(400, str(error), field) from error
    if not ids:
        raise ApiError(400, "the prompt is empty", field)
    if len(ids) >= model.context:
        raise _too_long(f"{len(ids)} tokens", model, field)
    return ids


def _characters(prompt: Any) -> int:
    if isinstance(prompt, str):
        return len(prompt)
    return sum(len(text or "") for message in prompt if isinstance(message, dict) for text in message.values())


def _too_long(size: str, model: Model, field: str) -> ApiError:
    message = f"this model's maximum context length is {model.context} tokens, reply included. The prompt has {size}"
    return ApiError(400, message, field, "context_length_exceeded")
