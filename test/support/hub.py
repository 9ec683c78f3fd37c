"""Downloads files of a Hub model into the Hub cache, and prints the snapshot's path."""

import json
import sys

from huggingface_hub import snapshot_download
from huggingface_hub.utils import disable_progress_bars

disable_progress_bars()
request = json.load(sys.stdin)
path = snapshot_download(request["repo"], allow_patterns=request["allowPatterns"])
json.dump(path, sys.stdout)
