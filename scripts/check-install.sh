#!/usr/bin/env bash
# Installs the package outside the checkout as users do, and runs it. It packs, so it rebuilds dist.
set -euo pipefail
cd "$(dirname "$0")/.."
checkout=$PWD
work=$(mktemp -d)
trap 'wait; rm -rf "$work"' EXIT

# `npm run` sets variables that a user's shell lacks.
for name in $(compgen -e | grep -E '^(npm_(package|lifecycle)_|npm_config_local_prefix|TENSORSWAP_)'); do unset "$name"; done
export TENSORSWAP_HOME=$work/home TENSORSWAP_LISTEN=127.0.0.1:0 TENSORSWAP_LANE_PORT=0
# Each install compiles the same sources. Where there is ccache, only the first pays for that.
export PATH=/usr/lib/ccache:$PATH
platform=$(node -p 'process.platform + "-" + process.arch')
prebuilt=prebuilds/$platform/tensorswap.node
node_types=@types/node@$(node -p 'require("@types/node/package.json").version')

mkdir "$work/no-compiler"
for program in node npm sh; do ln -s "$(command -v "$program")" "$work/no-compiler"; done

fail() { echo "check-install: $*" >&2 && exit 1; }
quietly() {
  local output
  output=$("$@" 2>&1) || fail "$* failed:"$'\n'"$output"
}
project() { mkdir "$work/$1" && cd "$work/$1" && echo '{ "type": "module" }' >package.json; }
add() { quietly npm install --prefer-offline --no-audit --no-fund "$@"; }
add_without_compiler() { PATH=$work/no-compiler add "$@"; }

doctor_says() {
  local line
  line=$(node_modules/.bin/tensorswap doctor 2>/dev/null | grep ' addon ')
  [[ $line =~ $1 ]] || fail "in $PWD, doctor says: $line"
}
demo_runs() { quietly node_modules/.bin/tensorswap demo; }
library_works() {
  cp "$checkout/test/install/consumer.ts" .
  quietly "$checkout/node_modules/.bin/tsc" --strict --module nodenext --target es2023 --types node consumer.ts
  quietly node consumer.js
}

make_repository() (
  mkdir "$work/repository"
  git ls-files -z --cached --others --exclude-standard | tar -c --null --ignore-failed-read -T - | tar -x -C "$work/repository"
  cd "$work/repository"
  git init -q && git add -A && git -c user.name=check -c user.email=check@localhost commit -qm 'The working tree'
)

from_git() {
  project from-git
  add "git+file://$work/repository" "$node_types"
  doctor_says '^ok +addon +loaded'
  demo_runs
  library_works
  echo 'ok: from a git URL'
}

# Installs the tarball with its prebuild changed by a command.
add_altered() {
  local name=$1
  mkdir "$work/$name" && tar -xzf "$tarball" -C "$work/$name"
  (cd "$work/$name/package" && "${@:2}")
  tar -czf "$work/$name.tgz" -C "$work/$name" package
  add_without_compiler "$work/$name.tgz"
}

from_tarball() {
  quietly npm pack --pack-destination "$work"
  tarball=$(echo "$work"/tensorswap-*.tgz)
  local expected="(bin/)?package.json|README.md|CHANGELOG.md|LICENSE|binding.gyp|$prebuilt|native/[a-z0-9-]+\.(cc|h)|bin/[a-z-]+\.js"
  expected+='|scripts/(build-addon|store-bytecode).js|dist/command/[^/]+\.(cjs|txt)|dist/[a-z0-9/-]+\.(c?js|d\.ts)'
  if tar -tzf "$tarball" | grep -Evx "package/($expected)"; then fail 'the tarball holds those stray files'; fi

  project from-tarball
  add_without_compiler "$tarball" "$node_types"
  [ ! -e node_modules/tensorswap/build ] || fail 'the install tried to compile, though it had a prebuild'
  [ -f node_modules/tensorswap/dist/command/bytecode-*/main.cjs ] || fail 'the install stored no bytecode'
  doctor_says '^ok +addon +loaded'
  demo_runs
  library_works
  echo 'ok: from the tarball, with no compiler'

  add_altered other-platform mv "prebuilds/$platform" prebuilds/other-platform
  doctor_says "^warning +addon +not in use: .*none is prebuilt for $platform"
  demo_runs
  echo 'ok: with no compiler and no matching binary'

  add_altered other-libc sed -i 's/libc\.so/libq.so/g' "$prebuilt"
  doctor_says '^warning +addon +not in use: .*does not load .*libq\.so'
  demo_runs
  echo 'ok: with no compiler and a binary for another C library'

  add --ignore-scripts "$tarball"
  doctor_says '^ok +addon +loaded'
  echo 'ok: with --ignore-scripts'
}

python_wheel() {
  local python=$checkout/.tools/python/bin/python venv=$work/venv wheel packages tag
  git clone -q "$work/repository" "$work/clone"
  cd "$work/clone"
  mkdir -p dist/command && echo 'process.exit(3)' | tee dist/command/main.cjs >dist/command/stale.cjs
  quietly "$python" -m pip wheel --no-deps -w "$work/wheels" ./python
  if git status --porcelain --ignored | grep -Evx '!! (dist|python/wheel_build/__pycache__)/'; then
    fail 'building the wheel changed those in the clone'
  fi
  wheel=$(echo "$work"/wheels/*.whl)

  "$python" -m venv --without-pip "$venv"
  quietly "$python" -m pip --python "$venv/bin/python" install "$wheel"
  packages=$(echo "$venv"/lib/python3.??/site-packages)
  diff -r -x __pycache__ python/src/tensorswap "$packages/tensorswap" || fail 'the wheel differs from the source'
  [ ! -e "$packages/_tensorswap_command/dist/command/stale.cjs" ] || fail "the wheel has the clone's old dist"
  wait "$git_check"
  quietly "$venv/bin/python" "$checkout/test/install/use-wheel.py" \
    "$("$python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))')" "$(command -v node)" "$work/from-git/node_modules/tensorswap/bin/tensorswap.js"

  # auditwheel counts the needs that a carried library meets, so it gives the same tag only where none is carried.
  if [ ! -e "$packages/_tensorswap_command/lib" ]; then
    tag=$("$python" -m auditwheel show --json "$wheel" | node -p 'JSON.parse(fs.readFileSync(0)).overall_tag')
    [[ $wheel == *-py3-none-$tag.whl ]] || fail "auditwheel gives $wheel the tag $tag"
  fi
  echo "ok: ${wheel##*/}, with no Node and no compiler"
}

make_repository
from_git &
git_check=$!
from_tarball &
tarball_check=$!
python_wheel
wait "$tarball_check"
