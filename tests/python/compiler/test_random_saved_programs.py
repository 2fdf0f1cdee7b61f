"""Random programs, exported for a small range of sizes, against eager at every one of them.

VITRIFY_RANDOM_GRAPHS says which seeds to run, as it does for test_random_graphs.py.
"""

import os
import pickle

import pytest
from generator import generate
from programs import inputs_of, judge
from torch.export import Dim

import vitrify

LENGTHS = range(2, 10)
SEEDS = range(*map(int, os.environ.get("VITRIFY_RANDOM_GRAPHS", "24").split(":")))


def export(program, call):
    def dims(line):
        sizes = zip(*(example.shape for example in line.examples), strict=True)
        return [Dim.AUTO(min=min(s), max=max(s)) if len(set(s)) > 1 else None for s in sizes]

    inputs, shapes = inputs_of(program, call), list(map(dims, program.inputs))
    return vitrify.export(program.module(), inputs, dynamic_shapes=shapes, **program.options)


def count_served(seed):
    """A size may be refused, at export or in its call, but never answered wrongly."""
    program = generate(seed, LENGTHS)
    print(f"seed {seed}\n{program}", flush=True)
    try:
        saved = pickle.loads(pickle.dumps(export(program, seed % len(LENGTHS))))
    except vitrify.CompilationError as refusal:
        print("refused:", refusal)
        return 0
    served = 0
    for call in range(len(LENGTHS)):
        inputs = inputs_of(program, call)
        try:
            results = saved(*inputs)
        except vitrify.InputError as refusal:
            print("refused:", refusal)
            continue
        judge(program, call, results, inputs)
        served += 1
    return served


@pytest.mark.filterwarnings("ignore::vitrify.AccuracyWarning")
def test_a_saved_program_gives_eagers_answer_at_every_size_that_it_takes():
    assert sum(map(count_served, SEEDS)) >= 0.8 * len(SEEDS) * len(LENGTHS)


def test_a_result_whose_size_was_traced_as_one_reaches_the_check_against_eager():
    with pytest.raises(vitrify.CompilationError, match="fails at the largest shape"):
        export(generate(160, LENGTHS), 0)
