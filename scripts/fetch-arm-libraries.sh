#!/bin/sh
# Usage: fetch-arm-libraries.sh FOLDER
# Unpacks the arm64 builds of Vitrify's dependencies under FOLDER. apt keeps its state for this in a
# folder of its own, so the machine's packages stay as they are, and root is not needed.
set -eu

root=$1
state=$(mktemp -d)
trap 'rm -rf "$state"' EXIT
mkdir -p "$root" "$state/lists/partial"
root=$(realpath "$root")
cd "$state"
touch status

apt_get() {
  apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o APT::Sandbox::User="$(id -un)" \
    -o Dir::State="$state" -o Dir::State::status="$state/status" -o Dir::Cache="$state" "$@"
}

# The release of LLVM that the machine's own build uses.
llvm=$(dpkg-query -W -f '${db:Status-Status} ${Package}\n' 'llvm-*-dev' |
  sed -n 's/^installed \(llvm-[0-9]*\)-dev$/\1/p' | sort -V | tail -n 1)

# One unreachable source fails the update, though the others may have all that is needed.
apt_get update || true
apt_get download "$llvm-dev" libzstd-dev zlib1g-dev libncurses-dev libfmt-dev '?name(^libfmt[0-9]+$)' \
  libxxhash-dev nlohmann-json3-dev libcli11-dev libgtest-dev libgmock-dev libpcre2-dev libutf8proc-dev
for package in *.deb; do dpkg-deb --extract "$package" "$root"; done

# These links lead to shared libraries that were not fetched. Without them, the static ones serve.
find "$root" -name '*.so' -xtype l -delete
# llvm-config describes the installation that it lies in, so the machine's own can stand in.
mkdir -p "$root/usr/lib/$llvm/bin" "$root/usr/bin"
cp "/usr/lib/$llvm/bin/llvm-config" "$root/usr/lib/$llvm/bin"
ln -sf "../lib/$llvm/bin/llvm-config" "$root/usr/bin"
