#!/usr/bin/env bash
# Installs the Hub clients that only the long tests of the mirror use, under .tools. `npm run test:long` runs it, after
# scripts/install-tools.sh has made .tools/python.
set -euo pipefail
cd "$(dirname "$0")/.."

[ -x .tools/llama/bin/llama-completion ] || micromamba create -y -q -p "$PWD/.tools/llama" -c conda-forge 'llama.cpp=*=cpu*'

# This environment adds to .tools/python, whose torch and transformers it uses.
[ -x .tools/hub-clients/bin/python ] || .tools/python/bin/python -m venv --system-site-packages .tools/hub-clients
.tools/hub-clients/bin/python -m pip install -q --no-compile diffusers==0.44.0 gguf==0.19.0 sentence-transformers==6.3.0

# This is the last huggingface_hub that is built on requests. Unlike today's, it resumes in a later run.
[ -x .tools/hub-0/bin/python ] || .tools/python/bin/python -m venv .tools/hub-0
.tools/hub-0/bin/python -m pip install -q --no-compile huggingface_hub==0.36.2
