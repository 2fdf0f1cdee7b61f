#!/bin/sh
# Usage: test-each-isa.sh PYTHON [PYTEST ARGUMENTS]
# Runs the compiler's Python tests, the pretrained models among them, under each instruction set
# that this processor has, with no compiler on PATH.
set -eu

python=$1
shift
case $(uname -m) in
x86_64) isas="sse4 avx2 avx2_vnni avx512 avx512_vnni avx512_bf16 avx512_amx" ;;
*) isas="neon neon_dot neon_i8mm" ;;
esac

for isa in $isas; do
  # VITRIFY_ISA is a ceiling, so a processor that lacks a set answers with a lesser one.
  chosen=$(VITRIFY_ISA=$isa "$python" -c 'from vitrify import _core; print(_core.host_isa())')
  if [ "$chosen" = "$isa" ]; then
    echo "VITRIFY_ISA=$isa"
    env VITRIFY_ISA="$isa" PATH= "$python" -m pytest --ignore-glob='*/test_bench*' "$@"
  fi
done
