"""Prints how far resident memory rises while a model loads. A small one loads first, to import everything."""

import re
import sys
from pathlib import Path

import tensorcast as tc


def resident(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text()).group(1)) * 1024


if __name__ == "__main__":
    tc.load(sys.argv[1], quant="w4a16")
    Path("/proc/self/clear_refs").write_text("5")
    before = resident("VmRSS")
    model = tc.load(sys.argv[2], quant="w4a16")
    print(resident("VmHWM") - before)
