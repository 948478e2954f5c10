"""Keeps transformers' advice off stderr, and its exceptions from reaching the user as tracebacks."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from transformers.utils import logging

from tensorlift.errors import TensorliftError


@contextmanager
def quietly(failure: str) -> Iterator[None]:
    """Silence transformers for a block, and report whatever it raises as `failure: cause`."""
    verbosity = logging.get_verbosity()
    logging.set_verbosity(logging.CRITICAL)
    hook = logging.set_tqdm_hook(lambda bar, args, kwargs: bar(*args, **{**kwargs, "disable": True}))
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except TensorliftError:
        raise
    except Exception as error:  # A bad value in a config can surface as any exception at all.
        cause = f"it does not know {error}" if isinstance(error, KeyError) else " ".join(str(error).split())
        raise TensorliftError(f"{failure}: {cause or type(error).__name__}") from error
    finally:
        logging.set_tqdm_hook(hook)
        logging.set_verbosity(verbosity)
