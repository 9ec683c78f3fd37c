#!/usr/bin/env bash
# Runs Python with these arguments, or fails if its torch sees no GPU. PYTHON names another interpreter than python3.
set -euo pipefail
cd "$(dirname "$0")/.."

python=${PYTHON:-python3}
if ! "$python" -c 'import sys, torch; sys.exit(not torch.cuda.is_available())' 2>/dev/null; then
  echo "$python has no torch that sees a CUDA device; set PYTHON to one that has" >&2
  exit 1
fi
PYTHONPATH=$PWD/python/src exec "$python" "$@"
