"""Triton has these too, but its own take microseconds a call, and a launch needs several."""


def cdiv(count: int, size: int) -> int:
    return -(-count // size)


def next_power_of_2(count: int) -> int:
    return 1 << (count - 1).bit_length() if count else 0
