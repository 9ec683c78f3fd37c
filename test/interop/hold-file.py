"""Takes a lease on a file once it exists, so that whoever opens it is blocked as by a stalled disk."""

import fcntl
import os
import signal
import sys
import time

signal.signal(signal.SIGIO, signal.SIG_IGN)
print('{"event": "ready"}', flush=True)
for _ in range(3000):
    try:
        descriptor = os.open(sys.argv[1], os.O_RDONLY)
    except FileNotFoundError:
        time.sleep(0.01)
        continue
    try:
        fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_WRLCK)
    except BlockingIOError:
        os.close(descriptor)
        time.sleep(0.01)
        continue
    print('{"event": "held"}', flush=True)
    time.sleep(float(sys.argv[2]))
    break
