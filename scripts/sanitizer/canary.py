"""`python -m sanitizer.canary TOOL` makes one error of the tool's kind, by our loader and launcher.

A tool that watches nothing also reports no errors. This tells the two apart. For memcheck, the
baked `clear` writes just past a tensor, into the tool's padding, which also shows that PyTorch's
allocator is off. No baked kernel can be made to race, so the others get the one below.
"""

import sys

import torch

from quack_aot._launcher import launch
from quack_aot.core.errors import DriverError
from quack_aot.packs.pack import Kernel
from quack_aot.planning.launch import Launch
from quack_aot.runtime.device import get_device
from quack_aot.runtime.steps import Loaded, pack_step

KERNEL = Kernel("canary", "quack_aot_canary_0", "", "", 64, 0, 1, "out:ptr callers:i32", {})
NAMED = 16
PTX = f"""
.version 7.8
.target sm_90
.address_size 64

.visible .entry {KERNEL.entry}(.param .u64 out, .param .u32 callers) {{
  .shared .align 4 .b32 words[{KERNEL.threads}];
  .reg .pred named, idle;
  .reg .b32 me, base, at, other, mask, count, value;
  .reg .b64 target;

  // With no barrier, each warp reads what the other writes.
  mov.u32 me, %tid.x;
  mov.u32 base, words;
  mad.lo.u32 at, me, 4, base;
  st.shared.b32 [at], me;
  xor.b32 other, me, 32;
  mad.lo.u32 other, other, 4, base;
  ld.shared.b32 value, [other];

  // With over {NAMED} callers, the barrier's mask leaves one out.
  setp.lt.u32 named, me, {NAMED};
  vote.sync.ballot.b32 mask, named, -1;
  ld.param.u32 count, [callers];
  setp.ge.u32 idle, me, count;
  @idle bra done;
  st.shared.b32 [at], value;
  bar.warp.sync mask;
  ld.shared.b32 value, [base];
done:
  ld.param.u64 target, [out];
  st.global.b32 [target], value;
  ret;
}}
"""


def provoke(tool: str) -> None:
    out = torch.empty(16, dtype=torch.uint8, device="cuda")
    device = get_device(torch.cuda.current_device())
    if tool == "memcheck":
        plan = device.bind([Launch("clear", 1, 1, {"start": out.data_ptr(), "units": 2})])
    else:
        image = PTX.encode() + b"\0"
        handle = device.driver.load(image, KERNEL.entry, device.ordinal, device.context, 0)
        values = {"out": out.data_ptr(), "callers": NAMED + (tool == "synccheck")}
        plan = device.header + pack_step(Loaded(KERNEL, handle), Launch(KERNEL.name, 1, 1, values))
    if status := launch(plan, 0, ()):
        raise DriverError(f"the launch failed: {device.driver.describe(status)}")
    torch.cuda.synchronize()


if __name__ == "__main__":
    provoke(sys.argv[1])
