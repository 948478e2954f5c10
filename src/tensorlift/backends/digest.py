"""Identifies the code that produces something, for the caches that keep it."""

import hashlib
import re
from functools import cache
from pathlib import Path

_IMPORT = re.compile(r"from (tensorlift[\w.]*) import (\([^)]*\)|.*)")


def digest(*values: object) -> str:
    return hashlib.sha256(repr(values).encode()).hexdigest()


@cache
def source_digest(roots: tuple[str, ...] = ("backends",)) -> str:
    return digest([(name, hashlib.sha256(_sources()[name].encode()).digest()) for name in modules_behind(roots)])


def modules_behind(roots: tuple[str, ...]) -> list[str]:
    """These modules or packages, and all of ours that they may import. Nothing is imported to find that out."""
    sources, prefixes, found = _sources(), tuple(f"tensorlift.{root}." for root in roots), set()
    pending = [name for name in sources if f"{name}.".startswith(prefixes)]
    while pending:
        # The top package only gathers the public names.
        if (name := pending.pop()) in sources and name not in found and name != "tensorlift":
            found.add(name)
            pending.append(name.rpartition(".")[0])
            for module, members in _IMPORT.findall(sources[name]):
                pending += [module, *(f"{module}.{member}" for member in re.findall(r"\w+", members))]
    return sorted(found)


@cache
def _sources() -> dict[str, str]:
    package = Path(__file__).parents[1]
    paths = {".".join(path.relative_to(package.parent).with_suffix("").parts): path for path in package.rglob("*.py")}
    return {name.removesuffix(".__init__"): path.read_text(encoding="utf-8") for name, path in paths.items()}
