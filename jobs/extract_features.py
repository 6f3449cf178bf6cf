#!/usr/bin/env python
"""ray job submit -- jobs/extract_features.py DATASET [--config CONFIG]"""

from memcap_ray.cli.main import job

job(["extract"])
