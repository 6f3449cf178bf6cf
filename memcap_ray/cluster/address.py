"""Whether the user has a cluster. Ray takes seconds to import, so this file does not import it."""

import os


def shared_address() -> str | None:
    """Return RAY_ADDRESS if it names a running cluster, and None if memcap is to start a private one."""
    address = os.environ.get("RAY_ADDRESS")
    return address if address and address != "local" else None
