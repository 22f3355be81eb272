"""From LLVM text to machine code."""

import ctypes
import functools
import sys
from typing import Any, NamedTuple

import llvmlite.binding as llvm

from xnorm._core.process import preparing

C_API = "pythonapi"
"""Code names what lies outside it as `module:attribute`. This module stands for CPython's C API."""


class Target(NamedTuple):
    """A CPU, in LLVM's terms."""

    triple: str
    cpu: str
    features: str

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86")

    @property
    def has_masks(self) -> bool:
        """Whether a load or store can leave out lanes, of any size."""
        return self.is_x86 and self.has("avx512bw") and self.has("avx512vl")

    def has(self, x86_feature: str) -> bool:
        """Whether it has what this x86 feature brings. AArch64 has all that the kernels ask for."""
        return not self.is_x86 or f"+{x86_feature}" in self.features.split(",")


@functools.cache
def host() -> Target:
    with preparing:
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        features = llvm.get_host_cpu_features().flatten()
        return Target(llvm.get_process_triple(), llvm.get_host_cpu_name(), features)


class Compiled(NamedTuple):
    """A function's machine code. It holds no address, so any process may link it."""

    name: str
    object_file: bytes
    symbols: tuple[str, ...]


def compiled(source: str, target: Target) -> Compiled:
    """The first function that the text defines."""
    with preparing, _machine(target) as machine, _optimized(source, target, machine) as module:
        return Compiled(
            next(function.name for function in module.functions if not function.is_declaration),
            machine.emit_object(module),
            tuple(symbol.name for symbol in module.global_variables if symbol.is_declaration),
        )


def link(function: Compiled, target: Target) -> int:
    """The function's address. It is never freed: threads outlive the interpreter."""
    with preparing:
        for symbol in function.symbols:
            llvm.add_symbol(symbol, _address_of(symbol))
        if sys.platform == "win32":
            # A frame of over a page calls this, to touch each page of the stack in turn.
            llvm.add_symbol("__chkstk", _function_address(ctypes.WinDLL("ntdll")["__chkstk"]))
        empty = llvm.parse_assembly(f'target triple = "{target.triple}"')
        engine = llvm.create_mcjit_compiler(empty, _machine(target))
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(engine))
        engine.add_object_file(llvm.ObjectFileRef.from_data(function.object_file))
        engine.finalize_object()
        return int(engine.get_function_address(function.name))


def _address_of(symbol: str) -> int:
    module, name = symbol.split(":")
    if module == C_API:
        return _function_address(ctypes.pythonapi[name])
    return id(getattr(sys.modules[module], name))


def _function_address(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def _machine(target: Target) -> Any:
    return llvm.Target.from_triple(target.triple).create_target_machine(
        cpu=target.cpu, features=target.features, opt=2, jit=True
    )


def _optimized(source: str, target: Target, machine: Any) -> Any:
    module = llvm.parse_assembly(source)
    module.triple, module.data_layout = target.triple, str(machine.target_data)
    module.verify()
    # The code is already vectorized and unrolled. A full pipeline would only take longer.
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_aggressive_dce_pass()
    passes.add_instruction_combine_pass()
    passes.add_simplify_cfg_pass()
    passes.add_loop_rotate_pass()
    passes.add_simplify_cfg_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    return module
