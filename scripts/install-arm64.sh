#!/usr/bin/env bash
# Installs what test/interop/arm64.test.js and python/tests/test_wheel.py need: compilers for arm64 and for musl, an
# emulator, and Debian's Node for arm64, which is unpacked under .tools/arm64 with its libraries. `npm run test:long`
# runs it.
set -euo pipefail
cd "$(dirname "$0")/.."

compiler=g++-aarch64-linux-gnu
if [ "$(uname -m)" = aarch64 ]; then compiler=g++; fi
DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends \
  debian-archive-keyring "$compiler" musl-tools qemu-user >/dev/null
lists=.tools/arm64/var/lib/dpkg/info
if [ -L .tools/arm64/lib ] && [ -d "$lists" ]; then exit; fi
rm -rf .tools/arm64

# Debian 13 is the first with Node 20. This apt has lists of its own, so the system gains no source or architecture.
apt=$(mktemp -d)
trap 'rm -r "$apt"' EXIT
chmod 755 "$apt"
mkdir -p "$apt"/{lists,archives}/partial "$lists"
touch "$apt/status"
echo 'deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] http://deb.debian.org/debian trixie main' >"$apt/sources.list"
options=(
  -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64
  -o Dir::State="$apt" -o Dir::State::status="$apt/status" -o Dir::Cache="$apt"
  -o Dir::Etc::sourcelist="$apt/sources.list" -o Dir::Etc::sourceparts=/dev/null
)
apt-get "${options[@]}" update
apt-get "${options[@]}" install -y --download-only --no-install-recommends nodejs
# The list of each package's files leads a wheel's build from a library to its licence.
for deb in "$apt"/archives/*.deb; do
  dpkg -X "$deb" .tools/arm64 | cut -c2- >"$lists/$(dpkg -f "$deb" Package).list"
done
# It comes last, and so also marks a finished install.
ln -s usr/lib .tools/arm64/lib
