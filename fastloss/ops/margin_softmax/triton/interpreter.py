"""A patch for Triton's interpreter, which runs the kernels on the CPU under TRITON_INTERPRET=1."""

from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime.interpreter import InterpreterBuilder


def patch_comparison_dtype() -> None:
    """Make comparisons return `tl.int1`. With its operands' dtype, a scalar result broadcasts as a number."""
    binary_op = InterpreterBuilder.binary_op

    def patched_binary_op(*arguments: Any) -> Any:
        result = binary_op(*arguments)
        if result.data.dtype == np.bool_:
            result.dtype = tl.int1
        return result

    InterpreterBuilder.binary_op = patched_binary_op
