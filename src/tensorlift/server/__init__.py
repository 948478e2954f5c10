"""The OpenAI-compatible HTTP API. Only `app`, `answer`, `gate`, `listener` and `metrics` need the serve extra."""
