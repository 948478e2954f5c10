"""A checkpoint's own Python code. Nothing here is reached unless the user trusts it."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.utils.weak import WeakIdKeyDictionary
from transformers.dynamic_module_utils import get_class_from_dynamic_module
from transformers.utils import TRANSFORMERS_DYNAMIC_MODULE_NAME

from tensorlift.checkpoint.files import CONFIG
from tensorlift.errors import TensorliftError


def own_class(folder: Path, auto_map: dict[str, str] | None, auto_name: str) -> Any:
    """Imports the class that the config names in place of an auto class's. None if it names none.

    The auto classes themselves would register it, and a later load that trusts nothing would then find it.
    """
    if (reference := (auto_map or {}).get(auto_name)) is None:
        return None
    repository, _, local = reference.rpartition("--")
    if repository:
        raise TensorliftError(
            f"{folder} takes its code from {repository}, which could change without the cache noticing. Copy that "
            f"repository's .py files beside {CONFIG}, and remove '{repository}--' from its auto_map."
        )
    module = local.partition(".")[0]
    if Path(module).name != module or not (folder / f"{module}.py").is_file():
        raise TensorliftError(f"{folder / CONFIG} names {reference} in its auto_map, but no {module}.py is beside it.")
    return get_class_from_dynamic_module(local, str(folder), local_files_only=True)


def is_own(kind: type) -> bool:
    return kind.__module__.partition(".")[0] == TRANSFORMERS_DYNAMIC_MODULE_NAME


@contextmanager
def parameters_on_meta() -> Iterator[None]:
    """Buffers stay real. transformers' classes can compute theirs again later, but other code has only `__init__`."""
    builder = threading.get_ident()

    def on_meta(module: torch.nn.Module, name: str, parameter: torch.nn.Parameter) -> torch.nn.Parameter | None:
        if parameter.is_meta or threading.get_ident() != builder:
            return None
        return moved.setdefault(parameter, torch.nn.Parameter(parameter.to("meta"), parameter.requires_grad))

    moved: Any = WeakIdKeyDictionary()  # One parameter may be given to several modules.
    with register_module_parameter_registration_hook(on_meta):  # type: ignore[arg-type]
        yield
