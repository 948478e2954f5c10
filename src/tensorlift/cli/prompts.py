"""The prompt of `run`, from its argument, its files and stdin, and the files that flags name."""

import io
import os
import stat
import sys
from contextlib import nullcontext, suppress
from typing import Any

import msgspec

from tensorlift.errors import BadValueError, reporting

# Many times what the longest context holds.
MAX_PROMPT_BYTES = 16 << 20
STDIN = "-"


def whole_prompt(argument: str | None, files: list[str]) -> str | None:
    """None in a terminal with nothing to go on, where `run` is a chat."""
    if argument is None and not files:
        if sys.stdin is None:
            raise BadValueError("there is no prompt, and stdin is closed")
        if sys.stdin.isatty():
            return None
        files = [STDIN]
    # Reading it unasked would swallow the input of a shell loop around the command.
    if STDIN not in files and "/dev/stdin" not in files and _stdin_has_input():
        print("warning: the input on stdin is ignored. Add --file - to read it.", file=sys.stderr)
    if argument is not None and not argument.strip():
        raise BadValueError("the prompt is empty")
    return "\n\n".join([*filter(None, [argument]), *map(read_text, files)])


def _stdin_has_input() -> bool:
    with suppress(AttributeError, OSError):  # It may be closed, or not be a file of the system's.
        status = os.fstat(sys.stdin.fileno())
        is_pipe = stat.S_ISFIFO(status.st_mode) or stat.S_ISSOCK(status.st_mode)
        return is_pipe or (stat.S_ISREG(status.st_mode) and status.st_size > 0)
    return False


def read_text(path: str) -> str:
    name = "the prompt on stdin" if path == STDIN else path
    if path == STDIN and sys.stdin is None:
        raise BadValueError("stdin is closed")
    with nullcontext(sys.stdin.buffer) if path == STDIN else open(path, "rb") as file:
        data = file.read(MAX_PROMPT_BYTES + 1)
    if len(data) > MAX_PROMPT_BYTES:
        raise BadValueError(f"{name} is longer than {MAX_PROMPT_BYTES >> 20} MiB")
    with reporting(f"{name} is not UTF-8", UnicodeDecodeError, kind=BadValueError):
        text = io.TextIOWrapper(io.BytesIO(data), "utf-8-sig").read().rstrip("\n")
    if "\0" in text:
        raise BadValueError(f"{name} is not UTF-8 text: it holds zero bytes, as UTF-16 does")
    if not text.strip():
        raise BadValueError(f"{name} is empty")
    return text


def parsed_json(text: str | bytes, name: str) -> Any:
    with reporting(f"{name} is not JSON", ValueError, RecursionError, kind=BadValueError):
        return msgspec.json.decode(text)
