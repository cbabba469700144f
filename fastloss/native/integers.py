"""Integer arithmetic for launch geometry. `triton.cdiv` takes microseconds per call on the host."""


def ceil_div(numerator: int, denominator: int) -> int:
    return -(-numerator // denominator)
