"""Loading an encoder and checking its fingerprint."""

from memcap_ray.core.errors import InputError
from memcap_ray.encoders.base import Encoder
from memcap_ray.encoders.config import EncoderConfig, load_encoder


def load_known_encoder(config: EncoderConfig, fingerprint: str, device: str = "cpu") -> Encoder:
    """Load an encoder, and refuse it unless it is the one that a model or its features were made with."""
    encoder = load_encoder(config, device)
    if encoder.fingerprint != fingerprint:
        raise InputError(
            f"the {config.kind} encoder ({config.backbone}) is not the one that the model was trained with: "
            f"its fingerprint is {encoder.fingerprint[:12]}, not {fingerprint[:12]}"
        )
    return encoder
