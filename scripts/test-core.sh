#!/bin/sh
# Usage: test-core.sh PYTHON [PYTEST ARGUMENTS]
# Runs the tests of all that leans on PyTorch's private parts, which need no library of models.
set -eu

python=$1
shift
for topic in blocks capture control_flow decompositions gradients guards handover memory offload \
  options partition process recurrent shapes tracing updates weights writes; do
  set -- "$@" "tests/python/test_$topic.py"
done
for file in deploy/test_program export/test_export_branches export/test_export_calls \
  export/test_export_shapes operators/test_core_aten pipelines/test_afterwards \
  pipelines/test_compile production/test_compile_cache reports/test_explain; do
  set -- "$@" "tests/python/$file.py"
done
exec "$python" -m pytest "$@"
