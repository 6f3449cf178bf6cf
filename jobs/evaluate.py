#!/usr/bin/env python
"""ray job submit -- jobs/evaluate.py --model MODEL --data DATASET [--memory BANK]"""

from memcap_ray.cli.main import job

job(["evaluate"])
