"""A call keeps to PyTorch's streams, allocator and devices, and survives what goes wrong."""

import gc
from concurrent.futures import ThreadPoolExecutor

import pytest
import standin_control
import torch
from checks import compile_partly, left_to_torch
from gpu_checks import GPU, assert_near, compile_on_gpu, on_gpu
from torch import nn, randn

import vitrify

pytestmark = [pytest.mark.caching, pytest.mark.usefixtures("no_gradients")]


def small_network():
    return nn.Sequential(nn.Conv2d(4, 8, 3), nn.ReLU(), nn.Flatten(), nn.Linear(72, 8)).eval()


@pytest.fixture
def network():
    """The model on the CPU, and compiled on the GPU."""
    model = small_network()
    return model, compile_on_gpu(on_gpu(model))


def image():
    return randn(2, 4, 5, 5)


def waits_in(function, *inputs):
    standin_control.reset_counters()
    function(*inputs)
    return standin_control.counters().waits


def test_work_goes_to_the_current_stream_and_prepared_weights_serve_any(network):
    model, compiled = network
    x = image()
    given, results = on_gpu(x), []
    torch.cuda.synchronize()
    streams = [torch.cuda.Stream() for _ in range(2)]
    for stream in streams:
        with torch.cuda.stream(stream):
            results.append(compiled(given))
    if standin_control.is_active():
        assert {each.stream for each in standin_control.launches()[-2:]} == {stream.cuda_stream}
    # The later stream first, which must wait for the weights that the earlier one prepares.
    for stream, result in zip(streams[::-1], results[::-1], strict=True):
        with torch.cuda.stream(stream):
            assert_near(result, model(x))


def test_all_memory_is_pytorchs_and_a_call_keeps_only_its_result(network):
    _, compiled = network
    x = on_gpu(image())
    gc.collect()
    before, held = torch.cuda.memory_allocated(), vitrify.statistics().prepared_bytes
    compiled(x)
    prepared = torch.cuda.memory_allocated()
    assert prepared - before >= vitrify.statistics().prepared_bytes - held > 0
    torch.cuda.reset_peak_memory_stats()
    compiled(x)
    assert torch.cuda.max_memory_allocated() > torch.cuda.memory_allocated() == prepared


@pytest.mark.standin
def test_a_call_does_not_wait(network):
    _, compiled = network
    x = on_gpu(image())
    compiled(x)
    assert waits_in(compiled, x) == 0
    assert standin_control.pending() > 0


