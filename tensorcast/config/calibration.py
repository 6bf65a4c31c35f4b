"""The methods of calibrated quantization. Nothing here imports torch."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Method:
    """The steps that a method takes. Every method finds the static scales that its schemes need."""

    smooths: bool = False  # it rescales a linear's input channels, and folds the inverse into the op before it
    searches_scales: bool = False  # it picks the weights' scales by the error in the channels that matter
    compensates: bool = False  # GPTQ: the columns that are not yet rounded make up for the error so far
    is_sequential: bool = True  # a linear is fitted to the inputs that the quantized layers before it give


METHODS = {
    "gptq": Method(smooths=True, searches_scales=True, compensates=True),
    "awq": Method(smooths=True, searches_scales=True),
    "imatrix": Method(searches_scales=True),
    "rtn": Method(),
}
DEFAULT_METHOD = "gptq"
OBJECTIVES = "time", "size"  # what the search for mixed precision may minimize
