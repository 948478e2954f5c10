"""A checkpoint folder, as a model to trace and a source of its weights."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial, reduce
from pathlib import Path

import torch
from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion

from tensorlift.checkpoint.coded import Coded, Format
from tensorlift.errors import TensorliftError
from tensorlift.frontend.checkpoint import clover
from tensorlift.frontend.checkpoint.adapter import Adapter
from tensorlift.frontend.checkpoint.config import ChooseClass, model_class, read_config
from tensorlift.frontend.checkpoint.conversion import Assembly, Stored, Transforms, plan_assemblies, unused_parts
from tensorlift.frontend.checkpoint.quantised.layout import Layout
from tensorlift.frontend.checkpoint.quantised.matrices import with_matrices
from tensorlift.frontend.checkpoint.quantised.rows import Assembler
from tensorlift.frontend.checkpoint.quantised.schemes import read_schemes
from tensorlift.frontend.checkpoint.quiet import quietly
from tensorlift.frontend.checkpoint.skeleton import allocate_parameters, build_on_meta, compute_buffers
from tensorlift.frontend.checkpoint.tensors import FLOAT_TYPES, StoredTensor, stored_tensors


class Weights:
    """The values of a model's tensors, read one at a time from the stored ones that make them."""

    _adapter: Adapter | None = None

    def __init__(
        self, folder: Path, model: PreTrainedModel, tensors: Mapping[str, Stored], transforms: Transforms = None
    ) -> None:
        self.folder, self.model, self.tensors = folder, model, tensors
        self._assemblies, self._assembler = plan_assemblies(model, tensors, transforms), Assembler(model)
        self._refuse_undeclared_formats()

    def _find_aliases(self) -> None:
        """Once the model is tied, and before anything is read by name."""
        self._state = self.model.state_dict(keep_vars=True)
        self._names: dict[torch.Tensor, list[str]] = defaultdict(list)
        for name, tensor in self._state.items():
            self._names[tensor].append(name)

    def shape(self, name: str) -> torch.Size:
        return self._state[name].shape

    def dtype(self, name: str) -> torch.dtype:
        """The type that `read` gives, found without reading."""
        if self._adapter and (saved := self._adapter.saved_type(name)):
            return saved
        sources = [stored for _, assembly in self._assemblies_of(name)[:1] for stored, _ in assembly.sources]
        types = [FLOAT_TYPES[x.dtype] for x in sources if isinstance(x, StoredTensor) and x.is_plain_float]
        return reduce(torch.promote_types, types or [self._state[name].dtype])

    def keys_of(self, name: str) -> set[str]:
        """The stored tensors that a parameter is made of."""
        return {stored.key for _, assembly in self._assemblies_of(name) for stored, _ in assembly.sources}

    def write_back(self, name: str, value: torch.Tensor, to: dict[str, torch.Tensor]) -> None:
        """Puts a parameter's new value into those of its stored tensors that are in `to`."""
        for alias, assembly in self._assemblies_of(name):
            if any(stored.key in to for stored, _ in assembly.sources):
                assembly.write_back(self.model, alias, value, to)

    def _assemblies_of(self, name: str) -> list[tuple[str, Assembly]]:
        """A tied parameter may be stored under each of its names."""
        aliases = self._names[self._state[name]]
        return [(alias, self._assemblies[alias]) for alias in aliases if alias in self._assemblies]

    def parameter(self, name: str) -> torch.Tensor | Coded:
        """As `read`, but a quantised matrix stays so, unless an adapter changes it."""
        if self.format_of(name) is None:
            return self.read(name)
        alias, assembly = self._assemblies_of(name)[0]
        with self._naming_absent_part(alias, self.shape(name)):
            with quietly(f"{self.folder}: the stored tensors for {alias} do not make one quantised matrix"):
                coded = self._assembler.coded(alias, assembly)
            self._check_shape(alias, coded.shape, self.shape(name))
        return coded

    def format_of(self, name: str) -> Format | None:
        """Of what `parameter` gives, found without reading. None for floats."""
        return None if self._adapter and self._adapter.changes(name) else self._stored_format(name)

    def _stored_format(self, name: str) -> Format | None:
        return next((_format(assembly) for _, assembly in self._assemblies_of(name)), None)

    def read(self, name: str, rows: range | None = None) -> torch.Tensor:
        """One parameter, by any of its names, in its stored type, or in float32 if that is quantised.

        `rows` takes a part of its first axis.
        Only tracing shows which parameters the text path needs, so this is where a missing one is reported.
        """
        read_stored = partial(self._read_stored, name, rows)
        return self._adapter.merged(name, read_stored) if self._adapter else read_stored()

    def _read_stored(self, name: str, rows: range | None = None) -> torch.Tensor:
        if not (assemblies := self._assemblies_of(name)):
            raise self._missing(name)
        return self._assemble(assemblies[0][0], self.shape(name), rows)

    def _assemble(self, name: str, shape: torch.Size, rows: range | None = None) -> torch.Tensor:
        assembly = self._assemblies[name]
        with self._naming_absent_part(name, shape):
            with quietly(f"{self.folder}: the stored tensors for {name} do not fit together"):
                if rows is None:
                    tensor = assembly.run(self.model)[name]
                else:
                    tensor = assembly.run_part(self.model, name, shape[0], rows)
            self._check_shape(name, tensor.shape, shape if rows is None else (len(rows), *shape[1:]))
        return tensor.contiguous()

    def _check_shape(self, name: str, found: tuple[int, ...], implied: tuple[int, ...]) -> None:
        if found != implied:
            raise TensorliftError(
                f"{self.folder}: the tensor {name} has the shape {list(found)}, "
                f"but config.json implies {list(implied)}."
            )

    @contextmanager
    def _naming_absent_part(self, name: str, shape: torch.Size) -> Iterator[None]:
        try:
            yield
        except TensorliftError as error:
            if absent := self._absent_part(name, shape):
                raise TensorliftError(f"{self.folder} lacks the tensor {absent}, a part of {name}.") from error
            raise

    def _absent_part(self, name: str, shape: torch.Size) -> str | None:
        """A lost expert shows only as a merge that came out wrong. Running the merge backwards gives its key."""
        with suppress(TensorliftError), quietly("Not every conversion can be reversed"):
            keys = list(revert_weight_conversion(self.model, {name: torch.empty(shape, device="meta")}))
            absent = [key for key in keys if key not in self.tensors]
            if 0 < len(absent) < len(keys):
                return absent[0]
        return None

    def _missing(self, name: str) -> TensorliftError:
        # Packed formats replace a weight with integer tensors of other names in the same module.
        module = name.rpartition(".")[0] + "."
        for key, stored in self.tensors.items():
            if key.startswith(module) and isinstance(stored, StoredTensor) and not stored.is_plain_float:
                return self._quantised(stored)
        return TensorliftError(f"{self.folder} lacks the tensor {name}.")

    def _quantised(self, stored: StoredTensor) -> TensorliftError:
        kind = "fp8" if stored.dtype.startswith("F8") else "low-bit floats" if stored.dtype[0] == "F" else "integers"
        return TensorliftError(
            f"{self.folder} is quantised to {kind} ({stored.key} is {stored.dtype}) in a way that its config.json "
            "does not describe, so tensorlift cannot read it. Use the unquantised checkpoint."
        )

    def _refuse_undeclared_formats(self) -> None:
        for name, parameter in self.model.named_parameters():
            if parameter.is_floating_point() and name in self._assemblies:
                for stored, _ in self._assemblies[name].sources:
                    if isinstance(stored, StoredTensor) and not stored.is_plain_float:
                        raise self._quantised(stored)


