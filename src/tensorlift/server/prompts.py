"""From a request to its decoders, with every check that needs the model."""

from msgspec import convert, structs

from tensorlift.decoding.budget import Budget
from tensorlift.decoding.decoder import Decoder
from tensorlift.decoding.options import Options
from tensorlift.decoding.request import Request
from tensorlift.decoding.sampling import Sampling
from tensorlift.errors import PromptTooLongError, TensorliftError
from tensorlift.model import Model, Prompt
from tensorlift.server.errors import ApiError
from tensorlift.server.requests import CompletionRequest


def decoders_of(request: CompletionRequest, model: Model, budget: Budget, decode: str) -> list[Decoder]:
    """`n` for each prompt. The k-th of them samples with the seed plus k."""
    options = Options(
        max_tokens=request.max_tokens or model.context,
        stop=[text for text in ([request.stop] if isinstance(request.stop, str) else request.stop) if text],
        ignore_eos=request.ignore_eos,
        logprobs=request.alternatives,
        decode=decode,
        **structs.asdict(convert(request, Sampling, from_attributes=True)),
    )
    decoders: list[Decoder] = []
    for prompt in request.prompts:
        checked = _checked(prompt, options, model, request.prompt_field)
        room = _reply_tokens(request, len(checked.ids), budget)
        for choice in range(request.n):
            leader = decoders[-choice] if choice else None
            decoders.append(checked.decoder(room=room, choice=len(decoders), seed_offset=choice, leader=leader))
    return decoders


def _checked(prompt: Prompt, options: Options, model: Model, field: str) -> Request:
    try:
        if len((checked := model.request(prompt, options)).ids) == model.context:
            raise PromptTooLongError(f"the prompt has {len(checked.ids)} tokens")
        return checked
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
    return room
