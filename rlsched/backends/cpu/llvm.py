"""LLVM in process: compiling a module to an object file, and loading one."""

import ctypes
import functools
from collections.abc import Sequence
from typing import Any

import llvmlite.binding as llvm

from rlsched.targets import CpuTarget
from rlsched.targets.threads import openmp


@functools.cache
def _initialize() -> None:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()


def _machine(target: CpuTarget) -> Any:
    _initialize()
    return llvm.Target.from_triple(target.triple).create_target_machine(
        cpu=target.llvm_cpu, features=target.llvm_features, opt=2, reloc="pic", codemodel="small"
    )


def compile_module(source: str, target: CpuTarget, assembly: bool = False) -> bytes:
    machine = _machine(target)
    # A context of its own lets the module's types and constants be freed with it.
    with llvm.create_context() as context, llvm.parse_assembly(source, context) as module:
        module.verify()
        module.data_layout = str(machine.target_data)
        # The schedule has done the vectorising and unrolling. These passes only promote accumulators and simplify.
        passes = llvm.create_new_module_pass_manager()
        passes.add_sroa_pass()
        passes.add_instruction_combine_pass()
        passes.add_simplify_cfg_pass()
        passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(speed_level=2)))
        _dispose(passes)
        return machine.emit_assembly(module).encode() if assembly else machine.emit_object(module)


def _dispose(passes: Any) -> None:
    """Free a pass manager. llvmlite's `close()` resolves to the wrong `_dispose`, and frees nothing."""
    llvm.ffi.lib.LLVMPY_DisposeNewModulePassManger(passes)
    passes.detach()


class Library:
    """A loaded object file, whose code lives as long as this does. Its functions take one pointer."""

    def __init__(self, binary: bytes, names: Sequence[str], target: CpuTarget) -> None:
        openmp()
        # Each library has its own JIT, because a shared one leaks memory for every library that it loads.
        # JITLink puts code and constants in one block. The default linker aborts if they land over 2 GiB apart.
        self._jit = llvm.create_lljit_compiler(_machine(target), use_jit_link=True)
        builder = llvm.JITLibraryBuilder().add_object_img(binary).add_current_process()
        for name in names:
            builder.export_symbol(name)
        self._code = builder.link(self._jit, "kernel")
        self.functions = [ctypes.CFUNCTYPE(None, ctypes.c_void_p)(self._code[name]) for name in names]

    def __del__(self) -> None:
        self.__dict__.pop("_code", None)  # The code must be released before the JIT that holds it.
