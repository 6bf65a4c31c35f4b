"""`Texts`: the running requests' tokens on the device, which is the first to know how many drafts were accepted."""

from tensorcast.kernels.speculation_state import NO_DRAFT, Texts

__all__ = ["NO_DRAFT", "Texts"]
