"""A network namespace for each rank, joined by a bridge in one more. Nothing leads out of them.

They have no names. Each is held by a process that ends when its input closes, so the kernel
removes them and their devices however this process ends.
"""

from __future__ import annotations

import subprocess
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager


class NoNamespacesError(Exception):
    pass


@contextmanager
def namespaces(ranks: int, limits_mbit_s: Mapping[int, float]) -> Iterator[list[str]]:
    """The path of each rank's namespace, in which its device is `eth0`."""
    with ExitStack() as holders:
        try:
            hub, *hosts = (_hold(holders) for _ in range(ranks + 1))
            _run(hub, "ip", "link add hub up type bridge")
            for rank, host in enumerate(hosts):
                port = f"port{rank}"
                _run(
                    hub,
                    "ip",
                    f"link add {port} up master hub type veth peer name eth0 netns {host}",
                )
                _run(
                    host,
                    "ip",
                    f"addr add 192.0.2.{rank + 1}/24 dev eth0",
                    "link set eth0 up",
                    "link set lo up",
                )
                if rank in limits_mbit_s:
                    bucket = f"root tbf rate {limits_mbit_s[rank]:g}mbit burst 32kb latency 500ms"
                    _run(host, "tc", f"qdisc add dev eth0 {bucket}")
                    _run(hub, "tc", f"qdisc add dev {port} {bucket}")
        except FileNotFoundError as error:
            raise NoNamespacesError(f"{error.filename} is not installed") from None
        yield [f"/proc/{host}/ns/net" for host in hosts]


def _hold(holders: ExitStack) -> int:
    pipe = subprocess.PIPE
    command = ["unshare", "--net", "sh", "-c", "echo ready; exec cat"]
    holder = holders.enter_context(
        subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.STDOUT, text=True)
    )
    said = holder.stdout.readline().strip() if holder.stdout else ""
    if said != "ready":
        raise NoNamespacesError(said)
    return holder.pid


def _run(holder: int, program: str, *commands: str) -> None:
    done = subprocess.run(
        ["nsenter", f"--net=/proc/{holder}/ns/net", program, "-batch", "-"],
        input="\n".join(commands) + "\n",
        capture_output=True,
        text=True,
    )
    if done.returncode:
        raise NoNamespacesError(" ".join(done.stderr.split()))
