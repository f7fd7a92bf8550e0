"""Choosing the network interface through which the training workers talk.

By itself Gloo listens on the address of the machine's host name. On many systems that is 127.0.1.1, which
no other machine can reach. On others it is public, although all the processes are on this machine.
"""

import ipaddress
import os
import socket

import torch.distributed as dist

_LOOPBACK = "127.0.0.1"
_LOOPBACK_INDEX = 1  # the number of the loopback interface, on Linux and on macOS
_ANY_PORT = 9


def use_loopback() -> None:
    """Keep Gloo and NCCL on loopback, for workers that are all on this machine. A user's choice stands."""
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        os.environ.setdefault(name, socket.if_indextoname(_LOOPBACK_INDEX))


def use_shared_network(store: dist.Store, first_machine: str, rank: int, processes: int) -> None:
    """Have Gloo use the interface that leads to the other machines. Every process must call this.

    That is the one by which this machine reaches `first_machine`, torchrun's master address. The first
    machine may know its own name as loopback, so it takes the interface that leads to one of the others.
    NCCL makes its own choice, which is never loopback if there is another.
    """
    own = _address_towards(first_machine)
    store.set(f"address/{rank}", own)
    if _is_loopback(own):
        addresses = (store.get(f"address/{other}").decode() for other in range(processes))
        own = _address_towards(next((other for other in addresses if not _is_loopback(other)), _LOOPBACK))
    os.environ.setdefault("GLOO_SOCKET_IFNAME", _interface(own))


def _address_towards(host: str) -> str:
    """This machine's address on the route to `host`. Connecting a UDP socket sends nothing."""
    found = socket.getaddrinfo(host, _ANY_PORT, type=socket.SOCK_DGRAM)
    family, kind, _, _, target = min(found, key=lambda entry: entry[0] != socket.AF_INET)
    with socket.socket(family, kind) as probe:
        probe.connect(target)
        return str(probe.getsockname()[0])


def _is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def _interface(address: str) -> str:
    """The name of the interface that has this address."""
    import psutil  # training on one machine must not need this package

    listed = psutil.net_if_addrs().items()
    return {entry.address.partition("%")[0]: name for name, entries in listed for entry in entries}[address]
