"""Writes tiny random encoders, in the layouts in which they are published."""

import json
import string

import torch
from safetensors.torch import save_file
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForSequenceClassification,
    AutoModelForTokenClassification,
    BertTokenizer,
)

from benchmarks.small_models import perturbed

WIDTH, CONTEXT = 40, 48
WORDS = [
    "the",
    "sky",
    "is",
    "blue",
    "because",
    "air",
    "scatters",
    "light",
    "grass",
    "green",
    "query",
    "passage",
    "what",
    "why",
    "a",
    "of",
    "and",
]
_PIECES = [*string.ascii_letters, *string.digits]
VOCABULARY = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *string.punctuation, *_PIECES]
VOCABULARY += [*(f"##{x}" for x in _PIECES), *(x for x in WORDS if len(x) > 1)]
TEXTS = ["Why is the sky blue?", "", "grass is green", "Air scatters light, and so the sky is blue.", "日本 x"]


def write_json(path, fields):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(fields))


def write_checkpoint(folder, auto=AutoModel, model_type="bert", context=CONTEXT, seed=0, **overrides):
    """A plain transformers checkpoint, whose tokenizer keeps case and spells most words a letter at a time."""
    sizes = dict(vocab_size=len(VOCABULARY), hidden_size=WIDTH, intermediate_size=56, num_hidden_layers=1)
    sizes |= dict(num_attention_heads=2, max_position_embeddings=context, pad_token_id=0, initializer_range=0.2)
    torch.manual_seed(seed)
    perturbed(auto.from_config(AutoConfig.for_model(model_type, **sizes | overrides)).eval()).save_pretrained(folder)
    vocabulary = {token: number for number, token in enumerate(VOCABULARY)}
    BertTokenizer(vocabulary, do_lower_case=False, model_max_length=context).save_pretrained(folder)
    return folder


def write_embedder(folder, pooling=None, dense=None, normalize=True, settings=None, transformer=None, **options):
    """As sentence-transformers 2 saved one. The dicts are the configs of its modules, and `settings` that of all."""
    write_checkpoint(folder, **options)
    write_json(
        folder / "sentence_bert_config.json", {"max_seq_length": options.get("context", CONTEXT)} | (transformer or {})
    )
    write_json(folder / "config_sentence_transformers.json", settings or {})
    write_json(folder / "1_Pooling/config.json", {"word_embedding_dimension": WIDTH} | (pooling or {}))
    paths = {"Transformer": "", "Pooling": "1_Pooling"}
    if dense:
        paths["Dense"] = "2_Dense"
        write_json(folder / "2_Dense/config.json", dense)
        layers = {"linear": torch.nn.Linear(dense["in_features"], dense["out_features"], dense.get("bias", True))}
        if dense.get("use_residual"):
            layers["residual"] = torch.nn.Linear(dense["in_features"], dense["out_features"], bias=False)
        save_file(torch.nn.ModuleDict(layers).state_dict(), folder / "2_Dense/model.safetensors")
    if normalize:
        paths["Normalize"] = f"{len(paths)}_Normalize"
    modules = [
        {"idx": number, "name": str(number), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for number, (kind, path) in enumerate(paths.items())
    ]
    write_json(folder / "modules.json", modules)
    return folder


def write_cross_encoder(folder, **options):
    return write_checkpoint(folder, AutoModelForSequenceClassification, num_labels=1, **options)


def write_classifier(folder, labels=("bad", "fine", "good"), is_tagger=False, **options):
    auto = AutoModelForTokenClassification if is_tagger else AutoModelForSequenceClassification
    return write_checkpoint(folder, auto, id2label=dict(enumerate(labels)), **options)
