#!/usr/bin/env bash
# Usage: install-system-packages.sh PYTHON [sanitizers | emulators | cluster]
# Installs the Debian or Ubuntu packages that are missing, as root or through sudo. The second word
# adds those of a slow target, once the usual ones are there.
set -euo pipefail

python=$1
llvm_packages=(llvm-20-dev llvm-19-dev llvm-18-dev)
required=(
  g++ cmake ninja-build libfmt-dev libxxhash-dev libgtest-dev libgmock-dev
  nlohmann-json3-dev libcli11-dev libpcre2-dev libutf8proc-dev
  libzstd-dev zlib1g-dev      # LLVM's static libraries call these.
  libgl1 libglib2.0-0 libxcb1 # OpenCV, which the docTR workloads import, loads these.
)
optional=(ccache mold) # These only shorten the build.

fail() {
  printf '%s\n' "" "$@" "" >&2
  exit 1
}

if ! command -v apt-get >/dev/null; then
  echo "This is not Debian or Ubuntu, so no system package is installed. The build needs the" \
    "equivalents of: ${required[*]}, one of ${llvm_packages[*]}, and Python's headers." >&2
  exit 0
fi

# A renamed package still provides its old name, so both are listed.
installed_names=$(dpkg-query -W -f '${db:Status-Status} ${Package} ${Provides}\n' |
  grep '^installed' | tr -s ', ' '\n')
installed() { grep -qxF "$1" <<<"$installed_names"; }
absent() { ! installed "$1"; }
offered() { [[ $(LC_ALL=C apt-cache policy "$1") =~ Candidate:\ [0-9] ]]; }

# Usage: matching TEST PACKAGE...
matching() {
  local package
  for package in "${@:2}"; do
    if "$1" "$package"; then echo "$package"; fi
  done
}

if ! "$python" -c 'import ensurepip, os, sysconfig
assert os.path.exists(sysconfig.get_path("include") + "/Python.h")' 2>/dev/null; then
  required+=(python3 python3-venv python3-dev)
fi

llvm=$(matching installed "${llvm_packages[@]}" | sed -n 1p)
case ${2-} in
sanitizers) required+=("clang-${llvm//[^0-9]/}" "libclang-rt-${llvm//[^0-9]/}-dev") ;;
emulators) required+=(qemu-user g++-aarch64-linux-gnu) ;;
cluster) required+=(iproute2 mount util-linux) ;;
esac

mapfile -t missing < <(matching absent "${required[@]}")
mapfile -t wanted < <(matching absent "${optional[@]}")
if [[ -n $llvm && ${#missing[@]} == 0 && ${#wanted[@]} == 0 ]]; then exit 0; fi

apt_get() {
  local command=(env DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=300 "$@")
  if ((EUID == 0)); then
    "${command[@]}"
  elif ! command -v sudo >/dev/null; then
    return 1
  elif [[ -t 0 ]]; then
    sudo "${command[@]}"
  else
    sudo -n "${command[@]}"
  fi
}

# One unreachable source fails the update, though the others may have all that is needed.
if apt_get update; then updated=true; else updated=false; fi

if [[ -z $llvm ]]; then
  mapfile -t on_offer < <(matching offered "${llvm_packages[@]}")
  if [[ ${#on_offer[@]} == 0 ]] && $updated; then
    fail "Vitrify needs LLVM 18 or later, which this release does not offer. LLVM's own" \
      "repository has it. Type this, and run make again:" "" \
      "    wget https://apt.llvm.org/llvm.sh && sudo bash llvm.sh 19 && sudo apt-get install llvm-19-dev"
  fi
  # With no package lists to ask, name the version that the most releases have.
  missing+=("${on_offer[0]:-llvm-19-dev}")
fi

if ((${#missing[@]})); then
  echo "Installing ${missing[*]}"
  apt_get install -y --no-install-recommends "${missing[@]}" ||
    fail "Some system packages could not be installed. Type this, and run make again:" "" \
      "    sudo apt-get update && sudo apt-get install ${missing[*]} ${wanted[*]}"
fi
for package in "${wanted[@]}"; do
  apt_get install -y --no-install-recommends "$package" ||
    echo "Going on without $package. For faster builds: sudo apt-get install $package" >&2
done
