"""What happens before and after an encoder's transformers model, as sentence-transformers reads it from the files."""

import re
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

import msgspec
from msgspec import Meta, Struct

from tensorlift.checkpoint import files
from tensorlift.checkpoint.encoder import Activation, EncoderSettings, Task
from tensorlift.checkpoint.files import CONFIG, EXPORT, MODULES, PIPELINE_CONFIG, WEIGHTS, Module, read_document
from tensorlift.errors import TensorliftError

# The values that modules hand on, by their names in the modules' configs.
TOKENS, SENTENCE, SCORES = "token_embeddings", "sentence_embedding", "scores"

Mode = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
# What is on top of the transformers model: nothing, or a classifier of texts or of tokens.
Head = Literal["none", "sequence", "token"]
_Size = Annotated[int, Meta(ge=1, le=1 << 24)]

# Older configs have a switch for each mode, and their results are joined in this order.
_MODE_SWITCHES = ("cls_token", "max_tokens", "mean_tokens", "mean_sqrt_len_tokens", "weightedmean_tokens", "lasttoken")
_HEADS: dict[str, Head] = {"ForSequenceClassification": "sequence", "ForTokenClassification": "token"}
# For each task of a Transformer module: its head, the model's output, and the name under which that is handed on.
_TASKS: dict[str, tuple[Head, str, str]] = {
    "feature-extraction": ("none", "last_hidden_state", TOKENS),
    "sequence-classification": ("sequence", "logits", SCORES),
}
# Arguments for transformers that choose how to load or pad, and leave a text's result as it is.
_HARMLESS = {"trust_remote_code", "safe_serialization", "use_safetensors", "add_pooling_layer", "attn_implementation"}
_HARMLESS |= {"dtype", "torch_dtype", "use_cache", "use_fast", "padding", "padding_side", "pad_to_multiple_of"}


class Pooling(Struct, frozen=True):
    modes: Annotated[tuple[Mode, ...], Meta(min_length=1)]
    include_prompt: bool = True


class Dense(Struct, frozen=True):
    path: str
    in_features: _Size
    out_features: _Size
    bias: bool = True
    activation_function: str = "torch.nn.Tanh"
    use_residual: bool = False
    module_input_name: str = SENTENCE
    module_output_name: str | None = None


class LayerNorm(Struct, frozen=True):
    path: str
    dimension: _Size


class Normalize(Struct, frozen=True):
    module_input_name: str = SENTENCE
    module_output_name: str | None = None


Stage = Pooling | Dense | LayerNorm | Normalize
_STAGES: dict[str, Any] = {kind.__name__: kind for kind in get_args(Stage)} | {"Dropout": None}


class Pipeline(Struct, frozen=True, kw_only=True):
    trunk: Path  # the folder of the transformers model
    head: Head
    output: str = "logits"  # of that model
    output_as: str = SCORES
    stages: tuple[Stage, ...] = ()
    truncate_dim: int | None = None
    max_length: int | None = None  # None leaves it to the tokenizer and the config
    lowers_case: bool = False
    uses_template: bool = True  # if the tokenizer has a chat template
    settings: EncoderSettings


class _ModelConfig(Struct):
    model_type: object = None
    architectures: list[str] | None = None
    auto_map: dict[str, Any] = {}
    is_decoder: object = False
    is_causal: object = True
    id2label: dict[str, object] | None = None
    num_labels: int = 2
    sentence_transformers: dict[str, Any] = {}
    sbert_ce_default_activation_function: str | None = None

    @property
    def architecture(self) -> str:
        return (self.architectures or [""])[0]

    @property
    def head(self) -> Head:
        return next((head for suffix, head in _HEADS.items() if self.architecture.endswith(suffix)), "none")


class _PipelineConfig(Struct):
    model_type: str = "SentenceTransformer"
    prompts: dict[str, str | None] = {}
    default_prompt_name: str | None = None
    truncate_dim: _Size | None = None
    activation_fn: str | None = None


class _Modality(Struct):
    method: str
    method_output_name: object


class _TransformerConfig(Struct):
    transformer_task: str = "feature-extraction"
    max_seq_length: _Size | None = None
    do_lower_case: bool = False
    modality_config: dict[str, _Modality] | None = None
    module_output_name: str | None = None
    processing_kwargs: dict[str, dict[str, Any]] | None = None
    tokenizer_name_or_path: str | None = None


