#!/bin/sh
# Usage: install_promtool.sh FOLDER
# conda-forge's Prometheus lacks it. Debian's is unpacked, since installing that package would start a server.
set -eu
command -v promtool >/dev/null && exit 0
command -v apt-get >/dev/null || { echo "these tests need promtool on PATH; it comes with Prometheus" >&2; exit 1; }
target=$(realpath "$1")
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
chmod 777 "$scratch"  # apt downloads as a user of its own.
cd "$scratch"
[ "$(id -u)" != 0 ] || apt-get update -qq
apt-get download -qq prometheus
dpkg-deb --fsys-tarfile prometheus_*.deb | tar -x -C "$target" --strip-components 3 ./usr/bin/promtool
