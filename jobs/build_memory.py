#!/usr/bin/env python
"""ray job submit -- jobs/build_memory.py BANK --model MODEL --data DATASET [--shards N]"""

from memcap_ray.cli.main import job

job(["memory", "build"])
