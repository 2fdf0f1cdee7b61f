"""Planted bugs. Each kernel passes as it is, and must be caught after one small change."""

import numpy as np
import probe
import pytest
import standin_control
import torch
import warp_probes
from driver_api import HEADER, DriverError, Kernel

pytestmark = [pytest.mark.standin, pytest.mark.caching, pytest.mark.usefixtures("revived")]

SHARED = """mov.u32 r14, tile; mad.lo.u32 r1, thread, 16, r14;
xor.b32 r2, thread, 32; mad.lo.u32 r2, r2, 16, r14;"""
EXCHANGE = f"""{SHARED}
st.shared.u32 [r1], thread; bar.sync 0; /* stored */
ld.shared.u32 r3, [r2]; bar.sync 0; /* loaded */
st.shared.u32 [r1], r3;"""
WITHIN_WARP = EXCHANGE.replace("thread, 32", "thread, 1").replace("bar.sync 0", "bar.warp.sync -1")
MATRIX = f"""{SHARED}
st.shared.v4.u32 [r1], {{r0, r0, r0, r0}}; bar.sync 0;
ldmatrix.sync.aligned.m8n8.x1.shared.b16 {{r3}}, [r1]; bar.sync 0; /* loaded */
st.shared.u8 [r1+15], r3;"""
PIPELINE = f"""{SHARED}
cp.async.cg.shared.global [r1], [in], 16; cp.async.commit_group;
cp.async.cg.shared.global [r1+1024], [in+16], 16; cp.async.commit_group;
cp.async.wait_group 1; bar.sync 0;
ld.shared.u32 r3, [r2];"""
# Threads t and t + 32 of a block write neighbouring bytes.
BYTES = """shr.u32 r3, thread, 5; mul.wide.u32 d1, r3, 2047; sub.u64 d1, out, d1;
st.global.u8 [d1], thread;"""
# Each thread reads what the thread 32 away writes after the barrier.
SWAP = """setp.lt.u32 p0, thread, 32; selp.s64 d1, 2048, -2048, p0; add.s64 d1, out, d1;
ld.global.u32 r1, [d1]; bar.sync 0;
st.global.u32 [out], r1;"""
BROADCAST = "setp.lt.u32 p0, thread, 32; @p0 st.shared.u32 [tile], 7;"
FLAG = "ld.param.u64 d1, [outputs]; st.volatile.global.u32 [d1], thread;"
# The first block's first thread writes, and then that thread reads.
MESSAGE = """ld.param.u64 d1, [outputs]; setp.eq.u32 p0, r0, 0; @p0 st.global.u32 [d1], r0;
bar.sync 0; setp.eq.u32 p1, r0, 0; @p1 ld.global.u32 r1, [d1];"""
COPY = "ld.global.v2.u32 {r1, r2}, [in+56]; st.global.u32 [out+60], r1;"
STACK = ".local .align 4 .b8 stack[8]; st.local.u32 [stack+4], thread;"
BARRIER = "setp.ge.u32 p0, thread, 64; @p0 bra skip; bar.sync 0; skip: bar.sync 0;"

