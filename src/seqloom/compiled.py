"""How every Numba kernel is compiled, and how one reads mapped memory."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic

Function = TypeVar("Function", bound=Callable[..., Any])


def kernel(function: Function, **options: Any) -> Function:
    """Compile `function` at its first call, to run without the GIL, and cache it on disk.

    Numba renews a cached kernel only when the kernel's own file changes. After editing a
    function that kernels in other files call, run `make clean`.
    """
    options = {"nogil": True, "error_model": "numpy", **options}
    try:
        return cast(Function, numba.njit(cache=True, **options)(function))
    except RuntimeError:  # neither the package's folder nor the user's cache can be written
        return cast(Function, numba.njit(**options)(function))


def helper(function: Function, **options: Any) -> Function:
    """Compile `function` into the kernels that call it. Python cannot call it."""
    options = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True, "forceinline": True, **options}
    return cast(Function, numba.njit(error_model="numpy", **options)(function))


def _pointer(context: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], cgutils.voidptr_t)

    return types.voidptr(address), generate


def _prefetch(context: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        word = ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, word, word, word])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        target = builder.inttoptr(arguments[0], cgutils.voidptr_t)
        builder.call(function, [target, word(0), word(3), word(1)])  # read, keep close, data

    return types.void(address), generate


# In a kernel, `numba.carray(pointer(address), count, dtype)` is the array at an integer address.
pointer = intrinsic(_pointer)
# In a kernel, `prefetch(address)` starts loading that cache line. Any address is safe.
prefetch = intrinsic(_prefetch)
