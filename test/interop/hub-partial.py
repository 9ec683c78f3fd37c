"""Takes the files of a repo that match some globs, or all of them, and prints what came of it."""

import json
import os
import sys

from huggingface_hub import snapshot_download
from huggingface_hub.errors import IncompleteSnapshotError

try:
    folder = snapshot_download(sys.argv[1], allow_patterns=sys.argv[2:] or None)
    print(json.dumps({"event": "found", "files": sorted(os.listdir(folder))}))
except IncompleteSnapshotError:
    print(json.dumps({"event": "incomplete"}))
