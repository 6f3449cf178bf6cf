#!/usr/bin/env python
"""ray job submit jobs/train_captioner.py [CONFIG] data.source=FILE data.images=DIR out=DIR [KEY=VALUE ...]

From your sentences to a model, a tuned bank, a report and an MLflow run. With no data, it runs on the built-in scenes.
"""

from memcap_ray.cli.main import job

job(["run"], default_config="scenes", with_data="captioner")
