"""The metadata of a file's architecture, with a record of which keys have been read."""

from typing import Any

from tensorlift.errors import TensorliftError
from tensorlift.frontend.gguf.header import Header


class Keys:
    """By their names after the architecture's, such as `rope.freq_base`."""

    def __init__(self, header: Header) -> None:
        self.path, self._prefix = header.path, f"{header.architecture}."
        own = {key: x for key, x in header.metadata.items() if key.startswith(self._prefix)}
        self.values: dict[str, Any] = {key.removeprefix(self._prefix): x for key, x in own.items()}
        self._unread = set(self.values)

    def peek(self, key: str) -> Any:
        return self.values.get(key)

    def take(self, key: str, default: Any = None) -> Any:
        self._unread.discard(key)
        return self.values.get(key, default)

    def watched(self, others: dict[str, Any]) -> dict[str, Any]:
        """The keys under their whole names, beside `others`. Looking one up takes it."""
        take, prefix = self.take, self._prefix

        class Watched(dict[str, Any]):
            def __getitem__(self, key: str) -> Any:
                take(key.removeprefix(prefix))
                return super().__getitem__(key)

            def get(self, key: str, default: Any = None) -> Any:
                take(key.removeprefix(prefix))
                return super().get(key, default)

        return Watched(others | {prefix + key: x for key, x in self.values.items()})

    def refuse_unread(self) -> None:
        if self._unread:
            raise self.refusal(min(self._unread))

    def refusal(self, key: str, cause: str = "") -> TensorliftError:
        cause = cause or "which transformers' GGUF loader would ignore. Use the safetensors checkpoint"
        return TensorliftError(f"{self.path} sets {self._prefix}{key:.100} to {self.peek(key)!r:.100}, {cause}.")
