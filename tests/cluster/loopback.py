"""A network namespace with only loopback, for libraries that listen on every interface."""

import fcntl
import shutil
import socket
import struct
import subprocess

UNSHARE = ["unshare", "--map-root-user", "--net"]
_GET_FLAGS, _SET_FLAGS, _UP = 0x8913, 0x8914, 0x1  # SIOCGIFFLAGS, SIOCSIFFLAGS and IFF_UP.


def can_unshare() -> bool:
    return (
        bool(shutil.which("unshare"))
        and not subprocess.run([*UNSHARE, "true"], capture_output=True).returncode
    )


def start_loopback() -> None:
    """For a process that `UNSHARE` started. Elsewhere it fails."""
    flags = {}
    with socket.socket() as control:
        for _, name in socket.if_nameindex():
            answer = fcntl.ioctl(control, _GET_FLAGS, struct.pack("16s24x", name.encode()))
            flags[name] = struct.unpack_from("16xH", answer)[0]
        assert not any(each & _UP for each in flags.values()), f"Not a new network namespace: {flags}"
        fcntl.ioctl(control, _SET_FLAGS, struct.pack("16sH22x", b"lo", flags["lo"] | _UP))
