"""A server's models, and which of them a request means."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import PurePath

from tensorlift.encoding.encoder import Encoder
from tensorlift.model import Model
from tensorlift.runtime.loaded import share_threads
from tensorlift.server.dialects.body import Task
from tensorlift.server.errors import ApiError
from tensorlift.server.listed import Listed
from tensorlift.server.served import Served
from tensorlift.server.served_encoder import ServedEncoder
from tensorlift.server.settings import Settings

_KINDS = {"generate": "language model", "embed": "embedder", "rerank": "reranker"}


class Catalog:
    def __init__(self, models: Sequence[Listed]) -> None:
        self._models = models

    @classmethod
    def of(cls, models: Mapping[str, Model | Encoder], settings: Settings) -> "Catalog":
        """Moves them all to one team of threads. The settings' draft is for the first."""
        drafts = [settings.draft.engine] if isinstance(settings.draft, Model) else []
        share_threads([*(x.engine for x in models.values()), *drafts])
        listed: list[Listed] = []
        for name, model in models.items():
            own = settings._replace(name=name, draft=None if listed else settings.draft)
            others = [x.engine for other, x in models.items() if other != name]
            listed.append(ServedEncoder(model, own) if isinstance(model, Encoder) else Served(model, own, others))
        return cls(listed)

    def __iter__(self) -> Iterator[Listed]:
        return iter(self._models)

    def __len__(self) -> int:
        return len(self._models)

    def require(self, task: Task | None) -> None:
        """Without a model for it, a route is not there."""
        if task and all(x.task != task for x in self):
            message = f"this server has no {_KINDS[task]}. Add one to the models of `tensorlift serve`"
            raise ApiError(404, message, "model", "model_not_found")

    def find(self, name: str, task: Task | None = None) -> Listed:
        """With no name, the first that does the task."""
        self.require(task)
        able = [x for x in self if task in (None, x.task)]
        found = self._named(name) if name else able[0]
        if found not in able:
            message = f"the {_KINDS[found.task]} `{found.name}` cannot answer on this route. Use {_listing(able, 'or')}"
            raise ApiError(400, message, "model", "model_not_supported")
        return found

    def _named(self, name: str) -> Listed:
        found = [x for x in self if x.name == name] or [x for x in self if PurePath(x.name).name == name]
        if len(found) == 1:
            return found[0]
        if found:
            message = f"`{name}` could mean {_listing(found, 'or')}. Give the whole name"
        else:
            noun = "models" if len(self) > 1 else "model"
            message = f"this server has the {noun} {_listing(self._models, 'and')}, and not `{name}`"
        raise ApiError(404, message, "model", "model_not_found")


def _listing(models: Sequence[Listed], word: str) -> str:
    *names, last = (f"`{x.name}`" for x in models)
    return f"{', '.join(names)} {word} {last}" if names else last
