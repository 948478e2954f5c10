"""Which of a folder's or a hub repository's files define a model."""

import json
import os
import re
from collections.abc import Collection, Sequence
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Annotated, TypeVar

import msgspec

from tensorlift.errors import TensorliftError, reporting

CONFIG = "config.json"
MODELOPT_CONFIG = "hf_quant_config.json"
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
TEMPLATES = "additional_chat_templates"
_CONFIG_OR_TOKENIZER = re.compile(
    rf"""(generation_|processor_|hf_quant_)?config\.json
    | (tokenizer[^/]*|special_tokens_map|added_tokens|tekken|emoji)\.json
    | [^/]*vocab[^/]*\.(json|txt) | merges\.txt | [^/]+\.(model(\.v\d+)?|spm|tiktoken)
    | chat_template\.(jinja|json) | {TEMPLATES}/[^/]+\.jinja""",
    re.VERBOSE,
)
# sentence-transformers' list of modules, its settings for them all, and the names that the first one's have had.
MODULES, PIPELINE_CONFIG = "modules.json", "config_sentence_transformers.json"
TRANSFORMER_CONFIGS = tuple(
    f"sentence_{x}_config.json"
    for x in ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
)
EXPORT = "tensorlift.json"
EXPORT_PROGRAM = "program.json"
_EXPORT_SHARD = re.compile(r"weights-\d{5}\.safetensors")
GGUF_SUFFIX, GGUF_MAGIC = ".gguf", b"GGUF"
_GGUF_PART = re.compile(r"(?P<stem>.*)-(?P<number>\d{5})-of-(?P<count>\d{5})\.gguf", re.DOTALL)
_MOST_LISTED = 40
_PICKLE_SUFFIXES = (".bin", ".pt", ".pth", ".ckpt", ".pkl")

T = TypeVar("T")


class _Index(msgspec.Struct):
    weight_map: dict[str, str]


class Module(msgspec.Struct, frozen=True):
    """One of sentence-transformers' steps from a text to its result, with the subfolder of its files."""

    type: str
    path: str

    @property
    def kind(self) -> str | None:
        """The class, if it is that library's own. Its releases keep one class under different paths."""
        return self.type.rpartition(".")[2] if self.type.startswith("sentence_transformers.") else None

    @property
    def prefix(self) -> str:
        return "".join(f"{part}/" for part in PurePosixPath(self.path).parts)


def read_document(path: Path, kind: type[T], is_optional: bool = False) -> T:
    """A JSON file. An optional one that is absent has no fields."""
    if is_optional and not path.exists():
        return converted(path, {}, kind)
    if not path.is_file():
        raise TensorliftError(f"{path} is missing. Download or copy the checkpoint again.")
    with (
        reporting(f"Cannot read {path}", OSError),
        reporting(f"{path} is truncated or damaged", ValueError, RecursionError),
    ):
        fields = json.loads(path.read_bytes())
    return converted(path, fields, kind)


def converted(path: Path, fields: object, kind: type[T]) -> T:
    with reporting(f"{path} is invalid", msgspec.ValidationError):
        return msgspec.convert(fields, kind)


def read_modules(folder: Path) -> list[Module]:
    """There are none in a plain checkpoint."""
    if not (path := folder / MODULES).is_file() or (folder / EXPORT).is_file():
        return []
    modules: list[Module] = read_document(path, Annotated[list[Module], msgspec.Meta(min_length=1)])  # type: ignore[arg-type]
    for module in modules:
        if (given := PureWindowsPath(module.path)).anchor or ".." in given.parts or "\0" in module.path:
            raise TensorliftError(f"{path} names {module.path!r:.200}, which is not a subfolder.")
    return modules


def unknown_module(model: str, module: Module) -> TensorliftError:
    return TensorliftError(
        f"{model} has the module {module.type!r:.200}, which tensorlift cannot run. It runs a Transformer that is "
        "followed by sentence-transformers' Pooling, Dense, LayerNorm, Dropout and Normalize."
    )


def trunk_prefix(modules: Sequence[Module]) -> str:
    """Early releases of sentence-transformers kept the transformers checkpoint in a subfolder."""
    return modules[0].prefix if modules else ""


def text_files(present: Collection[str]) -> list[str]:
    return sorted(filter(_CONFIG_OR_TOKENIZER.fullmatch, present))


def code_files(present: Collection[str]) -> list[str]:
    """transformers imports a checkpoint's code only from beside its config."""
    return sorted(name for name in present if name.endswith(".py") and "/" not in name)


