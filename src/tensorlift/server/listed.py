"""What a server knows of each of its models, whichever its kind."""

import time

from tensorlift.server.dialects.body import Task
from tensorlift.server.dialects.tokens import DetokenizeRequest, TokenizeRequest
from tensorlift.server.dialects.writer import Json
from tensorlift.server.worker import Worker


class Listed:
    runner: Worker

    def __init__(self, name: str, task: Task, context: int) -> None:
        self.name, self.task, self.context = name, task, context
        self._created = int(time.time())

    @property
    def card(self) -> Json:
        """With the context under the names that vLLM, OpenRouter and Anthropic give it."""
        lengths = dict.fromkeys(("max_model_len", "context_length", "max_input_tokens"), self.context)
        card = {"id": self.name, "object": "model", "created": self._created, "owned_by": "tensorlift"}
        return card | lengths | {"task": self.task}

    def token_ids(self, body: TokenizeRequest) -> list[int]:
        raise NotImplementedError

    def text(self, body: DetokenizeRequest) -> str:
        raise NotImplementedError