class Checkpoint(Weights):
    """`model` is the float32 model with real buffers and unwritten parameters; `read` gives their values."""

    def __init__(
        self, folder: Path, adapter: Path | None = None, trusts_code: bool = False, choose: ChooseClass = model_class
    ) -> None:
        config = read_config(folder, trusts_code)
        self.stored = stored_tensors(folder)
        with quietly(f"transformers cannot build the model in {folder}"):
            model = build_on_meta(choose(folder, config, trusts_code), config)
            if clover.has_preview(config, self.stored):
                clover.add_preview_weights(model)
            super().__init__(folder, model, with_matrices(model, self.stored, read_schemes(folder)))
            self._tie_parameters()
            self._check_empty_parameters()
            self._check_last_layers()
            compute_buffers(self.model)
            self._adapter = Adapter(adapter, self.model, folder) if adapter else None
            self._read_persistent_buffers()
            allocate_parameters(self.model)
            unused = unused_parts(self.model, self.tensors)
        # For the user, about a checkpoint that runs nonetheless. The cache keeps the note, which a copy shares.
        self.unused_note: str | None = None
        if unused:
            parts = unused[0] if len(unused) == 1 else f"{len(unused)} parts, from {unused[0]} to {unused[-1]}"
            self.unused_note = f"stores {parts}, which its config.json leaves unused."

    @property
    def note(self) -> str | None:
        """All that the user should know of, to follow the model's name."""
        widened = [form for name in self._state if (form := self._stored_format(name)) and not self.format_of(name)]
        if not widened:
            return self.unused_note
        changed = f"{len(widened)} of its {widened[0].name} matrices"
        note = f"has an adapter that changes {changed}, which are widened to float32."
        return f"{note} It {self.unused_note}" if self.unused_note else note

    def _check_empty_parameters(self) -> None:
        """Nothing reads a parameter without elements, so a size of 0 would never be compared with the stored one."""
        for name, parameter in self.model.named_parameters():
            if not parameter.numel() and name in self._assemblies:
                self._read_stored(name)

    def _check_last_layers(self) -> None:
        """Tracing would show a missing layer too, but only after it has gone through all that the config claims."""
        decoder = set(self.model.get_decoder().children())
        depth = getattr(self.model.config.get_text_config(decoder=True), "num_hidden_layers", None)
        for path, stack in self.model.named_modules():
            if stack in decoder and isinstance(stack, torch.nn.ModuleList) and len(stack) == depth:
                names = [name for name, _ in stack[-1].named_parameters(f"{path}.{depth - 1}")]
                if names and not any(map(self._assemblies_of, names)):
                    raise TensorliftError(f"{self._missing(names[0])} Its config.json has {depth} layers.")

    def _tie_parameters(self) -> None:
        """Tie what the config ties, except, as in from_pretrained, a pair stored twice with different values."""
        state = self.model.state_dict()
        ties = self.model.all_tied_weights_keys
        for pair in list(ties.items()):
            if all(name in self._assemblies for name in pair):
                # Untying is always right, and a quantised head would take gigabytes to compare.
                is_quantised = any(_format(self._assemblies[name]) for name in pair)
                if is_quantised or not torch.equal(*(self._assemble(name, state[name].shape) for name in pair)):
                    del ties[pair[0]]
        self.model.tie_weights(recompute_mapping=False)
        self._find_aliases()

    def _read_persistent_buffers(self) -> None:
        optional = self.model._keys_to_ignore_on_load_missing or ()
        text_buffers = set(self.model.get_decoder().buffers())
        for name, buffer in self.model.named_buffers():
            if name not in self._state:
                continue
            is_needed = buffer in text_buffers and not any(re.search(pattern, name) for pattern in optional)
            if self._assemblies_of(name) or is_needed:
                buffer.copy_(self.read(name))


def _format(assembly: Assembly) -> Format | None:
    return next((stored.format for stored, _ in assembly.sources if isinstance(stored, Layout)), None)
