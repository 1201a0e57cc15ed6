"""What each of two ranks runs to check a patched model under DDP and FSDP2."""

import functools

import torch
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from quack_aot import patch, quantize, unpatch
from quack_aot.nn import experts
from quack_aot.nn.blocks import passes as half_passes
from quack_aot.ops.experts import layer_fp8, layer_steps

from . import sparse_models
from .decoders import (
    LAYERS,
    assert_gradients_as_accurate,
    assert_identical,
    build,
    directions,
    gradients,
    step,
    tokens,
)


def shard_packed(module, **options):
    """An older FSDP2 cannot shard integers."""
    if torch.__version__ < "2.14":
        options["ignored_params"] = {x for x in module.parameters() if not x.is_floating_point()}
    return fully_shard(module, **options)


def on_a_rank(rank, store, sparse):
    """Each rank has a batch of its own, so the gradients are the mean of both."""
    torch.set_num_threads(1)
    torch.distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    mesh, batches = (
        torch.distributed.device_mesh.init_device_mesh("cpu", (2,)),
        tokens(shape=(2, 2, 12)),
    )
    calls, launch = [], half_passes.launch
    half_passes.launch = lambda call, x: calls.append(call) or launch(call, x)

    make = sparse_models.build if sparse else build
    # As in a large layer, the experts' second weight gets its gradient after the attention.
    experts.MAX_PLANNED_ELEMENTS, experts.is_worth_keeping = 0, lambda given: True

    def in_ddp(model):
        return torch.nn.parallel.DistributedDataParallel(model)

    def sharded(model):
        for module in *model.model.layers, model:
            fully_shard(
                module, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32)
            )
        return model

    def mean_gradients(wrapped, model, autocast):
        for _ in range(2):  # DDP rebuilds its buckets after the first step
            model.zero_grad()
            with torch.autocast("cpu", enabled=autocast):
                wrapped(batches[rank], labels=batches[rank], use_cache=False).loss.backward()
        return {name: getattr(x, "full_tensor", x.clone)() for name, x in gradients(model).items()}

    for wrap, when in (
        (in_ddp, "before"),
        (in_ddp, "after"),
        (sharded, "before"),
        (sharded, "after"),
    ):
        model, original, exact = (make(dtype=torch.float32) for _ in range(3))
        if when == "before":
            patch(model, logits=False)
        wrapped = wrap(model)
        if when == "after":
            assert not patch(wrapped, logits=False).skipped
        model.gradient_checkpointing_enable()
        ours = mean_gradients(wrapped, model, wrap is in_ddp)
        assert directions(calls) == (8 * LAYERS, 4 * LAYERS), (wrap, when)
        theirs = mean_gradients(wrap(original), original, wrap is in_ddp)
        assert_gradients_as_accurate(ours, theirs, step(exact, batches.flatten(0, 1)))
        unpatch(model)
        original.gradient_checkpointing_enable()
        assert_identical(mean_gradients(wrapped, model, wrap is in_ddp), theirs)

    # However few their rows, the experts multiply in FP8. x's gradient shows that they do.
    products, product, layer_fp8.LEAST_ROWS = [], layer_steps.fp8_product, 0
    layer_steps.fp8_product = lambda *x, **options: products.append(product(*x, **options))
    # DDP averages the gradients in fp32. FSDP2 is given them in bf16, of bf16 weights.
    for wrap, dtype in (in_ddp, torch.float32), (sharded, torch.bfloat16):
        model, alone = make(dtype=torch.float32), make(dtype=torch.float32)
        for x in alone.parameters():
            x.data = x.data.to(dtype)
        wrapped = wrap(model)
        patch(wrapped, fp8=True), patch(alone, fp8=True)
        calls.clear(), products.clear()
        ours = mean_gradients(wrapped, model, wrap is in_ddp)
        assert calls and all(x.half.fp8 for x in calls)
        assert len(products) == 2 * LAYERS * sparse
        first, second = (step(alone, x, wrap is in_ddp) for x in batches)
        assert_identical(ours, {name: (x.float() + second[name]) / 2 for name, x in first.items()})

    # Over frozen 4-bit weights, the norms and the biases still train.
    for wrap in in_ddp, functools.partial(shard_packed, mesh=mesh):
        model, alone = make(dtype=torch.float32), make(dtype=torch.float32)
        quantize(model, "int4"), quantize(alone, "int4")
        calls.clear()
        ours = mean_gradients(wrap(model), model, True)
        assert directions(calls) == (4 * LAYERS, 4 * LAYERS)
        first, second = (step(alone, x, True) for x in batches)
        assert_identical(ours, {name: (x + second[name]) / 2 for name, x in first.items()})
    torch.distributed.destroy_process_group()