BUGS = {
    "no barrier before a read": (EXCHANGE, "bar.sync 0; /* stored */", "", "unwritten shared|race"),
    "no barrier before a write": (EXCHANGE, "bar.sync 0; /* loaded */", "", "race in shared.*read"),
    "no barrier in a warp": (WITHIN_WARP, "bar.warp.sync -1; /* stored */", "", "race in shared"),
    "a warp's barrier for two": (WITHIN_WARP, "thread, 1;", "thread, 32;", "unwritten shared|race"),
    "a write under ldmatrix": (
        MATRIX,
        "bar.sync 0; /* loaded */",
        "",
        "race in shared.*warp 0 read",
    ),
    "no barrier in a warp's reuse": (
        WITHIN_WARP,
        "bar.warp.sync -1; /* loaded */",
        "",
        "thread 1 read",
    ),
    "two writes to shared": (EXCHANGE, "[r1], r3", "[r14], r3", "race in shared.*thread 0 wrote"),
    "a warp's differing writes": (BROADCAST, "[tile], 7", "[tile], lane", "race in shared"),
    "unwritten shared": (EXCHANGE, "r3, [r2]", "r3, [r2+2048]", "unwritten shared memory at 2560"),
    "beyond shared": (EXCHANGE, "[r1], r3", "[r1+3088], r3", "out of bounds.*shared"),
    "before shared": (EXCHANGE, "[r1], r3", "[r1+-4], r3", "out of bounds.*shared"),
    "misaligned shared": (EXCHANGE, "r3, [r2]", "r3, [r2+2]", "misaligned"),
    "no wait": (PIPELINE, "cp.async.wait_group 1;", "", "in flight"),
    "too short a wait": (PIPELINE, "r3, [r2]", "r3, [r2+1024]", "in flight"),
    "no barrier after a wait": (PIPELINE, "bar.sync 0;", "", "unwritten shared|race"),
    "a copy onto a copy": (PIPELINE, "[r1+1024]", "[r1]", "write.*in flight"),
    "two writes to global": (BYTES, "2047", "2048", "race in global.*thread 0 wrote"),
    "a write after a read": (
        SWAP,
        "bar.sync 0;",
        "",
        "race in global.*write.*thread 32 read|wrote",
    ),
    "a flag that is not volatile": (FLAG, ".volatile", "", "race in global"),
    "a read of another block's": (MESSAGE, "p1, r0, 0", "p1, r0, 64", "another block wrote"),
    "a write under another block": (MESSAGE, "p0, r0, 0", "p0, r0, 64", "another block read"),
    "a read beyond global": (COPY, "in+56", "in+64", "out of bounds: global read"),
    "misaligned global": (COPY, "in+56", "in+52", "misaligned access of 8"),
    "beyond local": (STACK, "stack+4", "stack+8", "out of bounds.*local"),
    "half a warp at a barrier": (BARRIER, "thread, 64", "thread, 16", "divergent barrier"),
    "warps at two barriers": (BARRIER, "thread, 64", "thread, 32", "divergent barrier"),
    "an exit before a barrier": (BARRIER, "64; @p0 bra skip", "32; @p0 ret", "threads have exited"),
}
# The caching allocator gives a tensor of this size an allocation of its own.
ALONE = 12 << 20
USED = 2 * probe.THREADS * probe.SLOT


def fresh() -> torch.Tensor:
    """Memory that nothing has written, at the very end of an allocation."""
    with torch.cuda.use_mem_pool(torch.cuda.MemPool()):
        return torch.empty(ALONE, dtype=torch.uint8, device="cuda")[-USED:]


def run(body: str, inputs: torch.Tensor | None = None) -> torch.Tensor:
    inputs, outputs = fresh().zero_() if inputs is None else inputs, fresh().zero_()
    kernel = Kernel(HEADER + probe.entry("kernel", body))
    kernel.run(inputs, outputs, grid=(2,), threads=probe.THREADS)
    return outputs


@pytest.mark.parametrize("name", BUGS)
def test_a_planted_bug_is_caught(name: str) -> None:
    body, right, wrong, message = BUGS[name]
    run(body)
    with pytest.raises(DriverError, match=message):
        run(body.replace(right, wrong))


def test_a_fault_names_the_line_block_and_thread() -> None:
    body = "st.global.u32 [out+64], r0;"
    line = (HEADER + probe.entry("kernel", body)).partition(body)[0].count("\n") + 1
    with pytest.raises(DriverError) as caught:
        run(body)
    assert f"block (1, 0, 0), thread 63, at line {line}: {body}" in str(caught.value)


def test_unwritten_global_memory_is_known_to_the_byte() -> None:
    inputs = fresh()
    inputs[:-1].zero_()
    run("ld.global.u8 r1, [in+62];", inputs)
    with standin_control.sampled_blocks(2):
        run("ld.global.u16 r1, [in+62];", inputs)
    with pytest.raises(DriverError, match="unwritten global"):
        run("ld.global.u16 r1, [in+62];", inputs)


