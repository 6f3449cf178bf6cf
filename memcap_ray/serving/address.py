"""The address that a server listens on, and which addresses need a token."""

import ipaddress
import os
import socket
from collections.abc import Mapping

from memcap_ray.core.errors import InputError
from memcap_ray.serving.tokens import BankTokens, token_variable


def url(host: str, port: int) -> str:
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def family_of(host: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in host else socket.AF_INET


def cannot_listen(host: str, port: int, error: OSError) -> InputError:
    # A failed look-up of the name has a negative number, which is none of the system's.
    cause = os.strerror(error.errno) if error.errno and error.errno > 0 else "that host name is unknown"
    return InputError(f"cannot listen on {url(host, port)}: {cause}; change --port or --host")


def check_address(host: str, tokens: Mapping[str, BankTokens]) -> None:
    """Refuse to let other machines in while any bank has no token."""
    lacking = [token_variable(bank) for bank, bank_tokens in tokens.items() if bank_tokens.is_open]
    if lacking and not is_loopback(host):
        raise InputError(
            f"a server on {host or 'every interface'} can be reached from other machines, so it needs a token: "
            f"set {' and '.join(lacking)} to a long secret, or listen on 127.0.0.1"
        )


def is_loopback(host: str) -> bool:
    """Return whether this address or name can only mean this machine. No name is looked up, since DNS can lie."""
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host.lower() == "localhost"
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback
