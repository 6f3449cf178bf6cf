"""What a user's own decoder or encoder is written against."""

from memcap_ray.encoders.base import Encoder, Features
from memcap_ray.models.batch import Captions, Regions
from memcap_ray.models.decoder import Step, TrainableDecoder

__all__ = ["Captions", "Encoder", "Features", "Regions", "Step", "TrainableDecoder"]
