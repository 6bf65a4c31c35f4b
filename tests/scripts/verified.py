"""Run with TRITON_INTERPRET=1: checks the kernels of the ops named, with fp16 and fp32 taking turns at the formats."""

import dataclasses
import sys

import torch

from tensorcast.kernels.verify import all_kernels, verify_kernel

if __name__ == "__main__":
    for number, kernel in enumerate(kernel for kernel in all_kernels() if kernel.op._opname in sys.argv[1:]):
        dtypes = [dtype for dtype in kernel.dtypes if dtype != torch.bfloat16]
        for turn, format in enumerate(kernel.formats):
            own = dtypes if turn == 0 else [dtypes[(number + turn) % len(dtypes)]]
            part = dataclasses.replace(kernel, formats=(format,), dtypes=tuple(own))
            for verdict in verify_kernel(part, torch.device("cpu")):
                print(verdict.status, verdict.op, verdict.kernel, verdict.format)
