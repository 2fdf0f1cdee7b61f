"""A call whose work repeats is one CUDA graph, and nothing else about it changes."""

import gc
from concurrent.futures import ThreadPoolExecutor

import pytest
import standin_control
import torch
from gpu_checks import assert_near, compile_on_gpu, kernels_of, on_gpu
from torch import nn, randn

pytestmark = [pytest.mark.caching, pytest.mark.usefixtures("no_gradients")]


def network():
    return nn.Sequential(
        nn.Conv2d(8, 8, 3), nn.ReLU(), nn.Flatten(), *(nn.Linear(72, 72) for _ in range(4))
    ).eval()


def counted(function, *inputs):
    standin_control.reset_counters()
    function(*inputs)
    return standin_control.counters()


def test_replays_follow_new_inputs_and_weights_and_overwrite_no_result():
    model = network()
    twin = on_gpu(model)
    compiled, results = compile_on_gpu(twin), []
    for step in range(6):
        x = randn(2, 8, 5, 5)
        if step >= 4:
            for each in (model, twin):
                each[0].weight.mul_(2)
                each[3].weight = nn.Parameter(each[3].weight.flip(0))
        results.append((compiled(on_gpu(x)), model(x)))
    for actual, expected in results:
        assert_near(actual, expected)


class Chained(nn.Module):
    """Each left side comes from the kernel before, and so does the last right side."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(*(nn.Linear(128, 128) for _ in range(3)))

    def forward(self, x):
        return x @ self.layers(x).T


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("scheme", [None, "int4wo"])
def test_replayed_products_wait_for_what_the_last_kernel_writes(scheme, dtype):
    compiled = compile_on_gpu(on_gpu(Chained().to(dtype)), quantization=scheme)
    x = on_gpu(randn(8, 128, dtype=dtype))
    first, *replayed = (compiled(x).cpu() for _ in range(4))
    assert first.count_nonzero() and all(torch.equal(each, first) for each in replayed)


@pytest.mark.standin
def test_a_repeated_call_is_one_launch_and_updates_only_what_moved():
    compiled, inputs = (
        compile_on_gpu(on_gpu(network())),
        on_gpu([randn(2, 8, 5, 5) for _ in range(2)]),
    )
    assert counted(compiled, inputs[0]).graph_launches == 0
    for _ in range(2):
        compiled(inputs[0])
    same, other = counted(compiled, inputs[0]), counted(compiled, inputs[1])
    assert (same.launches, same.graph_launches, same.node_updates, same.waits) == (0, 1, 0, 0)
    assert (other.launches, other.graph_launches, other.node_updates) == (0, 1, 1)


@pytest.mark.standin
@pytest.mark.parametrize(
    ("capability", "driver", "is_early"), [(90, None, True), (90, 12020, False), (89, None, False)]
)
def test_from_hopper_on_each_kernel_starts_before_the_last_ends(
    capability, driver, is_early, plan_for
):
    plan_for(capability, driver=driver)
    compiled, x = compile_on_gpu(on_gpu(network())), on_gpu(randn(2, 8, 5, 5))
    compiled(x)
    edges = counted(compiled, x).early_starts
    assert edges == is_early * (len(kernels_of(compiled, x)) - 1)


@pytest.mark.standin
def test_growing_sizes_share_a_graph_and_graphs_go_with_their_model():
    gc.collect()
    before, model = standin_control.live_graphs(), network()
    compiled = compile_on_gpu(on_gpu(model), dynamic=True)
    for batch in range(2, 12):
        x = randn(batch, 8, 5, 5)
        assert_near(compiled(on_gpu(x)), model(x))
    assert standin_control.live_graphs() == before + 1
    del compiled
    torch.compiler.reset()
    gc.collect()
    assert standin_control.live_graphs() <= before


@pytest.mark.standin
def test_the_graphs_of_a_program_are_bounded_and_hold_no_memory():
    compiled = compile_on_gpu(lambda x: ((x @ x.T).softmax(0) @ x).softmax(1), dynamic=True)
    compiled(on_gpu(randn(2, 8)))
    graphs, memory = standin_control.live_graphs(), torch.cuda.memory_allocated()
    with standin_control.skipping_kernels():
        for rows in [*range(9, 90)] * 3:
            compiled(torch.empty(rows, 8, device="cuda"))
    assert 32 < standin_control.live_graphs() - graphs <= 64
    assert torch.cuda.memory_allocated() == memory


def test_a_bad_index_in_a_replay_raises_in_its_own_call():
    model = nn.Sequential(nn.Embedding(9, 16), *(nn.Linear(16, 16) for _ in range(3)))
    compiled, ids = compile_on_gpu(on_gpu(model)), torch.tensor([1, 8])
    for _ in range(3):
        compiled(on_gpu(ids))
    with pytest.raises(IndexError):
        compiled(on_gpu(ids + 1))
    assert_near(compiled(on_gpu(ids)), model(ids))
    if standin_control.is_active():
        assert counted(compiled, on_gpu(ids)).graph_launches == 1
        assert standin_control.pending() == 3


@pytest.mark.standin
def test_all_the_steps_of_a_recurrent_layer_are_one_graph():
    model, x = nn.GRU(8, 8), randn(6, 2, 8)
    twin = on_gpu(model)
    compiled = compile_on_gpu(lambda x: twin(x)[0])
    for _ in range(4):
        assert_near(compiled(on_gpu(x)), model(x)[0])
    counts = counted(compiled, on_gpu(x))
    assert (counts.launches, counts.graph_launches) == (0, 1)


def test_threads_and_streams_replay_at_once():
    model = network()
    compiled = compile_on_gpu(on_gpu(model))

    @torch.no_grad()
    def serve(number):
        with torch.cuda.stream(torch.cuda.Stream() if number % 2 else None):
            for x in randn(5, 2, 8, 5, 5):
                assert_near(compiled(on_gpu(x)), model(x))

    serve(0)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(serve, range(4)))
