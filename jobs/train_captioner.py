#!/usr/bin/env python
"""ray job submit -- jobs/train_captioner.py [CONFIG] [KEY=VALUE ...]; by default, the built-in scenes."""

from memcap_ray.cli.main import job

job(["train"], default_config="scenes")
