"""Offloaded weights leave memory, and the model goes on as if they had not."""

import copy
import io
import resource
import tempfile
from pathlib import Path

import pytest
import torch
from checks import assert_runs_like_eager, assert_same, can_offload, compile_fully
from footprint import collect, resident_bytes
from torch import nn

import vitrify
from vitrify import _core
from vitrify.execution import offload, writes

pytestmark = [pytest.mark.filterwarnings("error:offload_weights"), can_offload]


def build():
    return nn.Sequential(nn.Linear(512, 1024), nn.ReLU(), nn.Linear(1024, 512)).eval()


def example():
    return torch.randn(3, 512)


def share_in_memory(model):
    parameters = list(model.parameters())
    return sum(map(offload.resident_bytes, parameters)) / sum(
        weight.nbytes for weight in parameters
    )


def files_in(folder):
    collect()
    lines = Path("/proc/self/maps").read_text().splitlines()
    return {line.split()[4] for line in lines if f" {folder}/" in line}


def offloaded(model, folder, x=None):
    """Compiles a model, and checks it against a copy, so that nothing else reads its weights."""
    twin, compiled = copy.deepcopy(model), compile_fully(model, offload_weights=folder)
    assert_runs_like_eager(compiled, twin, example() if x is None else x)
    return compiled, twin


def test_weights_leave_memory_and_calls_neither_bring_them_back_nor_prepare_again(
    tmp_path, monkeypatch
):
    prepared_from = []
    confirm = writes.confirm
    monkeypatch.setattr(writes, "confirm", lambda x: (prepared_from.append(x.shape), confirm(x)))
    model = build()
    assert share_in_memory(model) == 1
    compiled, twin = offloaded(model, tmp_path)
    assert prepared_from
    prepared_from.clear()
    for _ in range(3):
        assert_runs_like_eager(compiled, twin, example())
    assert not prepared_from
    assert share_in_memory(model) < 0.05


@pytest.mark.parametrize(("scheme", "share"), [("int8wo", 0.3), ("int4wo", 0.2)])
def test_little_more_than_the_codes_stays_in_the_process(tmp_path, scheme, share):
    def call(model):
        compile_fully(model, False, quantization=scheme, offload_weights=tmp_path)(example())

    with torch.no_grad():
        call(nn.Linear(512, 64))  # What the compiler itself takes is not counted.
        model = nn.Linear(512, 2**17)
        before = resident_bytes() - model.weight.nbytes
        call(model)
    assert resident_bytes() - before < share * model.weight.nbytes


def test_the_process_shrinks(tmp_path):
    model = nn.Sequential(*(nn.Linear(512, 512) for _ in range(64)))
    with torch.no_grad():
        compile_fully(model)(example())
        before, prepared = resident_bytes(), vitrify.statistics().prepared_bytes
        compile_fully(model, offload_weights=tmp_path)(example())
    assert vitrify.statistics().prepared_bytes <= prepared
    assert before - resident_bytes() > 0.6 * 64 * 512 * 512 * 4


def test_another_graph_of_the_model_writes_nothing(tmp_path):
    compiled, twin = offloaded(build(), tmp_path)
    files = files_in(tmp_path)
    assert_runs_like_eager(compiled, twin, torch.randn(5, 512))
    assert files_in(tmp_path) == files and len(files) == 2


def test_the_model_can_be_run_copied_saved_and_shared(tmp_path):
    model, x = build(), example()
    view = model[0].weight.detach()[100:]
    compiled, twin = offloaded(model, tmp_path)
    torch.save(model.state_dict(), file := io.BytesIO())
    file.seek(0)
    assert_same(torch.load(file), twin.state_dict())
    assert_same(model(x), twin(x))
    assert_same(copy.deepcopy(model)(x), twin(x))
    view.zero_()
    assert not model[0].weight[100:].any()
    model.share_memory()
    assert not files_in(tmp_path)
    with pytest.warns(RuntimeWarning, match="other processes"):
        assert_runs_like_eager(compiled, model, x)


CHANGES = {
    "load_state_dict": lambda m: m.load_state_dict(build().state_dict()),
    "one_element": lambda m: m[0].weight.detach()[77, 33].add_(5),
    "a_third_through_data": lambda m: m[0].weight.data[341:682].add_(0.1),
    "new_data": lambda m: setattr(m[0].weight, "data", m[0].weight.data * 2),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=list(CHANGES))
