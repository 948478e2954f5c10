"""From a request to its decoders, with every check that needs the model."""

from msgspec import convert, structs

from tensorlift.decoding.budget import Budget
from tensorlift.decoding.decoder import Decoder, Reply
from tensorlift.decoding.sampling import Sampler, Sampling
from tensorlift.decoding.transcript import Transcript
from tensorlift.errors import PromptTooLongError, TensorliftError
from tensorlift.model import Model, Prompt
from tensorlift.server.errors import ApiError
from tensorlift.server.requests import CompletionRequest


def decoders_of(request: CompletionRequest, model: Model, budget: Budget, decode: str) -> list[Decoder]:
    """`n` for each prompt. The k-th of them samples with the seed plus k."""
    stop = [text for text in ([request.stop] if isinstance(request.stop, str) else request.stop) if text]
    stop_ids = frozenset() if request.ignore_eos else model.stop_ids
    stop += () if request.ignore_eos else model.stop_strings
    sampling, alternatives = convert(request, Sampling, from_attributes=True), request.alternatives
    decoders: list[Decoder] = []
    for prompt in request.prompts:
        ids = _encode(prompt, model, request.prompt_field)
        tokens = _reply_tokens(request, len(ids), budget)
        for choice in range(request.n):
            seed = None if request.seed is None else request.seed + choice
            sampler = Sampler(structs.replace(sampling, seed=seed), model.engine.draw_rows, model.suppress_tokens)
            transcript = Transcript(model.tokenizer, ids[-1], tokens, stop, stop_ids, alternatives, len(decoders))
            leader = decoders[-choice] if choice else None
            decoders.append(model.modes.decoder(Reply(model.sequence(), ids, sampler, transcript, leader), decode))
    return decoders


def _encode(prompt: Prompt, model: Model, field: str) -> list[int]:
    try:
        if len(ids := model.prompt_ids(prompt)) == model.context:
            raise PromptTooLongError(f"the prompt has {len(ids)} tokens")
        model.engine.check_start(ids := model.engine.checked_ids(ids))
        return ids
    except PromptTooLongError as error:
        message = f"this model's maximum context length is {model.context} tokens, reply included: {error}"
        raise ApiError(400, message, field, "context_length_exceeded") from error
    except TensorliftError as error:
        raise ApiError(400, str(error), field) from error


def _reply_tokens(request: CompletionRequest, prompt_tokens: int, budget: Budget) -> int:
    """A reply ends when it fills the memory, as when it fills the context. Clients often send a generous limit."""
    if (room := budget.most_tokens - prompt_tokens) <= 0:
        message = f"this request can never fit. {budget}. The prompt has {prompt_tokens}"
        raise ApiError(400, message, request.prompt_field, "context_length_exceeded")
    return min(request.max_tokens or room, room)
