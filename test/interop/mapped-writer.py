"""Keeps a file mapped, and fills it with each byte that comes on standard input."""

import mmap
import sys

with open(sys.argv[1], "r+b") as file, mmap.mmap(file.fileno(), 0) as mapping:
    for line in sys.stdin:
        mapping[:] = bytes([int(line)]) * len(mapping)
        print("written", flush=True)
