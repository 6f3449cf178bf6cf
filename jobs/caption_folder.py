#!/usr/bin/env python
"""ray job submit -- jobs/caption_folder.py FOLDER --out FILE [--model MODEL] [--memory BANK]"""

from memcap_ray.cli.main import job

job(["caption"])
