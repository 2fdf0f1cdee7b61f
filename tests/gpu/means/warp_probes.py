"""Probes of instructions that involve several lanes, memory or control flow."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import numpy as np
from probe import SLOT, THREADS, Case, Probe

LANES = np.arange(32)
WARPS = THREADS // 32
# The manual's groupID and threadID_in_group.
GROUP, MEMBER = LANES >> 2, LANES % 4
FIRST, SECOND = "{r0, r1, r2, r3}", "{r4, r5, r6, r7}"
OWN_ROW = "mov.u32 r14, tile; mad.lo.u32 r15, thread, 16, r14;"


def on_words(name: str, body: str, reference: Callable[[np.ndarray], np.ndarray]) -> Probe:
    """Each thread has four random words in r0 to r3. `reference` maps a warp's to r4 onwards."""

    def case(random: np.random.Generator) -> Case:
        inputs = random.integers(0, 2**32, (WARPS, 32, 4), np.uint32)
        outputs = np.concatenate([reference(warp).reshape(32, -1) for warp in inputs])
        return Case(inputs.reshape(THREADS, 4), outputs.astype(np.uint32))

    clear = "".join(f"mov.u32 r{index}, 0;" for index in range(4, 8))
    text = f"ld.global.v4.b32 {FIRST}, [in]; {clear}\n{body}\nst.global.v4.b32 [out], {SECOND};"
    return Probe(name, text, case)


def shuffle(mode: str, span: int) -> Probe:
    """As CUDA's __shfl functions do, with a width of `span`."""

    def reference(words: np.ndarray) -> np.ndarray:
        amount, start = (words[:, 1] % span).astype(int), LANES // span * span
        source = {"up": LANES - amount, "down": LANES + amount, "bfly": LANES ^ amount}.get(
            mode, start + amount
        )
        valid = (source >= start) & (source < start + span)
        return np.stack([words[np.where(valid, source, LANES), 0], valid], 1)

    bounds = (32 - span) << 8 | (0 if mode == "up" else 31)
    body = f"""and.b32 r1, r1, {span - 1}; shfl.sync.{mode}.b32 r4|p0, r0, r1, {bounds}, -1;
        selp.u32 r5, 1, 0, p0;"""
    return on_words(f"shfl.{mode}-{span}", body, reference)


def votes(words: np.ndarray) -> np.ndarray:
    odd = words[:, 0] % 2 == 1
    return np.tile([sum(1 << int(lane) for lane in LANES[odd]), odd.all(), odd.any(), 1], (32, 1))


def matrix_load(count: int, transposed: bool) -> Probe:
    def reference(words: np.ndarray) -> np.ndarray:
        # Each lane names the row that the lane at the other end of the warp stored.
        matrices = words[::-1].copy().view(np.uint16).reshape(4, 8, 8)[:count]
        matrices = matrices.transpose(0, 2, 1) if transposed else matrices
        low, high = (matrices[:, GROUP, 2 * MEMBER + i].astype(np.uint32) for i in (0, 1))
        return (high << 16 | low).T

    name = f"ldmatrix.sync.aligned.m8n8.x{count}{'.trans' * transposed}.shared.b16"
    targets = ", ".join(f"r{4 + index}" for index in range(count))
    body = f"""{OWN_ROW} st.shared.v4.b32 [r15], {FIRST}; bar.sync 0;
        xor.b32 r15, thread, 31; mad.lo.u32 r15, r15, 16, r14; {name} {{{targets}}}, [r15];"""
    return on_words(name, body, reference)


