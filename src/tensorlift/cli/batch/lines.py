"""The input of a batch, read a line at a time."""

import codecs
import hashlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from tensorlift.cli.prompts import MAX_PROMPT_BYTES, parsed_json
from tensorlift.errors import BadValueError, TensorliftError, reporting

_WIDE_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)


class Line(NamedTuple):
    place: int  # of its row: from 0, without the blank lines
    number: int  # as an editor shows it
    data: bytes | None  # None if it is too long

    def fields(self) -> dict[str, Any]:
        if self.data is None:
            raise BadValueError(f"the line is longer than {MAX_PROMPT_BYTES >> 20} MiB")
        with reporting("the line is not UTF-8", UnicodeDecodeError, kind=BadValueError):
            text = self.data.decode()
        if not isinstance(fields := parsed_json(text, "the line"), dict):
            raise BadValueError('the line must be one JSON object, such as {"prompt": "Hello"}')
        # A table that is saved as JSON Lines has null in its empty cells.
        return {name: value for name, value in fields.items() if value is not None}


class Lines:
    """The lines that are not blank. They are read once for their `count` and `digest`, and again by each iteration."""

    def __init__(self, path: Path) -> None:
        if path.exists() and not path.is_file():
            raise BadValueError(f"{path} is not a regular file. A batch reads its input twice, so save it as one")
        with path.open("rb") as file:
            start = file.read(4)
        if start.startswith(_WIDE_MARKS) or b"\0" in start:
            raise BadValueError(f"{path} is UTF-16 or not text. Save it as UTF-8")
        # Latin-1 keeps each byte, so that bad UTF-8 spoils only its own line.
        self._path, self._file = path, path.open(encoding="latin-1")
        self._stamp = self._stamp_now()
        self.count, contents = 0, hashlib.sha256()
        first = last = None
        for line in self:
            self.count += 1
            first, last = first or line.data, line.data
            contents.update(b"%d %b\n" % (line.number, line.data or b""))
        self.digest = contents.hexdigest()
        if (first, last) in ((b"[", b"]"), (b"{", b"}")):
            self.close()
            raise BadValueError(f"{path} is one JSON document. Save it as JSON Lines, with a whole object on each line")

    def close(self) -> None:
        self._file.close()

    def __iter__(self) -> Iterator[Line]:
        self._file.seek(0)
        place = 0
        for number, text in enumerate(iter(self._next, ""), 1):
            if len(text) > MAX_PROMPT_BYTES and not text.endswith("\n"):
                while text and not text.endswith("\n"):
                    text = self._next()
                data = None
            # Files that were joined have a byte-order mark on later lines too.
            elif not (data := text.encode("latin-1").removeprefix(codecs.BOM_UTF8).strip()):
                continue
            yield Line(place, number, data)
            place += 1

    def _next(self) -> str:
        text = self._file.readline(MAX_PROMPT_BYTES + 1)
        if self._stamp_now() != self._stamp:
            raise TensorliftError(f"{self._path} changed while the batch was reading it")
        return text

    def _stamp_now(self) -> tuple[int, int]:
        status = os.fstat(self._file.fileno())
        return status.st_size, status.st_mtime_ns
