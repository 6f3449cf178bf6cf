#!/usr/bin/env python
"""ray job submit -- jobs/grow_memory.py BANK --data FILE --images DIR [--tune]"""

from memcap_ray.cli.main import job

job(["memory", "grow"])
