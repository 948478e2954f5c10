"""From LLVM IR to machine code, and from machine code to callable addresses."""

import sys
from collections.abc import Iterable

from llvmlite import binding as llvm

from tensorlift.backends.cpu.targets import Target
from tensorlift.forks import awaited_by_forks

# JITLink keeps an object's sections together. llvmlite lacks it on Windows, and its other linker maps each section on
# its own. Code and constants may then land more than 2 GiB apart, which takes 64-bit addresses.
_HAS_JIT_LINK = sys.platform != "win32"

awaited_by_forks(llvm.ffi.lib._lock)  # llvmlite holds this during every call into LLVM.
llvm.initialize_all_targets()
llvm.initialize_all_asmprinters()


def _machine(target: Target) -> llvm.TargetMachine:
    """No CPU is named, so the code holds only instructions of the features that the target checked for."""
    features = ",".join(f"+{feature}" for feature in sorted(target.features))
    relocation, code_model = ("pic", "small") if _HAS_JIT_LINK else ("static", "large")
    return llvm.Target.from_triple(target.triple).create_target_machine(
        features=features, opt=3, reloc=relocation, codemodel=code_model
    )


def optimised(source: str, target: Target) -> llvm.ModuleRef:
    """Kernels choose their own vectors and unrolling, so LLVM is left to tidy up."""
    machine = _machine(target)
    module = llvm.parse_assembly(source)
    module.triple, module.data_layout = target.triple, str(machine.target_data)
    module.verify()
    options = llvm.create_pipeline_tuning_options(speed_level=2)
    options.loop_vectorization = options.slp_vectorization = options.loop_unrolling = False
    passes = llvm.create_pass_builder(machine, options)
    passes.getModulePassManager().run(module, passes)
    return module


def object_code(source: str, target: Target) -> bytes:
    return _machine(target).emit_object(optimised(source, target))


def assembly(source: str, target: Target) -> str:
    return _machine(target).emit_assembly(optimised(source, target))


class Library:
    """Loaded machine code. Its addresses are valid for as long as it lives."""

    def __init__(self, code: bytes, names: Iterable[str]) -> None:
        # LLVM turns some loops into calls of memset and memcpy, which the process has, like Windows's stack probe.
        builder = llvm.JITLibraryBuilder().add_object_img(code).add_current_process()
        for name in names:
            builder.export_symbol(name)
        self._jit = llvm.create_lljit_compiler(use_jit_link=_HAS_JIT_LINK)
        self._loaded = builder.link(self._jit, "kernels")

    def __getitem__(self, name: str) -> int:
        return self._loaded[name]
