"""Sends each line of stdin as a uevent. Run it in private namespaces, or in the emulated guest.

A line is `kernel` or `process`, then the uevent's strings. For `kernel`, the kernel relays the
message as its own; `process` multicasts it directly, as an impostor would.
"""

import socket
import struct
import sys
import time

NETLINK_KOBJECT_UEVENT, NLMSG_MIN_TYPE, NLM_F_REQUEST = 15, 16, 1

with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, NETLINK_KOBJECT_UEVENT) as netlink:
    print("ready", flush=True)
    for line in sys.stdin:
        sender, *strings = line.split()
        message = "".join(f"{string}\0" for string in strings).encode()
        header = struct.pack("IHHII", 16 + len(message), NLMSG_MIN_TYPE, NLM_F_REQUEST, 0, 0)
        sent = time.perf_counter()
        if sender == "kernel":
            netlink.sendto(header + message, (0, 0))
        else:
            netlink.sendto(message, (0, 1))
        print(sent, flush=True)
