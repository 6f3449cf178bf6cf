"""What a user's own decoder or encoder is written against."""

from memcap_ray.encoders.base import Encoder, Features
from memcap_ray.models.decoder import Captions, Regions, Step, TrainableDecoder

__all__ = ["Captions", "Encoder", "Features", "Regions", "Step", "TrainableDecoder"]