@pytest.mark.standin
def test_indices_and_loops_that_follow_from_sizes_are_checked_only_once():
    layer = on_gpu(nn.GRU(8, 8))
    compiled = compile_on_gpu(lambda x: layer(x[torch.arange(5, device=GPU) // 2])[0])
    x = on_gpu(randn(3, 2, 8))
    compiled(x)
    assert waits_in(compiled, x) == 0


@pytest.mark.standin
def test_a_call_with_indices_waits_only_for_their_kernel():
    model = on_gpu(nn.Sequential(nn.Embedding(9, 16), nn.Linear(16, 16), nn.Linear(16, 16)))
    compiled, ids = compile_on_gpu(model), on_gpu(torch.tensor([1, 8]))
    compiled(ids)
    assert waits_in(compiled, ids) == 1
    assert standin_control.pending() == 2


def test_a_bad_index_raises_writes_nothing_later_and_spoils_nothing():
    def look_up(table, ids, cache):
        rows = table[ids]
        cache.copy_(rows)
        return rows * 2

    compiled, table = compile_on_gpu(look_up), randn(5, 8)
    cache = torch.zeros(2, 8, device=GPU)
    with pytest.raises(IndexError):
        compiled(on_gpu(table), on_gpu(torch.tensor([1, 5])), cache)
    assert not cache.cpu().any()
    assert_near(compiled(on_gpu(table), on_gpu(torch.tensor([1, 4])), cache), table[[1, 4]] * 2)
    with pytest.raises(ZeroDivisionError):
        compile_on_gpu(lambda a: a // (a - 1))(on_gpu(torch.arange(3)))


def test_out_of_memory_is_pytorchs_error_and_the_model_still_works():
    def spread(x):
        wide = (x[:, None] * x).exp()
        return wide.sum(0) + wide.sum(1)

    compiled, x = compile_on_gpu(spread, dynamic=True), torch.rand(8)
    assert_near(compiled(on_gpu(x)), spread(x))
    with pytest.raises(torch.OutOfMemoryError):
        compiled(torch.empty(2**19, device=GPU))
    assert_near(compiled(on_gpu(x)), spread(x))


@pytest.mark.standin
def test_a_driver_that_is_out_of_memory_gives_the_same_error(network):
    model, compiled = network
    x = image()
    compiled(on_gpu(x))
    with (
        standin_control.failing("cuLaunchKernel", 2, after=1),
        standin_control.failing("cuGraphLaunch", 2),
        pytest.raises(torch.OutOfMemoryError),
    ):
        compiled(on_gpu(x))
    assert_near(compiled(on_gpu(x)), model(x))


def test_a_captured_call_replays_on_new_inputs_and_new_weights():
    model = on_gpu(small_network())
    compiled, given = compile_on_gpu(model), on_gpu(image())
    compiled(given)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = compiled(given)
    for _ in range(2):
        x = image()
        given.copy_(x)
        model[0].weight.mul_(2)
        graph.replay()
        assert_near(result, on_gpu(model, "cpu")(x))


def test_eager_can_still_be_captured_on_weights_that_are_watched():
    model, x = on_gpu(small_network()), on_gpu(image())
    compile_on_gpu(model)(x)
    copies = [torch.empty_like(weight) for weight in model.parameters()]
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for copy, weight in zip(copies, model.parameters(), strict=True):
            copy.copy_(weight)
    graph.replay()
    assert all(map(torch.equal, copies, model.parameters()))
    assert torch.equal(torch._lazy_clone(model[0].weight), copies[0])


def test_a_bad_index_in_a_replay_is_reported_by_the_next_call():
    compiled = compile_on_gpu(lambda table, ids: table[ids] + 1)
    table, ids = on_gpu((randn(5, 8), torch.tensor([1, 2])))
    compiled(table, ids)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        compiled(table, ids)
    ids.fill_(9)
    graph.replay()
    torch.cuda.synchronize()
    ids.fill_(0)
    with pytest.raises(IndexError, match="replayed"):
        compiled(table, ids)
    assert_near(compiled(table, ids), table[[0, 0]] + 1)


def test_threads_call_at_once_each_on_its_own_stream(network):
    model, compiled = network
    inputs = [image() for _ in range(12)]
    compiled(on_gpu(inputs[0]))

    def serve(x):
        with torch.no_grad(), torch.cuda.stream(torch.cuda.Stream()):
            return compiled(x.to(GPU)).cpu()

    with ThreadPoolExecutor(4) as pool:
        for x, actual in zip(inputs, pool.map(serve, inputs), strict=True):
            torch.testing.assert_close(actual, model(x))


@pytest.mark.skipif(torch.cuda.device_count() < 4, reason="it needs four GPUs")
def test_stages_on_three_other_devices_leave_the_first_alone():
    stages = [small_network(), nn.Linear(8, 8), nn.Sequential(nn.Linear(8, 8), nn.Tanh())]
    placed = [on_gpu(stage, f"cuda:{i + 1}") for i, stage in enumerate(stages)]

    def pipeline(x):
        for i, stage in enumerate(placed):
            x = stage(x.to(f"cuda:{i + 1}"))
        return x

    x = image()
    if standin_control.is_active():
        standin_control.reset_counters()
    actual = compile_on_gpu(pipeline)(x)
    assert_near(actual, nn.Sequential(*stages)(x))
    segments = vitrify.statistics().records[-1].segments
    assert [segment.device for segment in segments] == ["cuda:1", "cuda:2", "cuda:3"]
    assert torch.cuda.current_device() == 0
    if standin_control.is_active():
        assert standin_control.counters().driver_calls[0] == 0


@pytest.mark.parametrize("index", [torch.tensor([2, 0]), torch.tensor([True, False, True])])
def test_an_index_or_a_mask_may_lie_on_the_host(index):
    x = randn(3, 4)
    assert_near(compile_on_gpu(lambda x, index: x[index] * 2)(on_gpu(x), index), x[index] * 2)


def test_scalars_of_the_host_and_its_own_work_share_a_graph_with_the_gpus():
    def mixed(x, sigmas, step, factor):
        scaled = x / (sigmas[1] ** 2 + 1).sqrt() * factor + step
        return scaled, sigmas.cumsum(0), (scaled.sum(0).cpu() + sigmas).to(x.device).exp()

    compiled = compile_on_gpu(mixed)
    x, sigmas = randn(4, 3), torch.rand(3)
    for step, factor in ((1, 0.5), (2, 0.25), (3, 0.125)):
        actual = compiled(on_gpu(x), sigmas, torch.tensor(step), factor)
        assert [each.device.type for each in actual] == ["cuda", "cpu", "cuda"]
        torch.testing.assert_close([each.cpu() for each in actual], mixed(x, sigmas, step, factor))


@pytest.mark.filterwarnings("ignore::vitrify.FallbackWarning")
def test_what_does_not_compile_runs_in_pytorch_between_segments():
    def partly(x):
        return torch.logcumsumexp((x * 2).T, 0).relu()

    x = randn(5, 6)
    assert_near(compile_partly(partly, gpu="vitrify")(on_gpu(x)), partly(x))
    assert left_to_torch() == ["aten.logcumsumexp.default"]


def test_backward_under_autocast_gives_eagers_gradients():
    model, x = on_gpu(nn.Sequential(nn.Linear(8, 8), nn.Tanh())), on_gpu(randn(3, 8))
    gradients = []
    for function in (compile_on_gpu(model), model):
        with torch.enable_grad():
            with torch.autocast("cuda", torch.bfloat16):
                y = function(x)
            gradients += torch.autograd.grad(y, model[0].weight, torch.ones_like(y))
    assert torch.equal(*gradients)