def holds_encoder(folder: Path) -> bool:
    """Whether the files were published to embed, rerank or classify. It needs no weights."""
    if (folder / EXPORT).is_file():
        return "encoder" in read_document(folder / EXPORT, dict)
    modules = files.read_modules(folder)
    if any(x.kind == "Pooling" for x in modules):
        return True
    config = read_document(folder / CONFIG, _ModelConfig, is_optional=bool(modules))
    if modules:  # A reranker that reads the logits of "yes" and "no" is a language model.
        return not config.architecture.endswith(("ForCausalLM", "HeadModel"))
    if config.head != "none":
        return True
    can_generate = "AutoModelForCausalLM" in config.auto_map or (folder / "generation_config.json").is_file()
    is_headless = config.architecture.endswith(("Model", "ForMaskedLM", "ForPreTraining"))
    if can_generate or config.is_decoder or not is_headless or config.architecture.endswith("HeadModel"):
        return False
    # A language model whose head is tied may have been saved from its bare class, such as GPT2Model.
    return "AutoModel" in config.auto_map or not config.is_causal or str(config.model_type) not in causal_types()


def causal_types() -> set[str]:
    """Those for which transformers has a causal language model and no masked one. An import would load torch."""
    package = find_spec("transformers")
    path = Path(package.origin).parent / "models/auto/modeling_auto.py" if package and package.origin else None
    source = path.read_text(encoding="utf-8") if path and path.is_file() else ""
    tables = dict(re.findall(r"^MODEL_FOR_(CAUSAL|MASKED)_LM_MAPPING_NAMES = (.*?)^\)", source, re.M | re.S))
    causal, masked = (set(re.findall(r'\(\s*"([^"]+)",', tables.get(x, ""))) for x in ("CAUSAL", "MASKED"))
    return causal - masked


def read_pipeline(folder: Path) -> Pipeline:
    if (folder / MODULES).is_file():
        return _from_modules(folder, files.read_modules(folder))
    config = read_document(folder / CONFIG, _ModelConfig)
    if config.head == "none":
        is_causal = config.architecture.endswith("ForCausalLM") and config.is_causal
        return Pipeline(
            trunk=folder,
            head="none",
            output="last_hidden_state",
            output_as=TOKENS,
            stages=(Pooling(("lasttoken" if is_causal else "mean",)),),
            settings=_settings(folder, "embed", _PipelineConfig(), config),
        )
    task: Task = "tag" if config.head == "token" else "classify"
    settings = _settings(folder, task, _PipelineConfig(), config)
    return Pipeline(trunk=folder, head=config.head, uses_template=task != "tag", settings=settings)


def _from_modules(folder: Path, modules: list[Module]) -> Pipeline:
    first, *later = modules
    whole = read_document(folder / PIPELINE_CONFIG, _PipelineConfig, is_optional=True)
    if whole.model_type not in ("SentenceTransformer", "CrossEncoder"):
        raise TensorliftError(f"{folder} holds a {whole.model_type!r:.80}, which tensorlift cannot run.")
    if first.kind != "Transformer":
        raise files.unknown_module(str(folder), first)
    stages = tuple(filter(None, (_stage(folder, module) for module in later)))
    trunk = folder / first.path
    path = next((trunk / x for x in files.TRANSFORMER_CONFIGS if (trunk / x).is_file()), trunk / "absent")
    own = read_document(path, _TransformerConfig, is_optional=True)
    if own.transformer_task not in _TASKS:
        raise TensorliftError(
            f"{path} has the task {own.transformer_task!r:.80}. tensorlift runs {' and '.join(_TASKS)}."
        )
    head, output, output_as = _TASKS[own.transformer_task]
    modalities = own.modality_config or {"text": _Modality("forward", output)}
    text = modalities.get("message") or modalities.get("text")
    if text is None or text.method != "forward" or not isinstance(text.method_output_name, str):
        raise TensorliftError(f"{path} has a modality_config that takes no output of `forward` for text.")
    task: Task = "embed" if whole.model_type == "SentenceTransformer" else "classify"
    settings = _settings(folder, task, whole, read_document(trunk / CONFIG, _ModelConfig))
    max_length, template_args = _arguments(path, own)
    pools_prompt = all(x.include_prompt for x in stages if isinstance(x, Pooling))
    return Pipeline(
        trunk=trunk,
        head=head,
        output=text.method_output_name,
        output_as=own.module_output_name or output_as,
        stages=stages,
        truncate_dim=whole.truncate_dim if task == "embed" else None,
        max_length=max_length,
        lowers_case=own.do_lower_case,
        uses_template="message" in modalities,
        settings=msgspec.structs.replace(settings, pools_prompt=pools_prompt, template_args=template_args),
    )


