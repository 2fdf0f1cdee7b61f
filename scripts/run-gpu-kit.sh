#!/bin/sh
# Usage: run [PART...]
# The kit's parts, cheapest first. Each ends within 8 minutes, and leaves what it found in $OUT.
#
#   instructions  each instruction that the interpreter models, on the card, with recordings
#   tests         the tests of the CUDA target
#   sanitizer     each kernel template under compute-sanitizer's checks of memory and of races
#   timings       Vitrify beside eager PyTorch and Inductor, as JSON
set -u

OUT=$(realpath -m "${OUT:-gpu-kit-results}")
mkdir -p "$OUT"
cd "$(dirname "$0")" || exit
export OUT PYTHONPATH="$PWD/site" PYTHONDONTWRITEBYTECODE=1
python=${PYTHON:-python3}
pytest="$python -m pytest -q -p no:cacheprovider"
templates="tests/gpu/test_kernels.py -k not(bfloat16)"

run_part() {
  # shellcheck disable=SC2086 # The commands are split on purpose.
  case $1 in
  instructions) timeout 470 $pytest tests/gpu/means/test_instructions.py ;;
  tests) timeout 470 $pytest tests/gpu --ignore tests/gpu/means -k "not (test_the_command_needs or test_c_takes)" ;;
  sanitizer)
    sanitize="timeout 235 compute-sanitizer --error-exitcode 1 --kernel-name kne=kernel"
    $sanitize --tool memcheck $pytest $templates && $sanitize --tool racecheck $pytest $templates
    ;;
  timings) timeout 470 $python ${TIMINGS:--m benchmarks.gpu --engines eager vitrify int8dq reduce-overhead} --json "$OUT/timings.json" ;;
  *) echo "There is no part '$1'." && return 2 ;;
  esac
}

[ $# -gt 0 ] || set -- instructions tests sanitizer timings
status=0
for part; do
  outcome=passed
  run_part "$part" >"$OUT/$part.log" 2>&1 || outcome=FAILED status=1
  tail -n 25 "$OUT/$part.log"
  echo "== $part $outcome"
done
exit $status
