"""Reads AutoRound's own config. Its tensors are those of GPTQ or AWQ, and `packing_format` says which."""

from typing import Any

from tensorcast.utils.errors import TensorcastError

METHOD_NAMES = "auto-round", "intel/auto-round"
GPTQ_V1 = {"quant_method": "gptq", "checkpoint_format": "gptq"}  # zero points are stored less 1
GPTQ_V2 = {"quant_method": "gptq", "checkpoint_format": "gptq_v2"}
PACKING_FORMATS = {
    "auto_round:auto_gptq": GPTQ_V1,
    "auto_round:gptqmodel": GPTQ_V2,
    "auto_round": GPTQ_V2,
    "auto_round:auto_awq": {"quant_method": "awq"},
}


def as_gptq_or_awq(config: dict[str, Any]) -> dict[str, Any]:
    """Return the config that GPTQ or AWQ would have for the same tensors."""
    packing = config.get("packing_format")
    if packing is None and config.get("sym"):  # the tensors of a symmetric layer show their offset
        return config | GPTQ_V1
    if packing not in PACKING_FORMATS:
        raise TensorcastError(
            f"AutoRound's packing_format {packing!r} is not read, but {', '.join(PACKING_FORMATS)} are; "
            "export FP8 and FP4 models with format='llm_compressor'"
        )
    return config | PACKING_FORMATS[packing]