def test_an_update_in_place_happens_once() -> None:
    # The second store makes the interpreter undo the first and start again.
    inputs = fresh().zero_()
    increment = "ld.global.u8 r1, [{0}]; add.u32 r1, r1, 1; st.global.u8 [{0}], r1;"
    outputs = run(increment.format("in") + increment.format("out"), inputs)
    assert inputs.cpu()[:: probe.SLOT].eq(1).all() and outputs.cpu()[:: probe.SLOT].eq(1).all()


@pytest.mark.parametrize(
    "statement",
    ["barrier.cluster.wait", "add.sat.s32 r1, r1, r1", "ld.global.acquire.gpu.u32 r1, [in]"],
)
def test_an_unknown_instruction_is_refused_by_name(statement: str) -> None:
    with pytest.raises(
        DriverError, match=f"log: line .*unknown instruction {statement.split()[0]}"
    ):
        Kernel(HEADER + probe.entry("kernel", f"ret; {statement};"))


def test_a_wrong_fragment_layout_gives_a_wrong_product() -> None:
    subject = warp_probes.matrix_product("f16", exact=True)
    case = subject.case(np.random.default_rng(0))
    body = subject.body.replace("{r0, r1, r2, r3}, {r8", "{r0, r2, r1, r3}, {r8")
    with pytest.raises(AssertionError, match="threads differ"):
        probe.compare(probe.run(body, case), case)


@pytest.mark.parametrize(
    ("width", "stride", "sectors", "conflicts"),
    [(4, 4, 4, 0), (4, 0, 1, 0), (4, 8, 8, 1), (4, 128, 32, 31), (16, 16, 16, 0), (16, 32, 32, 4)],
)
def test_traffic_is_counted(width: int, stride: int, sectors: int, conflicts: int) -> None:
    load = "u32 r3" if width == 4 else "v4.u32 {r4, r5, r6, r7}"
    body = f"""ld.param.u64 d1, [inputs]; mad.wide.u32 d1, lane, {stride}, d1;
        ld.global.{load}, [d1];
        mov.u32 r1, tile; mad.lo.u32 r1, lane, {stride}, r1; ld.shared.{load}, [r1];"""
    standin_control.reset_counters()
    with standin_control.counting_traffic(), standin_control.allowing_unwritten_reads():
        run(body)
    counts, warps = standin_control.counters(), 4
    assert (counts.global_requests, counts.shared_requests) == (warps, warps)
    assert (counts.global_sectors, counts.bank_conflicts) == (warps * sectors, warps * conflicts)
    assert counts.global_bytes[width] == counts.shared_bytes[width] == warps * 32 * width


def test_sampled_blocks_include_the_first_and_the_last() -> None:
    kernel = Kernel(HEADER + probe.entry("kernel", "st.global.u32 [out], thread;"))
    outputs = torch.empty(100, 64, probe.SLOT // 4, dtype=torch.int32, device="cuda")
    kernel.run(outputs, outputs, grid=(100,), threads=64)
    standin_control.mark()
    with standin_control.sampled_blocks(5):
        kernel.launch(outputs, outputs, grid=(100,), threads=64)
    written = standin_control.written_mask(outputs)
    blocks = written[:, :, 0].all(1)
    assert blocks[0] and blocks[-1] and blocks.sum() == 5 and written.sum() == 5 * 64


def test_initialised_arrays_and_dynamic_shared_memory() -> None:
    declarations = """.const .align 2 .b8 table[4] = {1, 2, 3};
        .extern .shared .align 16 .b8 dynamic[];"""
    body = """mov.u64 d1, table; ld.const.u16 r1, [d1+2];
        mov.u32 r2, dynamic; add.u32 r2, r2, thread;
        st.shared.u8 [r2], r1; ld.shared.u8 r3, [r2]; st.global.u8 [out], r3;"""
    kernel, outputs = Kernel(HEADER + declarations + probe.entry("kernel", body)), fresh()
    kernel.run(outputs, outputs, shared_bytes=32)
    assert outputs[0].item() == 3
    with pytest.raises(DriverError, match="out of bounds"):
        kernel.run(outputs, outputs, shared_bytes=31)
