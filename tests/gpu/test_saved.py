"""A saved program runs on a GPU as it does on the CPU, from Python, from C and from the command."""

import ctypes
import gc
import pickle
import subprocess
import sys
import types
from pathlib import Path

import numpy as np
import pytest
import standin_control
import torch
import transformers
from borrowed import Foreign
from eager_schemes import decibels
from gpu_checks import GPU, assert_near, compile_on_gpu, kernels_of, on_gpu
from tf32 import allow_tf32
from torch import nn, randn

import vitrify

pytestmark = [pytest.mark.caching, pytest.mark.usefixtures("no_gradients")]

ROOT = Path(__file__).parents[2]
BATCH = vitrify.Input(min_shape=(1, 4, 5, 5), opt_shape=(2, 4, 5, 5), max_shape=(9, 4, 5, 5))


def network():
    layers = nn.Conv2d(4, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten(), nn.Linear(72, 8)
    return nn.Sequential(*layers).eval()


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    model, path = network(), tmp_path_factory.mktemp("saved") / "network.vitrify"
    vitrify.export(model, [BATCH]).save(path)
    return model, path


def assert_same(actual, expected):
    torch.testing.assert_close(torch.as_tensor(actual).cpu(), expected.cpu(), rtol=1e-4, atol=1e-5)


def test_results_are_where_the_inputs_are_and_of_their_kind(saved):
    model, path = saved
    program, x = vitrify.load(path, device="cuda"), randn(3, 4, 5, 5)
    assert program.device == GPU
    assert_near(program(on_gpu(x)), model(x))
    assert_near(program(on_gpu(x.contiguous(memory_format=torch.channels_last))), model(x))
    assert_near(program(on_gpu(randn(301))[1:].view(x.shape).copy_(x)), model(x))
    on_host, as_array = program(x), program(x.numpy()[::-1])
    assert on_host.is_cpu and isinstance(as_array, np.ndarray)
    assert_same(on_host, model(x))
    assert_same(as_array, model(x).flip(0))


@pytest.mark.parametrize("is_dense", [True, False])
def test_any_dlpack_tensor_on_the_card(saved, is_dense):
    model, path = saved
    x = randn(3, 4, 5, 5) if is_dense else randn(3, 5, 5, 8)[..., ::2].permute(0, 3, 1, 2)
    result = vitrify.load(path, device=GPU)(Foreign(on_gpu(x)))
    gc.collect()
    assert isinstance(result, Foreign)
    assert_near(result.tensor, model(x))


@pytest.mark.standin
def test_a_call_goes_to_the_current_stream_as_one_graph_and_does_not_wait(saved):
    model, path = saved
    program, x, stream = vitrify.load(path, device=GPU), randn(2, 4, 5, 5), torch.cuda.Stream()
    with torch.cuda.stream(stream):
        given = on_gpu(x)
        results = [program(given) for _ in range(2)]
        standin_control.reset_counters()
        results.append(program(given))
        counts = standin_control.counters()
        assert (counts.launches, counts.graph_launches, counts.waits) == (0, 1, 0)
        assert standin_control.pending(stream) > 0
        assert_near(results, [model(x)] * 3)


def test_a_tensor_or_a_device_that_does_not_suit_is_named(saved):
    _, path = saved
    with pytest.raises(vitrify.InputError, match=r"is on cuda:0, and the program on cpu"):
        vitrify.load(path)(on_gpu(randn(2, 4, 5, 5)))
    with pytest.raises(vitrify.DeviceError, match="there is no cuda:63"):
        vitrify.load(path, device="cuda:63")
    with pytest.raises(vitrify.OptionError, match="no device 'gpu'"):
        vitrify.load(path, device="gpu")


@pytest.mark.standin
def test_a_program_touches_only_its_own_card_and_gives_its_memory_back(saved):
    model, path = saved
    x, free = randn(2, 4, 5, 5), torch.cuda.mem_get_info(2)[0]
    standin_control.reset_counters()
    program = vitrify.load(path, device=torch.device("cuda", 2))
    assert_same(program(x), model(x))
    assert [count > 0 for count in standin_control.counters().driver_calls] == [
        False,
        False,
        True,
        False,
    ]
    with pytest.raises(vitrify.InputError, match="is on cuda:0, and the program on cuda:2"):
        program(on_gpu(x))
    del program
    gc.collect()
    assert torch.cuda.mem_get_info(2)[0] == free


def test_refitting_copying_and_saving(saved, tmp_path):
    program, other, x = vitrify.load(saved[1], device=GPU), network(), randn(2, 4, 5, 5)
    for _ in range(3):
        program(on_gpu(x))
    program.refit(on_gpu(other).state_dict())
    program.save(tmp_path / "again")
    copies = (
        program,
        pickle.loads(pickle.dumps(program)),
        program.to("cpu"),
        vitrify.load(tmp_path / "again"),
    )
    assert [each.device for each in copies] == [GPU, GPU, "cpu", "cpu"]
    for each in copies:
        assert_same(each(x), other(x))


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(4))

    def forward(self, x, log):
        self.total += x
        log.copy_(self.total)
        return self.total[x > 0] + torch.rand(())


