"""The cache, as a user meets it. tests/cpp/cpu/disk_cache_test.cpp has its faults one by one."""

import pytest
import torch
from checks import compile_fully, last_record
from footprint import collect
from serving import (
    SEVERAL_THREADS,
    output_of,
    perceptron,
    run_python,
    save_perceptron,
    start_python,
)
from torch import nn

from vitrify import _core
from vitrify.tools import cli

LOAD = """
    import resource, sys, numpy, vitrify

    if len(sys.argv) > 2:
        resource.setrlimit(resource.RLIMIT_FSIZE, (int(sys.argv[2]),) * 2)
    print(vitrify.load(sys.argv[1])(numpy.ones((64, 64), "float32"))[0].tolist())
"""


def entries(cache):
    return {path: path.stat().st_ino for path in cache.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A program's file, and what `LOAD` prints for it."""
    path = tmp_path_factory.mktemp("program") / "model.vitrify"
    expected = save_perceptron(path)(torch.ones(64, 64))[0]
    answer = run_python(LOAD, path, VITRIFY_CACHE_MB=0)
    assert list(map(float, answer[1:-1].split(","))) == pytest.approx(expected.tolist(), abs=1e-5)
    return path, answer


def test_several_processes_fill_it_at_once_and_the_next_compiles_nothing(saved, cache):
    path, answer = saved
    assert list(map(output_of, [start_python(LOAD, path) for _ in range(4)])) == [answer] * 4
    filled = entries(cache)
    assert {path.suffix for path in filled} == {".entry"}
    assert run_python(LOAD, path) == answer
    assert entries(cache) == filled


def test_damaged_entries_are_replaced(saved, cache):
    path, answer = saved
    run_python(LOAD, path)
    intact = {entry: entry.read_bytes() for entry in entries(cache)}
    for number, (entry, content) in enumerate(intact.items()):
        middle = len(content) // 2
        flipped = content[:middle] + bytes([content[middle] ^ 1]) + content[middle + 1 :]
        entry.write_bytes([flipped, content[:middle], b""][number % 3])
    assert run_python(LOAD, path) == answer
    assert {entry: entry.read_bytes() for entry in entries(cache)} == intact


def test_a_disk_without_room_and_a_missing_or_unwritable_home_cost_no_answer(saved, cache):
    path, answer = saved
    assert run_python(LOAD, path, 100) == answer
    assert not entries(cache)
    for home in (None, cache / "missing", "/proc"):
        variables = {"HOME": home, "VITRIFY_CACHE_DIR": None, "XDG_CACHE_HOME": None}
        assert run_python(LOAD, path, **variables) == answer
    assert not (cache / "missing").exists()


def compile_anew(model, x, **options):
    """What compiling took, once this process has forgotten all that it had compiled."""
    torch.compiler.reset()
    collect()
    actual = compile_fully(model, **options)(x)
    (segment,) = last_record().segments
    assert not segment.reused
    return actual, segment.report


def test_code_is_keyed_by_what_shapes_it_and_not_by_weights(cache, monkeypatch):
    def compiles(model, x, **options):
        actual, report = compile_anew(model, x, **options)
        torch.testing.assert_close(actual, model(x), atol=0.05 if options else 1e-5, rtol=1e-4)
        return report.kernels_compiled > 0

    x = torch.randn(11, 64)
    assert compiles(perceptron(52), x)
    assert not compiles(perceptron(52), x)
    assert compiles(perceptron(52), x[:10])
    assert compiles(perceptron(52), x, quantization="int8wo")
    other = perceptron(52)
    other[2].eps = 0.5
    assert compiles(other, x)
    isa = _core.host_isa()
    monkeypatch.setenv("VITRIFY_ISA", "neon" if isa.startswith("neon") else "sse4")
    assert compiles(perceptron(52), x) == (_core.host_isa() != isa)


def test_timings_are_keyed_by_the_number_of_threads(cache):
    def times(threads):
        torch.set_num_threads(threads)
        return compile_anew(model, x, max_autotune=True)[1].alternatives_timed > 0

    model, x = nn.Conv2d(32, 32, 3).requires_grad_(False), torch.randn(1, 32, 30, 30)
    assert [times(1), times(1), times(SEVERAL_THREADS)] == [True, False, True]


def test_the_command_shows_and_clears_it_and_spares_other_files(cache, capsys):
    compile_anew(perceptron(53), torch.randn(11, 64))
    count = len(entries(cache))
    others = [cache / "notes.txt", next(iter(entries(cache))).with_name("notes.entry")]
    for other in others:
        other.write_text("mine")

    assert cli.main(["cache"]) == 0
    shown = capsys.readouterr().out
    assert f"{cache}/kernels: {count} entries" in shown and "256 MB" in shown
    assert cli.main(["cache", "clear"]) == 0
    assert ": 0 entries" in capsys.readouterr().out
    assert set(entries(cache)) == set(others)


def test_the_command_says_what_is_wrong(cache, capsys, monkeypatch):
    (cache / "kernels").mkdir(parents=True)
    (cache / "kernels").chmod(0o777)
    assert cli.main(["cache"]) == 0
    assert "is not used" in capsys.readouterr().out
    (cache / "kernels").chmod(0o700)
    monkeypatch.setenv("VITRIFY_CACHE_MB", "much")
    assert cli.main(["cache"]) == 2
    assert "VITRIFY_CACHE_MB" in capsys.readouterr().err


def test_a_folder_that_was_opened_to_its_group_is_closed_again_and_used(cache):
    x = torch.randn(11, 64)
    compile_anew(perceptron(54), x)
    for path in (cache, *cache.rglob("*")):
        path.chmod(path.stat().st_mode | (0o2070 if path.is_dir() else 0o060))
    assert compile_anew(perceptron(54), x)[1].kernels_compiled > 0
    assert compile_anew(perceptron(54), x)[1].kernels_compiled == 0


def test_a_folder_that_cannot_be_trusted_is_announced(cache):
    (cache / "kernels").mkdir(parents=True)
    (cache / "kernels").chmod(0o777)
    with pytest.warns(RuntimeWarning, match="does not use its cache"):
        compile_anew(perceptron(55), torch.randn(11, 64))
