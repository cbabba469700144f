"""Makes Triton's interpreter faster without changing its results."""

import dataclasses

import torch


def memoize_constructor(cls, get_key, get_unshared_attributes):
    """Makes `cls(*args)` copy its attributes from the first instance with the same `get_key(*args)`."""
    initialize, attributes_by_key = cls.__init__, {}

    def initialize_from_cache(self, *args):
        key = get_key(*args)
        if key not in attributes_by_key:
            initialize(self, *args)
            attributes_by_key[key] = vars(self) | dict.fromkeys(get_unshared_attributes(*args))
        self.__dict__ = attributes_by_key[key] | get_unshared_attributes(*args)

    cls.__init__ = initialize_from_cache


def speed_up_interpreter():
    """Skips the steps that take most of the interpreter's time.

    It patches `triton.language` again in every nested call, computes overflow checks whose results it ignores, and
    rebuilds the same types and shapes in every operation.
    """
    if torch.cuda.is_available():
        return
    import triton.language as tl
    from triton.runtime import interpreter

    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
    original_call, patched_functions = interpreter.InterpretedFunction.__call__, set()
    get_numpy_dtype, numpy_dtypes = interpreter._get_np_dtype, {}

    def call_without_repatching(self, *args, **kwargs):
        if self.fn in patched_functions:
            return self.rewrite()(*args, **kwargs)
        patched_functions.add(self.fn)
        return original_call(self, *args, **kwargs)

    def get_cached_numpy_dtype(dtype):
        if dtype.name not in numpy_dtypes:
            numpy_dtypes[dtype.name] = get_numpy_dtype(dtype)
        return numpy_dtypes[dtype.name]

    interpreter.InterpretedFunction.__call__ = call_without_repatching
    interpreter._get_np_dtype = get_cached_numpy_dtype
    memoize_constructor(tl.tensor, lambda handle, dtype: dtype.name, lambda handle, dtype: {"handle": handle})
    memoize_constructor(
        tl.block_type, lambda dtype, shape: (dtype.name, *getattr(shape, "values", shape)), lambda dtype, shape: {}
    )