def asynchronous_copy(cache: str, size: int) -> Probe:
    def reference(words: np.ndarray) -> np.ndarray:
        lengths = (words[:, 0] % (size + 1))[:, None]
        kept = np.where(np.arange(16) < lengths, words.view(np.uint8), 0).astype(np.uint8)
        return kept.view(np.uint32)[:, : size // 4]

    reads = "".join(f"ld.shared.b32 r{4 + i}, [r15+{4 * i}];" for i in range(size // 4))
    body = f"""{OWN_ROW} st.shared.v4.b32 [r15], {FIRST}; rem.u32 r8, r0, {size + 1};
        cp.async.{cache}.shared.global [r15], [in], {size}, r8;
        cp.async.commit_group; cp.async.commit_group; cp.async.wait_group 1; {reads}"""
    return on_words(f"cp.async.{cache}-{size}", body, reference)


def matrix_product(kind: str, exact: bool) -> Probe:
    depth = 8 if kind == "tf32" else 16
    name = f"mma.sync.aligned.m16n8k{depth}.row.col.f32.{kind}.{kind}.f32"

    def representable(values: np.ndarray) -> np.ndarray:
        if kind == "f16":
            return values.astype(np.float16).astype(np.float32)
        kept = np.uint32(0xFFFF0000 if kind == "bf16" else 0xFFFFE000)
        return (values.view(np.uint32) & kept).view(np.float32)

    def registers(elements: list[np.ndarray]) -> np.ndarray:
        values = np.stack(elements, 1)
        if kind == "bf16":
            return (values.view(np.uint32) >> 16).astype(np.uint16).view(np.uint32)
        return values.astype(np.float16 if kind == "f16" else np.float32).view(np.uint32)

    def sums(matrix: np.ndarray) -> np.ndarray:
        return np.stack([matrix[GROUP + 8 * (i >= 2), 2 * MEMBER + (i & 1)] for i in range(4)], 1)

    def warp(random: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        a, b, c = (
            (random.integers(-8, 9, shape) if exact else random.standard_normal(shape)).astype("f4")
            for shape in ((16, depth), (depth, 8), (16, 8))
        )
        if kind == "tf32":
            left = [a[GROUP + 8 * (i % 2), MEMBER + 4 * (i >= 2)] for i in range(4)]
            right = [b[MEMBER + 4 * i, GROUP] for i in range(2)]
        else:
            rows = [GROUP if i < 2 or 4 <= i < 6 else GROUP + 8 for i in range(8)]
            left = [a[rows[i], 2 * MEMBER + (i & 1) + 8 * (i >= 4)] for i in range(8)]
            right = [b[2 * MEMBER + (i & 1) + 8 * (i >= 2), GROUP] for i in range(4)]
        product = representable(a).astype("f8") @ representable(b).astype("f8") + c
        inputs = np.hstack([registers(left), sums(c).view(np.uint32), registers(right)])
        return inputs, sums(product + 0.0).astype(np.float32)

    def case(random: np.random.Generator) -> Case:
        inputs, outputs = zip(*(warp(random) for _ in range(2 * WARPS)), strict=True)
        return Case(np.vstack(inputs), np.vstack(outputs), absolute=0 if exact else 2e-5)

    body = f"""ld.global.v4.b32 {FIRST}, [in]; ld.global.v4.b32 {SECOND}, [in+16];
        ld.global.v2.b32 {{r8, r9}}, [in+32]; {name} {SECOND}, {FIRST}, {{r8, r9}}, {SECOND};
        st.global.v4.b32 [out], {SECOND};"""
    return Probe(f"{name}-{'integers' if exact else 'reals'}", body, case)


def divergent_sums(words: np.ndarray) -> np.ndarray:
    trips = words[:, 0] % 8 + 1
    return (trips * (trips + 1) // 2 + 100 * (trips >= 5))[LANES ^ 1]


def probes() -> Iterator[Probe]:
    for mode in ("up", "down", "bfly", "idx"):
        yield from (shuffle(mode, span) for span in (32, 8))
    for count in (1, 2, 4):
        yield from (matrix_load(count, transposed) for transposed in (False, True))
    yield from (asynchronous_copy(*form) for form in (("cg", 16), ("ca", 16), ("ca", 8), ("ca", 4)))
    for kind in ("f16", "bf16", "tf32"):
        yield from (matrix_product(kind, exact) for exact in (True, False))
    yield on_words(
        "vote",
        """and.b32 r0, r0, 1; setp.eq.u32 p0, r0, 1; vote.sync.ballot.b32 r4, p0, -1;
        vote.sync.all.pred p1, p0, -1; selp.u32 r5, 1, 0, p1;
        vote.sync.any.pred p1, p0, -1; selp.u32 r6, 1, 0, p1;
        setp.lt.u32 p0, thread, 32; vote.sync.uni.pred p1, p0, -1; selp.u32 r7, 1, 0, p1;""",
        votes,
    )
    yield on_words(
        "a-rare-block-after-the-shuffle",
        """and.b32 r0, r0, 7; add.u32 r0, r0, 1; mov.u32 r8, 0;
        loop: setp.eq.u32 p0, r0, 5; @p0 bra rare;
        back: add.u32 r8, r8, r0; sub.u32 r0, r0, 1; setp.ne.u32 p0, r0, 0; @p0 bra loop;
        shfl.sync.bfly.b32 r4, r8, 1, 31, -1; bra done;
        rare: add.u32 r8, r8, 100; bra back;
        done:""",
        divergent_sums,
    )
    yield on_words(
        "generic-addresses",
        f""".local .align 16 .b8 stack[16];
        mov.u64 d1, stack; st.local.v4.b32 [d1], {FIRST}; cvta.local.u64 d1, d1;
        mov.u64 d2, tile; mad.wide.u32 d2, thread, {SLOT}, d2; cvta.shared.u64 d2, d2;
        st.v4.b32 [d2], {{r3, r2, r1, r0}}; cvta.global.u64 d3, in; add.u64 d3, d3, 4;
        rem.u32 r8, lane, 3; setp.eq.u32 p0, r8, 1; @p0 mov.u64 d1, d2;
        setp.eq.u32 p0, r8, 2; @p0 mov.u64 d1, d3; ld.b32 r4, [d1+4];""",
        lambda words: words[LANES, np.where(LANES % 3 == 0, 1, 2)],
    )
    yield on_words(
        "atom",
        """and.b32 r14, thread, 32; mov.u32 r15, tile; add.u32 r15, r15, r14;
        setp.eq.u32 p0, lane, 0; @p0 st.shared.v2.b32 [r15], {r4, r4}; bar.sync 0;
        atom.shared.add.u32 r8, [r15], r0; red.shared.max.u32 [r15+4], r1; bar.sync 0;
        ld.shared.v2.b32 {r4, r5}, [r15];""",
        lambda words: np.tile([words[:, 0].sum(dtype=np.uint32), words[:, 1].max()], (32, 1)),
    )
