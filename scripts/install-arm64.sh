#!/usr/bin/env bash
# Installs what test/interop/arm64.test.js needs: a cross compiler, an emulator, and Debian's Node for arm64, which is
# unpacked under .tools/arm64 with its libraries. `npm run test:long` runs it.
set -euo pipefail
cd "$(dirname "$0")/.."

compiler=g++-aarch64-linux-gnu
if [ "$(uname -m)" = aarch64 ]; then compiler=g++; fi
DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends \
  debian-archive-keyring "$compiler" qemu-user >/dev/null
if [ -L .tools/arm64/lib ]; then exit; fi

# Debian 13 is the first with Node 20. This apt has lists of its own, so the system gains no source or architecture.
apt=$(mktemp -d)
trap 'rm -r "$apt"' EXIT
chmod 755 "$apt"
mkdir -p "$apt"/{lists,archives}/partial .tools/arm64
touch "$apt/status"
echo 'deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] http://deb.debian.org/debian trixie main' >"$apt/sources.list"
options=(
  -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64
  -o Dir::State="$apt" -o Dir::State::status="$apt/status" -o Dir::Cache="$apt"
  -o Dir::Etc::sourcelist="$apt/sources.list" -o Dir::Etc::sourceparts=/dev/null
)
apt-get "${options[@]}" update
apt-get "${options[@]}" install -y --download-only --no-install-recommends nodejs
for deb in "$apt"/archives/*.deb; do dpkg -x "$deb" .tools/arm64; done
# It comes last, and so also marks a finished install.
ln -s usr/lib .tools/arm64/lib
