"""A language model as it is served: its defaults, its batch, and every check of a request that needs it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from tensorlift.decoding.decoder import Decoder
from tensorlift.decoding.options import Options
from tensorlift.decoding.request import Request
from tensorlift.decoding.scoring import Scorer
from tensorlift.errors import BadOptionError, PromptTooLongError, TensorliftError
from tensorlift.model import Model
from tensorlift.runtime.loaded import LoadedImage
from tensorlift.server.dialects.asking import Asking
from tensorlift.server.dialects.tokens import DetokenizeRequest, TokenizeRequest
from tensorlift.server.dialects.writer import Json, Writer
from tensorlift.server.errors import ApiError
from tensorlift.server.listed import Listed
from tensorlift.server.runner import Runner
from tensorlift.server.settings import MAX_PROMPT_LOGPROBS, Settings

_OPENAI_SAMPLING = {"temperature": 1.0}


class Served(Listed):
    runner: Runner

    def __init__(self, model: Model, settings: Settings, others: Sequence[LoadedImage] = ()) -> None:
        if model.tokenizer is None:
            raise TensorliftError(
                f"{settings.name} has no tokenizer files (such as tokenizer.json), so it cannot serve text"
            )
        self.model, self.tokenizer, self.runner = model, model.tokenizer, Runner(model, settings, others)
        super().__init__(settings.name, "generate", min(model.context, self.runner.budget.most_tokens))
        sampling = _OPENAI_SAMPLING | (model.checkpoint_sampling if settings.sampling == "checkpoint" else {})
        chosen = {"max_tokens": model.context, "decode": settings.decode, "generic_tools": settings.generic_tools}
        self._defaults: Json = {**chosen, **sampling, "draft": settings.draft}

    def token_ids(self, body: TokenizeRequest) -> list[int]:
        return self.prompt_ids(body) if body.messages else body.text_ids(self.tokenizer, self.model.context)

    def text(self, body: DetokenizeRequest) -> str:
        return self.tokenizer.decode(body.checked_ids(self.tokenizer.size))

    def prompt_ids(self, asking: Asking) -> list[int]:
        """Of a request with one prompt."""
        with self._refusing(asking):
            return self._requests(asking)[0].ids

    def writer(self, asking: Asking) -> Writer:
        """With a decoder for each choice. A prompt's k-th choice samples with the seed plus k."""
        decoders: list[Decoder] = []
        with self._refusing(asking):
            requests = self._requests(asking)
            if asking.scores_prompt:
                _check_logprobs(requests, asking.choices_per_prompt)
            for request in requests:
                room = self._reply_tokens(request, asking.prompt_field)
                for k in range(asking.choices_per_prompt):
                    scorer = Scorer(self.tokenizer, 1, request.options.logprobs or 0) if asking.scores_prompt else None
                    leader = decoders[-k] if k else None
                    decoder = request.decoder(
                        room=room, choice=len(decoders), seed_offset=k, leader=leader, scorer=scorer
                    )
                    decoders.append(decoder)
        return asking.writer(self.name, self.tokenizer, decoders)

    def _requests(self, asking: Asking) -> list[Request]:
        given = {name: value for name, value in asking.options().items() if value is not None}
        options = Options(**self._defaults | given)
        return [self.model.request(prompt, options) for prompt in asking.prompts()]

    def _reply_tokens(self, request: Request, field: str) -> int:
        """A reply ends when it fills the memory, as when it fills the context. Clients often send a generous limit."""
        budget, length, least = self.runner.budget, len(request.ids), min(request.options.max_tokens, 1)
        if length + least > self.model.context:
            raise PromptTooLongError(f"the prompt has {length} tokens")
        if length + least > budget.most_tokens:
            message = f"this request can never fit. {budget}. The prompt has {length}"
            raise ApiError(400, message, field, "context_length_exceeded")
        return budget.most_tokens - length

    @contextmanager
    def _refusing(self, asking: Asking) -> Iterator[None]:
        """Words an error with the request's own fields."""
        try:
            yield
        except ApiError:
            raise
        except BadOptionError as error:
            field = asking.field_of(error.option)
            raise ApiError(400, f"`{field}` {error.problem}", field) from error
        except PromptTooLongError as error:
            message = f"this model's maximum context length is {self.model.context} tokens, reply included: {error}"
            raise ApiError(400, message, asking.prompt_field, "context_length_exceeded") from error
        except TensorliftError as error:
            raise ApiError(400, str(error), asking.prompt_field) from error


def _check_logprobs(requests: list[Request], choices: int) -> None:
    """They come at the speed of a prefill, and are held until it ends."""
    count = choices * sum(len(x.ids) * (1 + (x.options.logprobs or 0)) for x in requests)
    if count > MAX_PROMPT_LOGPROBS:
        message = f"`echo` would give {count:,} logprobs, and a request may have {MAX_PROMPT_LOGPROBS:,}"
        raise ApiError(400, f"{message}: ask for fewer prompts or alternatives", "echo")
