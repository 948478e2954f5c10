"""Identifies the code that generates kernels, for the caches that keep them."""

import hashlib
from functools import cache
from pathlib import Path


@cache
def source_digest() -> str:
    package = Path(__file__).parents[1]
    digest = hashlib.sha256()
    for path in sorted(package.rglob("*.py")):
        digest.update(path.relative_to(package).as_posix().encode() + hashlib.sha256(path.read_bytes()).digest())
    return digest.hexdigest()
