#!/bin/sh
# Usage: run [PART...], or run python ARGUMENT...
# The kit's parts, cheapest first. Each ends within 8 minutes, and leaves what it found in $OUT.
#
#   instructions  each instruction that the interpreter models, on the card, with recordings
#   tests         the tests of the CUDA target
#   sanitizer     each kernel template under compute-sanitizer's checks of memory and of races
#   timings       Vitrify beside eager PyTorch and Inductor, as JSON
#
# `run python` starts Python among the kit's packages, tests and benchmarks.
set -u

OUT=$(realpath -m "${OUT:-gpu-kit-results}")
mkdir -p "$OUT"
folder=$(mktemp -d)
trap 'rm -rf "$folder"' EXIT
python=${PYTHON:-python3}
$python -m tarfile --filter data -e "$(dirname "$0")/contents.tar.xz" "$folder" && cd "$folder" || exit
export OUT PYTHONPATH="$PWD/site:$PWD" PYTHONUNBUFFERED=1
if [ "${1:-}" = python ]; then
  shift
  $python "$@"
  exit
fi

pytest="$python -m pytest -q -n ${JOBS:-$(nproc)} --max-worker-restart 64"
templates="tests/gpu/test_kernels.py tests/gpu/test_bulk.py -k not(bfloat16)"

run_part() {
  # shellcheck disable=SC2086 # The commands are split on purpose.
  case $1 in
  instructions)
    mkdir recorded
    RECORDINGS=recorded timeout 470 $pytest -n 0 tests/gpu/means/test_instructions.py \
      tests/gpu/means/test_copy_engine.py
    passed=$?
    tar cf "$OUT/recorded.tar" recorded && return $passed
    ;;
  tests)
    # A worker of xdist's has several threads, and so captures none of PyTorch's kernels.
    OMP_NUM_THREADS=2 timeout 370 $pytest tests/gpu --ignore tests/gpu/means \
      --ignore tests/gpu/test_race.py
    passed=$?
    timeout 100 $pytest -n 0 tests/gpu/test_race.py && return $passed
    ;;
  sanitizer)
    sanitize="timeout 235 compute-sanitizer --error-exitcode 1 --kernel-name kne=kernel"
    # Under it, xdist's workers never start.
    alone="$python -m pytest -q $templates"
    $sanitize --tool memcheck $alone && $sanitize --tool racecheck $alone
    ;;
  timings)
    timeout 470 $python -m benchmarks.gpu --engines eager vitrify reduce-overhead --together 27 \
      --timeout 400 --profile --json timings.json
    passed=$?
    cp timings.json "$OUT" && return $passed
    ;;
  *) echo "There is no part '$1'." && return 2 ;;
  esac
}

[ $# -gt 0 ] || set -- instructions tests sanitizer timings
status=0
for part; do
  outcome=passed
  run_part "$part" >"$OUT/$part.log" 2>&1 || outcome=FAILED status=1
  tail -n 30 "$OUT/$part.log"
  echo "== $part $outcome"
done
exit $status
