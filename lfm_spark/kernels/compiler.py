"""Numba's compiler pipeline, without the work that kernels do not need. Other Numba functions are not affected."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from numba import types
from numba.core import codegen, compiler, compiler_machinery, ir, ir_utils, typed_passes, untyped_passes
from numba.core.registry import cpu_target
from numba.core.typing import templates
from numba.extending import lower_builtin

from lfm_spark.kernels.lowering import SUBSTITUTES, KernelLowering

# For inner functions and array expressions, which kernels do not have.
_UNUSED_PASSES = (untyped_passes.InlineClosureLikes, typed_passes.NopythonRewrites)


def _resolve_global(function_ir: Any, value: Any) -> Any:
    """Return the object that the IR expression `value` names, if it is a global or an attribute of numpy."""
    if isinstance(value, ir.Expr) and value.op == "getattr":
        owner = ir_utils.guard(ir_utils.get_definition, function_ir, value.value)
        return getattr(np, value.attr, None) if isinstance(owner, ir.Global) and owner.value is np else None
    return value.value if isinstance(value, ir.Global) else None


@compiler_machinery.register_pass(mutates_CFG=False, analysis_only=False)
class _SubstitutionPass(compiler_machinery.FunctionPass):  # type: ignore[misc]
    _name = "lfm_substitution"

    def __init__(self) -> None:  # abstract in the base class
        super().__init__()

    def run_pass(self, state: Any) -> bool:
        for block in state.func_ir.blocks.values():
            for assignment in block.find_insts(ir.Assign):
                function = _resolve_global(state.func_ir, assignment.value)
                if callable(function) and function in SUBSTITUTES:
                    assignment.value = ir.Global(function.__name__, SUBSTITUTES[function], assignment.loc)
        return True


class _KernelLibrary(codegen.JITCodeLibrary):  # type: ignore[misc]
    """Does not optimize the wrapper that unboxes a kernel's arguments, which runs once for each call."""

    def add_ir_module(self, module: Any) -> None:
        if module.name == "wrapper":
            wrapper = next(function for function in module.functions if function.name.startswith("_ZN7cpython"))
            wrapper.attributes.add("noinline")
            wrapper.attributes.add("optnone")
        super().add_ir_module(module)


class _InlineLibrary(codegen.JITCodeLibrary):  # type: ignore[misc]
    """IR that gets module passes and machine code only as a part of its callers."""

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


@compiler_machinery.register_pass(mutates_CFG=True, analysis_only=False)
class _LoweringPass(typed_passes.NativeLowering):  # type: ignore[misc]
    _name = "lfm_lowering"
    lowering_class = KernelLowering

    def run_pass(self, state: Any) -> Any:
        library_class = _InlineLibrary if state.flags.forceinline else _KernelLibrary
        state.library = library_class(state.targetctx.codegen(), state.func_id.func_qualname)
        state.library.enable_object_caching()
        return super().run_pass(state)


class KernelCompiler(compiler.CompilerBase):  # type: ignore[misc]
    """The `pipeline_class` of every kernel."""

    def define_pipelines(self) -> list[Any]:
        pipeline = compiler_machinery.PassManager("kernel")
        for pass_class, description in compiler.DefaultPassBuilder.define_nopython_pipeline(self.state).passes:
            if pass_class not in _UNUSED_PASSES:
                pipeline.add_pass(
                    _LoweringPass if pass_class is typed_passes.NativeLowering else pass_class, description
                )
        pipeline.add_pass_after(_SubstitutionPass, untyped_passes.IRProcessing)
        pipeline.finalize()
        return [pipeline]


def register_inline_function(function: Callable[..., Any], options: dict[str, Any]) -> None:
    """Let kernels call `function` with positional arguments. It is compiled with Numba's `options`, to IR only."""

    @functools.cache
    def compile_to_ir(argument_types: tuple[Any, ...]) -> Any:
        flags = cpu_target.options.parse_as_flags(compiler.Flags(), options)
        flags.forceinline = True
        flags.no_compile = True
        flags.no_cpython_wrapper = True
        contexts = (cpu_target.typing_context, cpu_target.target_context)
        return compiler.compile_extra(*contexts, function, argument_types, None, flags, {}, None, KernelCompiler)

    class CallTemplate(templates.AbstractTemplate):  # type: ignore[misc]
        key = function

        def generic(self, argument_types: tuple[Any, ...], _keyword_types: Any) -> Any:
            return compile_to_ir(tuple(map(types.unliteral, argument_types))).signature

    def generate_call(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        result = compile_to_ir(signature.args)
        context.add_linking_libs([result.library])
        return context.call_internal(builder, result.fndesc, signature, arguments)

    templates.infer_global(function, types.Function(CallTemplate))
    lower_builtin(function, types.VarArg(types.Any))(generate_call)
