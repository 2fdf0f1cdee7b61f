"""Hopper's copy engine against the manual, on the interpreter or on a card, and planted bugs."""

import pytest
import torch
import torch.nn.functional as F
from driver_api import DriverError, Kernel, run_overlapping, tensor_map

pytestmark = pytest.mark.skipif(
    torch.cuda.get_device_capability() != (9, 0), reason="it needs Hopper"
)

ROWS = 32
FULL, EMPTY = f"[tile+{128 * ROWS}]", f"[tile+{128 * ROWS + 8}]"


def wait(mbarrier, parity):
    return f"""{{ .reg .pred ended;
      again: mbarrier.try_wait.parity.shared::cta.b64 ended, {mbarrier}, {parity};
      @!ended bra again; }}"""


def kernel(corner, taps=()):
    """Warp 1 copies a box twice to one place. Each time, lane i of warp 0 stores its row i."""

    def listed(numbers):
        return "{" + ", ".join(map(str, numbers)) + "}"

    mode = ".im2col" * bool(taps)
    copy = f"""mbarrier.arrive.expect_tx.shared::cta.b64 _, {FULL}, {128 * ROWS};
      cp.async.bulk.tensor.{len(corner)}d.shared::cluster.global{mode}.mbarrier::complete_tx::bytes
        [tile], [d0, {listed(corner)}], {FULL}{f", {listed(taps)}" * bool(taps)};"""
    store = "".join(
        f"""ld.shared.v4.b32 {{r0, r1, r2, r3}}, [row+{at}];
        st.global.v4.b32 [d1+{at}], {{r0, r1, r2, r3}};"""
        for at in range(0, 128, 16)
    )
    return f""".version 8.0\n.target sm_90a\n.address_size 64
.extern .shared .align 1024 .b8 memory[];
.visible .entry kernel(.param .u64 out, .param .align 64 .b8 map[128]) {{
  .reg .pred p; .reg .b32 r<4>, thread, tile, row; .reg .b64 d<3>;
  mov.u32 thread, %tid.x; mov.u32 tile, memory; setp.eq.u32 p, thread, 0;
  @p mbarrier.init.shared::cta.b64 {FULL}, 1; @p mbarrier.init.shared::cta.b64 {EMPTY}, 32;
  fence.proxy.async.shared::cta; bar.sync 0;
  griddepcontrol.wait;
  setp.lt.u32 p, thread, 32; @p bra reader;
  elect.sync _|p, -1; @!p ret;
  cvta.param.u64 d0, map;
  {copy} {wait(EMPTY, 0)} {copy}
  ret;
reader:
  ld.param.u64 d1, [out]; cvta.to.global.u64 d1, d1; mad.wide.u32 d1, thread, 128, d1;
  mad.lo.u32 row, thread, 128, tile;
  {wait(FULL, 0)} {store} mbarrier.arrive.shared::cta.b64 _, {EMPTY};
  {wait(FULL, 1)} {store}
  ret;
}}"""


def run(text, tensor, *shape):
    """The box's rows, with the swizzle undone."""
    compiled, result = Kernel(text), torch.empty(ROWS, 8, 8, dtype=torch.int16, device="cuda")
    compiled.run(result, tensor_map(tensor, *shape), threads=64, shared_bytes=128 * ROWS + 16)
    rows = torch.arange(ROWS)[:, None]
    return result.cpu()[rows, torch.arange(8) ^ rows % 8].flatten(1)


def numbered(*shape):
    return (torch.arange(torch.Size(shape).numel()) % 32749 + 1).short().view(shape)


def test_a_box_has_zeros_past_each_end():
    x = numbered(3, 40, 104)
    expected = F.pad(x[2], (0, 64, 0, ROWS))[20 : 20 + ROWS, 64:128]
    assert torch.equal(run(kernel([64, 20, 2]), x.cuda(), [64, ROWS, 1]), expected)


def test_strides_may_come_in_any_order():
    x = numbered(3, 4, 4, 2, 64)
    box = run(kernel([0, 0, 0, 0, 1]), x.cuda().transpose(1, 2), [64, 2, 4, 4, 1])
    assert torch.equal(box, x[1].transpose(0, 1).reshape(ROWS, 64))


@pytest.mark.parametrize(("step", "first"), [(1, 20), (1, 110), (2, 5)])
def test_windows_run_on_across_rows_and_images(step, first):
    images = numbered(3, 6, 7, 128)
    # Three by three, padded by 1, and the tap in row 2 and column 0.
    taps = F.pad(images, (0, 0, 1, 1, 1, 1))[:, 2:8:step, 0:7:step, 64:]
    image, row, column = map(int, torch.unravel_index(torch.tensor(first), taps.shape[:3]))
    text = kernel([64, column * step - 1, row * step - 1, image], [0, 2])
    expected = F.pad(taps.reshape(-1, 64), (0, 0, 0, ROWS))[first : first + ROWS]
    assert torch.equal(run(text, images.cuda(), [64, ROWS], [(-1, -1, step)] * 2), expected)


BUGS = {
    "the reader does not wait": (wait(FULL, 0), "", "no box|unwritten|in flight"),
    "nor for the second box": (wait(FULL, 1), "", "may still read|in flight"),
    "the copier does not wait": (wait(EMPTY, 0), "", "in flight|may still read"),
    "too many bytes are announced": (f"{FULL}, {128 * ROWS};", f"{FULL}, 8192;", "deadlock"),
    "too few arrive": (f"{EMPTY}, 32", f"{EMPTY}, 33", "deadlock"),
    "the barriers are not published": ("bar.sync 0;", "", "initialized"),
    "the reader is early": (
        "griddepcontrol.wait;",
        "setp.ge.u32 p, thread, 32; @p griddepcontrol.wait;",
        "before grid",
    ),
}


@pytest.mark.standin
@pytest.mark.usefixtures("revived")
@pytest.mark.parametrize("name", BUGS)
def test_a_planted_bug_is_found(name):
    right, wrong, message = BUGS[name]
    text = kernel([0, 0])
    with pytest.raises(DriverError, match=message):
        run(text.replace(right, wrong), numbered(ROWS, 64).cuda(), [64, ROWS])


@pytest.mark.standin
@pytest.mark.usefixtures("revived")
def test_a_box_may_be_early_only_if_no_earlier_kernel_writes_it():
    text = kernel([0, 0])
    waiting = Kernel(text)
    early = Kernel(
        text.replace("griddepcontrol.wait;", "setp.lt.u32 p, thread, 32; @p griddepcontrol.wait;")
    )
    weight, between, result = (numbered(ROWS, 64).cuda() for _ in range(3))

    def run_after_a_writer(second, source):
        run_overlapping(
            (waiting, between, tensor_map(weight, [64, ROWS])),
            (second, result, tensor_map(source, [64, ROWS])),
            threads=64,
            shared_bytes=128 * ROWS + 16,
        )

    run_after_a_writer(early, weight)
    run_after_a_writer(waiting, between)
    with pytest.raises(DriverError, match="earlier kernel's result"):
        run_after_a_writer(early, between)