def test_a_change_is_seen_and_offloaded_in_turn(tmp_path, change):
    model = build()
    compiled, _ = offloaded(model, tmp_path)
    change(model)
    assert_runs_like_eager(compiled, copy.deepcopy(model), example())
    assert offload.resident_bytes(model[0].weight) < 0.05 * model[0].weight.nbytes
    assert len(files_in(tmp_path)) == 2


def test_tied_weights_share_one_file(tmp_path):
    model = nn.Sequential(nn.Embedding(8192, 256), nn.Linear(256, 8192))
    model[0].weight = model[1].weight
    compiled, twin = offloaded(model, tmp_path, torch.tensor([5]))
    assert share_in_memory(model) < 0.05 and len(files_in(tmp_path)) == 1
    assert_runs_like_eager(compiled, twin, torch.tensor([4000]))
    assert model[1].weight is model[0].weight


def test_the_files_have_no_names_and_go_with_the_model(tmp_path):
    model = build()
    offloaded(model, tmp_path)
    assert len(files_in(tmp_path)) == 2 and not list(tmp_path.iterdir())
    del model
    torch.compiler.reset()
    assert not files_in(tmp_path)


def test_a_mapped_checkpoint_is_offloaded_and_left_as_it_was(tmp_path):
    model, checkpoint = build(), tmp_path / "checkpoint.pt"
    torch.save(model.state_dict(), checkpoint)
    saved = checkpoint.read_bytes()
    model.load_state_dict(torch.load(checkpoint, mmap=True), assign=True)
    model[0].weight.data.mul_(2)
    _, twin = offloaded(model, tmp_path / "offloaded")
    assert share_in_memory(model) < 0.05
    assert_same(model.state_dict(), twin.state_dict())
    assert checkpoint.read_bytes() == saved


def test_memory_that_numpy_owns_is_left_alone(tmp_path):
    model = build()
    model[0].weight.data = torch.from_numpy(model[0].weight.detach().numpy().copy())
    with pytest.warns(RuntimeWarning, match="NumPy"):
        offloaded(model, tmp_path)
    assert len(files_in(tmp_path)) == 1


def test_without_room_the_weights_stay(tmp_path):
    model, limits = build(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, limits[1]))
    try:
        with pytest.warns(RuntimeWarning, match="leaves weights in memory.*too large"):
            _, twin = offloaded(model, tmp_path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not files_in(tmp_path)
    assert_same(model.state_dict(), twin.state_dict())


def test_a_folder_that_cannot_be_written_is_named(tmp_path):
    (tmp_path / "file").touch()
    with pytest.warns(RuntimeWarning, match="file/folder"):
        offloaded(build(), tmp_path / "file/folder")


@pytest.mark.skipif(not Path("/dev/shm").is_dir(), reason="needs a tmpfs")
def test_by_default_no_file_is_itself_in_memory(monkeypatch):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        with tempfile.TemporaryFile(dir=folder) as file:
            assert _core.is_held_in_memory(file.fileno())
        monkeypatch.setenv("VITRIFY_CACHE_DIR", folder)
        model = build()
        offloaded(model, True)
        assert not files_in(folder) and files_in("/var/tmp")


@pytest.mark.parametrize("is_absolute", [True, False])
def test_xdg_cache_home_counts_only_if_it_is_absolute(is_absolute, monkeypatch):
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        monkeypatch.chdir(folder)
        monkeypatch.delenv("VITRIFY_CACHE_DIR", raising=False)
        monkeypatch.setenv("HOME", folder)
        monkeypatch.setenv("XDG_CACHE_HOME", f"{folder}/xdg" if is_absolute else "xdg")
        model = build()
        offloaded(model, True)
        assert bool(files_in(f"{folder}/xdg/vitrify")) == is_absolute
        assert bool(files_in(f"{folder}/.cache/vitrify")) != is_absolute


def test_a_bad_setting_is_refused():
    with pytest.raises(vitrify.OptionError, match="True, False or a folder"):
        vitrify.options.parse({"offload_weights": 1})
