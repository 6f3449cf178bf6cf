"""The entry module for Ray's own command: `serve run serve.app:build model=MODEL memory=BANK`."""

from memcap_ray.serving.app import build

__all__ = ["build"]
