#!/usr/bin/env bash
# Writes the text of `npm run bench -- diloco` to .tools/prose.txt: the King James Bible, which is 4.3 MB and in the
# public domain. Debian packs it in a form that only its own reader opens, so both are unpacked, and neither installed.
set -euo pipefail
cd "$(dirname "$0")/.."
[ ! -s .tools/prose.txt ] || exit 0

debs=$(mktemp -d)
trap 'rm -r "$debs"' EXIT
(cd "$debs" && apt-get download -qq bible-kjv bible-kjv-text)
for deb in "$debs"/*.deb; do dpkg -x "$deb" "$debs"; done
mkdir -p .tools
"$debs/usr/bin/bible" -p "$debs/usr/lib" -l100000 gen1:1-rev22:21 >.tools/prose.txt.partial
mv .tools/prose.txt.partial .tools/prose.txt
