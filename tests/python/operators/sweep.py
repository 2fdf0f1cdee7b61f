"""Takes the samples of PyTorch's own operator database through the compiler."""

import functools
import warnings
from unittest import mock

import torch
from agreement import assert_agrees, compiled, run
from torch._dynamo.exc import BackendCompilerFailed
from torch.testing._internal import common_methods_invocations as database
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

import vitrify

ENTRIES = {entry.full_name: entry for entry in database.op_db}

# One entry for each mechanism of the lowering.
QUICK = """
    add div.floor_rounding pow where clamp lerp bitwise_left_shift to
    arange linspace tril diag_embed diagonal cat roll repeat unfold split unbind permute
    slice_scatter nn.functional.pad.constant nn.functional.pad.reflect nn.functional.pixel_shuffle
    gather index_select _unsafe_masked_index searchsorted
    index_put scatter_reduce.mean masked_scatter topk
    sum argmax any var_mean linalg.vector_norm cumsum softmax
    native_layer_norm nn.functional.group_norm nn.functional.batch_norm nn.functional.rms_norm
    addmm baddbmm mv nn.functional.conv1d nn.functional.conv2d nn.functional.conv3d
    nn.functional.conv_transpose2d nn.functional.max_pool2d nn.functional.avg_pool3d
    nn.functional.adaptive_avg_pool2d nn.functional.interpolate.trilinear grid_sampler_2d
"""
QUICK_SAMPLES = 4

NO_SAMPLES = "it has no samples"
NOT_CAPTURED = "PyTorch cannot capture it, whatever the backend"
UNTESTED = (NO_SAMPLES, NOT_CAPTURED)


def as_function(entry, samples):
    """One function of all the samples' tensors, which spares each sample a graph of its own."""
    leaves, structure = tree_flatten([(s.input, s.args, s.kwargs) for s in samples])
    places = [i for i, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]

    # Dynamo cannot follow all of the database's wrappers, and AOTAutograd can.
    @torch.compiler.allow_in_graph
    def call_each(*tensors):
        given = dict(zip(places, tensors, strict=True))
        calls = tree_unflatten([given.get(i, leaf) for i, leaf in enumerate(leaves)], structure)
        # The wrapper's seed would be set while tracing, and not on the call.
        with mock.patch.object(database, "wrapper_set_seed", lambda f, *a, **k: f(*a, **k)):
            results = [entry.op(first, *args, **kwargs) for first, args, kwargs in calls]
        # A view that is returned as it is never reaches the compiler.
        settle = torch.zeros_like if _has_arbitrary_contents(entry) else torch.clone
        return tree_leaves(tree_map_only(torch.Tensor, settle, results))

    return lambda *tensors: call_each(*tensors), [leaves[i] for i in places]


def _has_arbitrary_contents(entry):
    return "empty" in entry.name or entry.name.startswith("resize")


def choose_samples(entry, dtype, limit, device="cpu"):
    """Up to `limit` samples that eager accepts, spread evenly over the entry's."""
    torch.default_generator.manual_seed(0)
    samples = list(entry.sample_inputs(device, dtype))
    if len(samples) > limit:
        samples = [samples[(2 * i + 1) * len(samples) // (2 * limit)] for i in range(limit)]
    samples[1::2] = map(_with_gaps, samples[1::2])
    if entry.name == "nn.functional.batch_norm":
        # Of a vector, PyTorch reads a second size from beyond its memory, and may crash by itself.
        samples = [sample for sample in samples if sample.input.dim() > 1]
    return [sample for sample in samples if not _raises(*as_function(entry, [sample]))]


def _with_gaps(sample):
    is_dense = all(
        x.layout == torch.strided for x in tree_leaves(sample.input) if torch.is_tensor(x)
    )
    return sample.noncontiguous() if is_dense else sample


def _raises(function, tensors):
    try:
        run(function, tensors)
    except Exception:
        return True
    return False


@functools.cache
def check_entry(name, dtype, limit, dynamic=False, device="cpu"):
    """Asserts eager's results. Gives the reason if some of the work is left to PyTorch."""
    entry = ENTRIES[name]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        samples = choose_samples(entry, dtype, limit, device)
        if not samples:
            return NO_SAMPLES
        function, tensors = as_function(entry, samples)
        try:
            return _check(function, tensors, dynamic)
        except RuntimeError:
            if _survives_capture(function, tensors, dynamic):
                raise
            return NOT_CAPTURED


def _check(function, tensors, dynamic):
    try:
        assert_agrees(function, compiled(function, dynamic=dynamic), tensors)
    except BackendCompilerFailed as failure:
        refusal = failure.inner_exception
        # A refusal with a cause is a fault in the compiler.
        if not isinstance(refusal, vitrify.CompilationError) or refusal.__cause__:
            raise
        assert_agrees(function, compiled(function, full=False, dynamic=dynamic), tensors)
        # PyTorch traces a few operations with wrong shapes. Nothing else excuses a whole graph.
        declined = vitrify.statistics().records[-1].declined
        assert declined is None or "fake implementation" in declined
        return str(refusal)
    return None


def _survives_capture(function, tensors, dynamic=False):
    """Whether the captured graph runs without an error on PyTorch's own kernels."""
    torch.compiler.reset()
    captured = torch.compile(function, backend="aot_eager", fullgraph=True, dynamic=dynamic)
    return not _raises(captured, tensors)


def accepted_errors(name):
    """The entry's inputs that eager refuses, and the compiled function does not."""
    entry = ENTRIES[name]
    accepted = []
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for error in entry.error_inputs("cpu"):
            function, tensors = as_function(entry, [error.sample_input])
            optimized = compiled(function, full=False, fullgraph=False)
            is_accepted = _raises(function, tensors) and not _raises(optimized, tensors)
            # Capture itself removes some faults, such as an `out` that overlaps an input.
            if is_accepted and not _survives_capture(function, tensors):
                accepted.append(str(error.error_regex))
    return accepted