def test_state_sessions_written_inputs_random_numbers_and_sizes_from_data():
    x = torch.tensor([1.0, -2, 3, 4])
    on_cpu = vitrify.export(Counting(), [x, torch.zeros(4)]).seed(5)
    program = on_cpu.to(GPU).seed(5)
    cache = torch.ones(4, 2, device=GPU)
    for _ in range(2):
        assert_near(program(on_gpu(x), cache[:, 0]), on_cpu(x, torch.zeros(4)))
    assert_near(cache, torch.stack([2 * x, torch.ones(4)], 1))
    assert_same(program.state()["total"], 2 * x)
    assert not program.session().state()["total"].any()
    program.reset_state()
    assert not program.state()["total"].any()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize(
    ("scheme", "sparse"),
    [("int8dq", False), ("int8dq", True), ("int4wo", False), ("fp6", False), ("fp8dq", False)],
)
def test_a_file_that_was_quantized_on_the_cpu_gives_the_same_answers(
    scheme, sparse, dtype, recwarn
):
    layer, x = nn.Linear(320, 72).to(dtype), randn(70, 320).to(dtype)
    program = vitrify.export(layer, [x], quantization=scheme, sparsify=sparse)
    assert decibels(program.to(GPU)(x), program(x)) > 58


@pytest.mark.parametrize("capability", [80, 90])
def test_groups_of_activations_take_the_integer_tensor_cores(capability, plan_for, monkeypatch):
    plan_for(capability, multiprocessors=1)
    real = vitrify._core.Quantizer
    monkeypatch.setattr(vitrify._core, "Quantizer", lambda *given, for_gpu: real(*given))
    layer, x = nn.Linear(768, 136), randn(130, 768)
    expected = torch.compile(layer, backend="vitrify", options={"quantization": "int8dq"})(x)
    compiled = compile_on_gpu(on_gpu(layer), quantization="int8dq")
    assert decibels(compiled(on_gpu(x)).cpu(), expected) > 100
    assert "(s8, scales for each 256)" in kernels_of(compiled, on_gpu(x))[-1]


@pytest.mark.parametrize(
    "path",
    sorted(ROOT.glob("tests/formats/*/*.vitrify")),
    ids=lambda x: f"{x.parent.name}-{x.stem}",
)
def test_every_stored_sample_runs_as_on_the_cpu(path):
    on_cpu = vitrify.load(path).seed(1)
    program = on_cpu.to(GPU).seed(1)
    inputs = [torch.rand(x.opt_shape).add(0.5).to(getattr(torch, x.dtype)) for x in on_cpu.inputs]
    actual, expected = (each.run(*(x.clone() for x in inputs)) for each in (program, on_cpu))
    torch.testing.assert_close(actual, expected, rtol=2e-2, atol=2e-2)


def test_a_model_exports_from_the_gpu_and_stays_as_it_was(tmp_path):
    model, x = on_gpu(network()), on_gpu(randn(300, 4, 5, 5))
    expected, address = model(x), model[4].weight.data_ptr()
    program = vitrify.export(model, [x])
    assert program.device == GPU and model[4].weight.data_ptr() == address
    assert_near(program(x), expected)
    assert_near(model(x), expected)
    quantized = vitrify.export(model, [x], quantization="int8sq", calibration=[(x,)])
    quantized.save(tmp_path / "model")
    assert decibels(vitrify.load(tmp_path / "model")(x.cpu()), expected.cpu()) > 25


