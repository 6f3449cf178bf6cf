"""Run by each worker of the private cluster as it starts, so it imports nothing."""

import logging
import threading


def quiet_worker() -> None:
    # Ray Train asks the dashboard about its controller every second, and warns when there is none. It asks in order
    # to free resources on a cluster that outlives the job, which the private one does not.
    cleaner = logging.getLogger("ray.train.v2._internal.execution.controller.placement_group_cleaner")
    cleaner.addFilter(lambda record: record.levelno > logging.WARNING)
    # The question can also time out, which does no harm but prints a traceback, there or when the job stops asking.
    stopper = logging.getLogger("ray.train.v2._internal.callbacks.placement_group_callback")
    stopper.addFilter(lambda record: "Failed to stop PlacementGroupCleaner" not in record.getMessage())
    report = threading.excepthook
    threading.excepthook = lambda failure: (
        None if failure.thread and failure.thread.name == "PlacementGroupCleanerMonitor" else report(failure)
    )
