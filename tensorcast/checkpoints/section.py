"""Reads and writes the `tensorcast` section of a saved config.json, for what compressed-tensors cannot express."""

from dataclasses import dataclass, field

from transformers import PreTrainedConfig

from tensorcast.checkpoints.schemes import Config
from tensorcast.config.formats import Scheme
from tensorcast.utils.errors import TensorcastError
from tensorcast.utils.text_fingerprint import TextFingerprint

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Section:
    """What `save` records beside the `quantization_config`."""

    schemes: dict[str, Scheme] = field(default_factory=dict)  # the exact scheme of each config group
    head: Scheme | None = None  # for an output head that is stored unquantized
    kv_cache: str | None = None
    calibration_text: TextFingerprint | None = None

    def to_json(self) -> Config:
        text = self.calibration_text
        calibration = {} if text is None else {"calibration_text": text._asdict()}
        return {
            "version": FORMAT_VERSION,
            "schemes": {group: scheme.as_arguments() for group, scheme in self.schemes.items()},
            "head": None if self.head is None else self.head.as_arguments(),
            "kv_cache": self.kv_cache,
            **calibration,
        }


def read_section(config: PreTrainedConfig, origin: object) -> Section | None:
    """Return a config's section, or None if `save` did not write the config. `origin` names it in errors."""
    stored = getattr(config, "tensorcast", None)
    if stored is None:
        return None
    version = stored.get("version") if isinstance(stored, dict) else stored
    if not isinstance(stored, dict) or version != FORMAT_VERSION:
        raise TensorcastError(f"{origin} has format version {version!r}; this release reads version {FORMAT_VERSION}")
    try:
        schemes = {group: Scheme.from_arguments(*arguments) for group, arguments in stored.get("schemes", {}).items()}
        head = Scheme.from_arguments(*stored["head"]) if stored.get("head") else None
        text = TextFingerprint.from_json(stored["calibration_text"]) if stored.get("calibration_text") else None
    except (AttributeError, TypeError, ValueError) as error:
        raise TensorcastError(f"{origin}: its tensorcast section is malformed ({error!r})") from error
    return Section(schemes, head, stored.get("kv_cache"), text)
