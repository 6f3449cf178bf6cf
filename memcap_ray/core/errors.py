"""The errors that users see as one message, with no traceback."""


class MemcapError(Exception):
    """A job could not finish. The command exits with status 1."""


class InputError(MemcapError):
    """Something that the user gave is wrong; the message names the cause. The command exits with status 2."""


class StorageError(MemcapError):
    """Object storage is not answering. It is no InputError or OSError, so that nothing takes it for a damaged file."""


class NoConditionalWrites(InputError):
    """An S3 server ignores or rejects the conditions of a write, so nothing there can be locked."""


class NoCaption(InputError):
    """One image cannot be given a caption. The other images of its batch or its job can."""


class EndpointRefused(InputError):
    """A model's endpoint takes no request, because its address, the key or the model's name is wrong."""


class EndpointDown(MemcapError):
    """A model's endpoint could not be reached, or stayed busy, however often it was tried."""