def small_files(
    model: str, present: Collection[str], with_code: bool = False, modules: Sequence[Module] = ()
) -> list[str]:
    """The config, tokenizer, template, index and later modules among a checkpoint's files.

    Raises unless it is one we can read.
    """
    trunk = trunk_prefix(modules)
    if modules and modules[0].kind != "Transformer" and trunk + CONFIG not in present:
        raise unknown_module(model, modules[0])
    later = [x.prefix + name for x in modules[1:] if x.prefix != trunk for name in (CONFIG, WEIGHTS)]
    optional = [MODULES, PIPELINE_CONFIG, *(trunk + x for x in TRANSFORMER_CONFIGS), *later] if modules else []
    own = _small_files(model, _under(trunk, present), with_code)
    return [trunk + name for name in own] + [name for name in optional if name in present]


def _under(prefix: str, names: Collection[str]) -> list[str]:
    return [name.removeprefix(prefix) for name in names if name.startswith(prefix)]


def _small_files(model: str, present: Collection[str], with_code: bool) -> list[str]:
    if EXPORT in present:
        return [name for name in (EXPORT, EXPORT_PROGRAM, "tokenizer.json") if name in present]
    has_safetensors = CONFIG in present and any(name.endswith(".safetensors") for name in present)
    if not has_safetensors and (ggufs := gguf_models(present)):
        example = os.path.join(model, ggufs[0]) if os.path.isdir(model) else f"{model}:{ggufs[0]}"
        raise TensorliftError(f"{model} has only GGUF files. Name one, as in {example}. It has {joined(ggufs)}.")
    if CONFIG not in present and EXPORT_PROGRAM in present:
        raise TensorliftError(f"{model} is an export, but its {EXPORT} is missing. Copy the whole folder again.")
    if CONFIG not in present:
        raise TensorliftError(f"{model} has no {CONFIG}, so it is not a transformers checkpoint.")
    names = text_files(present) + (code_files(present) if with_code else [])
    if WEIGHTS in present:
        return names
    if INDEX in present:
        return [*names, INDEX]
    if any(re.fullmatch(r"model.*-of-\d+\.safetensors", name) for name in present):
        raise TensorliftError(f"{model} has shards, but their index {INDEX} is missing.")
    if pickles := sorted(name for name in present if name.endswith(_PICKLE_SUFFIXES) and "training_args" not in name):
        raise TensorliftError(
            f"{model} has only pickled weights ({pickles[0]}), which can run code when loaded. "
            "Convert them to safetensors."
        )
    raise TensorliftError(f"{model} has no weights: {WEIGHTS} is missing.")


def is_gguf(path: str) -> bool:
    """Ollama's files have no suffix."""
    if not os.path.isfile(path):
        return False
    with reporting(f"Cannot read {path}", OSError), open(path, "rb") as file:
        return path.endswith(GGUF_SUFFIX) or file.read(len(GGUF_MAGIC)) == GGUF_MAGIC


def gguf_parts(name: str) -> list[str]:
    """The files of a model, given any one of them. llama.cpp numbers the parts of a split model in their names."""
    if not (part := _GGUF_PART.fullmatch(name)) or not 1 <= int(part["number"]) <= int(part["count"]):
        return [name]
    return [f"{part['stem']}-{n:05}-of-{part['count']}{GGUF_SUFFIX}" for n in range(1, int(part["count"]) + 1)]


def gguf_models(present: Collection[str]) -> list[str]:
    """A split model goes by its first part."""
    later = {name for name in present if (part := _GGUF_PART.fullmatch(name)) and int(part["number"]) > 1}
    return sorted(name for name in present if name.endswith(GGUF_SUFFIX) and name not in later)


def joined(names: list[str]) -> str:
    more = len(names) - _MOST_LISTED
    return ", ".join(names[:_MOST_LISTED]) + (f" and {more} more" if more > 0 else "")


def weight_files(folder: Path, listed: Collection[str] = (), modules: Sequence[Module] = ()) -> list[str]:
    """`listed` stands for the folder's own files, where some are yet to be downloaded."""
    if trunk := trunk_prefix(modules):
        return [trunk + name for name in weight_files(folder / trunk, _under(trunk, listed))]
    present = listed or os.listdir(folder)
    if EXPORT in present:
        return sorted(filter(_EXPORT_SHARD.fullmatch, present))
    # As in transformers, a single file wins over an index beside it.
    if WEIGHTS in present or INDEX not in present:
        return [WEIGHTS]
    with reporting(f"{folder / INDEX} is truncated or damaged", ValueError):
        shards = sorted(set(msgspec.convert(json.loads((folder / INDEX).read_bytes()), _Index).weight_map.values()))
    for shard in shards:
        if not shard.endswith(".safetensors") or Path(shard).is_absolute() or ".." in Path(shard).parts:
            raise TensorliftError(f"{folder / INDEX} names {shard}, which is not a safetensors file in its folder.")
    return shards
