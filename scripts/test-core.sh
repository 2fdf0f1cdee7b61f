#!/bin/sh
# Usage: test-core.sh PYTHON [PYTEST ARGUMENTS]
# Runs the tests of all that leans on PyTorch's private parts, which need no library of models.
set -eu

python=$1
shift
set -- "$@" tests/python/operators/test_core_aten.py tests/python/pipelines/test_compile.py \
  tests/python/pipelines/test_afterwards.py tests/python/test_tracing.py \
  tests/python/reports/test_explain.py
for topic in control_flow decompositions gradients memory offload options partition process \
  recurrent shapes updates weights; do
  set -- "$@" "tests/python/test_$topic.py"
done
exec "$python" -m pytest "$@"