def _stage(folder: Path, module: Module) -> Stage | None:
    if module.kind not in _STAGES:
        raise files.unknown_module(str(folder), module)
    if (kind := _STAGES[module.kind]) is None:
        return None
    path = folder / module.path / CONFIG
    fields = read_document(path, dict, is_optional=kind is Normalize)
    if kind is Pooling:
        switched = zip(_MODE_SWITCHES, get_args(Mode), strict=True)
        modes = fields.get("pooling_mode", [mode for x, mode in switched if fields.get(f"pooling_mode_{x}")] or "mean")
        fields["modes"] = [modes] if isinstance(modes, str) else modes
    if kind in (Dense, LayerNorm) and not (path.parent / WEIGHTS).is_file():
        raise TensorliftError(
            f"{path.parent} has no {WEIGHTS}. tensorlift reads no pickled weights, which can run code when loaded. "
            "Load the model in sentence-transformers and save it again."
        )
    return files.converted(path, fields | {"path": module.path}, kind)


def _arguments(path: Path, own: _TransformerConfig) -> tuple[int | None, dict[str, Any]]:
    """The maximum length and the chat template's arguments. Any other that could change a result is refused."""
    fields = read_document(path, dict, is_optional=True)
    groups = {name: x for name, x in fields.items() if name.endswith(("_args", "_kwargs")) and isinstance(x, dict)}
    groups |= groups.pop("processing_kwargs", {})
    template_args = groups.pop("chat_template", {})
    lengths = [own.max_seq_length]
    for group in filter(groups.get, ("tokenizer_args", "processor_kwargs", "common", "text")):
        lengths += [groups[group].pop(name, None) for name in ("model_max_length", "max_length")]
    lengths.append(template_args.pop("max_length", None))
    unknown = [
        f"{name}.{x}" for name in groups.keys() - {"image", "audio", "video"} for x in groups[name].keys() - _HARMLESS
    ]
    unknown += [f"chat_template.{x}" for x in template_args.keys() & {"truncation", "restore_suffix", "chat_template"}]
    unknown += ["tokenizer_name_or_path"] if own.tokenizer_name_or_path else []
    if unknown:
        raise TensorliftError(f"{path} sets {min(unknown)!r:.80}, which tensorlift does not follow.")
    length = next((x for x in reversed(lengths) if x is not None), None)
    return length and files.converted(path, length, _Size), template_args


def _settings(folder: Path, task: Task, whole: _PipelineConfig, config: _ModelConfig) -> EncoderSettings:
    """The labels wait for the model, which shows how many there are."""
    prompts = dict.fromkeys(("query", "document") if task == "embed" else (), "")
    prompts |= {name: x or "" for name, x in whole.prompts.items()}
    if whole.default_prompt_name not in (None, *prompts):
        raise TensorliftError(f"{folder / PIPELINE_CONFIG} has no prompt for its default_prompt_name.")
    named = whole.activation_fn or config.sentence_transformers.get("activation_fn")
    named = named or config.sbert_ce_default_activation_function
    return EncoderSettings(
        task=task,
        prompts=prompts,
        default_prompt_name=whole.default_prompt_name,
        activation=_activation(folder, str(named or "torch.nn.Sigmoid")) if task == "classify" else "identity",
    )


def _activation(folder: Path, name: str) -> Activation:
    for known in get_args(Activation):
        if name.startswith("torch.") and name.endswith(f".{known.title()}"):
            return known
    raise TensorliftError(f"{folder} scores pairs with {name!r:.80}. tensorlift has Identity, Sigmoid and Tanh.")
