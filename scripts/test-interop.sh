#!/usr/bin/env bash
# Runs the two slow suites side by side, since each spends much of its time waiting. It fails if either does.
set -uo pipefail
cd "$(dirname "$0")/.."

log=$(mktemp)
trap 'rm -f "$log"' EXIT
npm run -s test:python >"$log" 2>&1 &
python=$!
npx vitest run --project interop --project slow
status=$?
wait "$python" || status=1
cat "$log"
npx vitest run --project chaos || status=1
if [ -n "${LONG_TESTS:-}" ]; then
  PATH=$PWD/.tools/node24/bin:$PATH node node_modules/vitest/vitest.mjs run --project unit --project slow || status=1
  npm run -s test:vllm || status=1
fi
exit "$status"
