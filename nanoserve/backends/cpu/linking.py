"""Functions that only kernels call. They stay LLVM IR until a kernel links them.

Numba would optimise each and make machine code for it, and then do both again in every caller, and
in every caller of that. Here it is done once, for the whole kernel.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

from llvmlite import binding
from numba import types
from numba.core import cgutils, codegen, compiler
from numba.core.registry import cpu_target
from numba.extending import intrinsic


class _Unlinked(codegen.JITCodeLibrary):
    """A library that makes no machine code. It tidies each function once, for all callers."""

    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self.codegen._data_layout
        passes = binding.create_new_module_pass_manager()
        passes.add_sroa_pass()
        passes.add_simplify_cfg_pass()
        passes.add_instruction_combine_pass()
        passes.run(module, self.codegen._pass_builder())

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


def linked(function: Callable[..., Any], *, allocates: bool, inline: bool = False) -> Any:
    """Wrap a function so that kernels can call it, with positional arguments only."""

    @cache
    def translate(kinds: tuple[Any, ...]) -> Any:
        options = {"nopython": True, "error_model": "numpy", "_nrt": allocates}
        flags = cpu_target.options.parse_as_flags(compiler.Flags(), options)
        flags.no_compile = True
        flags.no_cpython_wrapper = True
        flags.no_cfunc_wrapper = True
        flags.forceinline = inline
        typing = cpu_target.typing_context
        target = cpu_target.target_context
        library = _Unlinked(target.codegen(), function.__name__)
        return compiler.compile_extra(
            typing, target, function, kinds, None, flags, {}, library=library
        )

    def typer(_: Any, *kinds: Any) -> Any:
        kinds = tuple(map(types.unliteral, kinds))

        def generate(context: Any, builder: Any, _: Any, packed: Any) -> Any:
            values = cgutils.unpack_tuple(builder, packed[0])
            callee = translate(kinds)
            context.add_linking_libs([callee.library])
            return context.call_internal(builder, callee.fndesc, callee.signature, values)

        returns = translate(kinds).signature.return_type
        return returns(types.StarArgTuple.from_types(kinds)), generate

    typer.__name__ = function.__name__
    typer.__doc__ = function.__doc__
    callable_ = intrinsic(typer)
    callable_.translate = translate
    callable_.py_func = function
    return callable_
