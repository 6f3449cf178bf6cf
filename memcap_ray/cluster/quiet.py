"""Run by each worker of the private cluster as it starts, so it imports nothing."""

import logging


def quiet_worker() -> None:
    # Ray Train asks the dashboard about its controller every second, and warns when there is none. It asks in order
    # to free resources on a cluster that outlives the job, which the private one does not.
    cleaner = logging.getLogger("ray.train.v2._internal.execution.controller.placement_group_cleaner")
    cleaner.addFilter(lambda record: record.levelno > logging.WARNING)
