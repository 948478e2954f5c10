"""What an operator chooses, and the limits that are fixed."""

from typing import NamedTuple

MAX_BODY_BYTES = 4 << 20
# Of one request to an encoder. LangChain sends 1,000 texts at a time, of up to 4,000 characters by default.
MAX_ENCODER_BODY_BYTES, MAX_ENCODED_TEXTS = 16 << 20, 10_000
# Of a query to a reranker: alone, and counted once for each document.
MAX_QUERY_CHARACTERS, MAX_REPEATED_QUERY_CHARACTERS = 100_000, 16_000_000
# A request to an encoder takes a further place in the queue for each so many bytes of its texts.
BYTES_PER_PLACE = 1 << 20
# A request of so few tokens waits for no larger one.
SMALL_REQUEST_TOKENS = 2048
# Of all bodies that have not yet arrived whole and been parsed. Past that, only small ones are read.
MAX_ARRIVING_BYTES, SMALL_BODY_BYTES = 128 << 20, 64 << 10
# Objects, arrays and keys, and their nesting. Both are above what the largest schema that is taken has.
MAX_BODY_PARTS, MAX_BODY_DEPTH = 200_000, 128
# Items of arrays and objects. A body of MAX_BODY_BYTES cannot have more.
MAX_BODY_ITEMS = 2_100_000
# Of one request with `echo`: its prompts' tokens, and the alternatives to each.
MAX_PROMPT_LOGPROBS = 1_000_000
MAX_CONNECTIONS = 1024
# The longest that a stream is silent. Proxies and clients give up on one after 30 to 60 seconds.
KEEP_ALIVE_SECONDS = 10.0
# For a request's head or body to arrive, and for a client that has stopped reading to start again.
PATIENCE_SECONDS = 60.0


class Settings(NamedTuple):
    name: str  # of a server's only model
    slots: int = 16
    queue: int = 64
    prefix_cache_mb: int = 1024
    drain_seconds: int = 60
    api_key: str | None = None
    memory_mb: int | None = None
    decode: str = "auto"
    sampling: str = "default"
    generic_tools: bool = False
    request_log: bool = True
    draft: object = None  # as in `Options`