def command(*arguments):
    done = subprocess.run(
        [ROOT / "build/vitrify-run", *map(str, arguments)], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_the_command_needs_only_the_driver(saved, tmp_path):
    model, path = saved
    x = randn(2, 4, 5, 5)
    np.save(tmp_path / "x.npy", x.numpy())
    command("run", path, tmp_path / "x.npy", "-o", tmp_path / "y.npy", "--device", "cuda:0")
    assert_same(np.load(tmp_path / "y.npy"), model(x))
    assert "device      cuda:0" in command("bench", path, "--calls", 2, "--device", "cuda")


@pytest.mark.standin
def test_a_language_model_generates_with_its_cache_on_the_card(tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.3}
    config = transformers.LlamaConfig(
        vocab_size=len(tokenizer), max_position_embeddings=64, **sizes
    )
    program = vitrify.export_application(
        on_gpu(transformers.LlamaForCausalLM(config).eval()), tokenizer
    )
    expected = program.to("cpu").generate("The capital of France is", max_tokens=4)
    assert program.device == GPU
    assert program.generate("The capital of France is", max_tokens=4) == expected


def test_c_takes_device_pointers_and_a_stream(saved):
    class Options(ctypes.Structure):
        _fields_ = (
            ("size", ctypes.c_uint32),
            ("threads", ctypes.c_int32),
            ("device", ctypes.c_char_p),
            ("stream", ctypes.c_void_p),
        )

    class Tensor(ctypes.Structure):
        _fields_ = (
            ("data", ctypes.c_void_p),
            ("dtype", ctypes.c_int32),
            ("rank", ctypes.c_int32),
            ("shape", ctypes.POINTER(ctypes.c_int64)),
            ("strides", ctypes.c_void_p),
        )

    def shown(tensor):
        shape = (ctypes.c_int64 * tensor.dim())(*tensor.shape)
        return ctypes.byref(Tensor(tensor.data_ptr(), 9, tensor.dim(), shape, None))

    model, path = saved
    library, program, stream = (
        ctypes.CDLL(ROOT / "build/libvitrify.so"),
        ctypes.c_void_p(),
        torch.cuda.Stream(),
    )
    options = ctypes.byref(Options(ctypes.sizeof(Options), 0, b"cuda:0", stream.cuda_stream))
    library.vitrify_load.restype = library.vitrify_run.restype = ctypes.c_void_p
    assert not library.vitrify_load(bytes(path), options, ctypes.byref(program))
    x, one = randn(3, 4, 5, 5), ctypes.c_size_t(1)
    with torch.cuda.stream(stream):
        given, result = on_gpu(x), torch.empty(3, 8, device=GPU)
        assert not library.vitrify_run(program, shown(given), one, shown(result), one, options)
        assert not standin_control.is_active() or standin_control.pending(stream) > 0
        assert_near(result, model(x))
    library.vitrify_program_free(program)


def test_python_needs_no_pytorch(saved):
    code = """if True:
        import sys
        sys.modules["torch"] = None
        import numpy, vitrify
        x = numpy.random.default_rng(0).random((2, 4, 5, 5), "float32")
        results = [vitrify.load(sys.argv[1], device=name)(x) for name in ("cpu", "cuda")]
        numpy.testing.assert_allclose(*results, atol=1e-5)
    """
    subprocess.run(
        [sys.executable, "-c", code, saved[1]], cwd=Path(vitrify.__file__).parents[1], check=True
    )


@pytest.mark.parametrize("convolution", [False, True])
def test_export_works_under_the_newer_tf32_flags_and_keeps_them(convolution):
    allow_tf32(convolution=convolution, matmul=False)
    before = torch.backends.cudnn.conv.fp32_precision, torch.backends.cudnn.rnn.fp32_precision
    x = randn(3)
    assert_same(vitrify.export(lambda x: x * 2, [x])(x), x * 2)
    after = torch.backends.cudnn.conv.fp32_precision, torch.backends.cudnn.rnn.fp32_precision
    assert after == before


@pytest.mark.parametrize(("resources", "device"), [({"GPU": 0.5}, GPU), ({"CPU": 1}, "cpu")])
def test_a_worker_of_rays_takes_the_gpu_that_it_was_given(saved, resources, device, monkeypatch):
    ray = pytest.importorskip("ray")
    from vitrify.ray import Stage, _Source

    context = types.SimpleNamespace(get_assigned_resources=lambda: resources)
    monkeypatch.setattr(ray, "get_runtime_context", lambda: context)
    model, path = saved
    stage, x = Stage(_Source(str(path))), randn(3, 4, 5, 5)
    program = stage._batcher.program
    assert program.device == device
    (result,) = stage({program.inputs[0].name: x.numpy()}).values()
    assert_same(result, model(x))
