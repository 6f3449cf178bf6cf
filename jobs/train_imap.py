#!/usr/bin/env python
"""ray job submit -- jobs/train_imap.py [CONFIG] [KEY=VALUE ...]; by default, XE then SCST on the built-in scenes."""

from memcap_ray.cli.main import job

job(["train"], default_config="imap_scenes")
