"""What `bench` prints for the loss, quantising, 4-bit layers, the experts, and the host's times."""

from collections.abc import Sequence

from ..core.errors import QuackError


def run_steps(suites: Sequence[str], compiled: bool) -> None:
    if "linear-loss" in suites:
        print_linear_loss(compiled)
    if "quantize" in suites:
        print_quantize(compiled)
    if "4bit" in suites:
        print_four_bits()
    if "experts" in suites:
        from .bench_experts import print_training

        print_training()
    if "experts-decode" in suites:
        from .bench_experts import print_decoding

        print_decoding()
    if "all" in suites or "host" in suites:
        print_host_times(compiled)


def print_linear_loss(compiled: bool) -> None:
    from ..bench.row_bench import LOSS_SIZES, bench_linear_loss

    sides = bench_linear_loss(compiled, LOSS_SIZES)
    title = "linear cross-entropy, forward and backward: {} tokens, hidden {}, vocabulary {}"
    print(f"\n{title.format(*LOSS_SIZES)}\n{'':10}{'ms':>9}{'ratio':>7}{'peak MiB':>10}")
    for name, x in sides.items():
        ratio = sides["eager"].step_ms / x.step_ms
        print(f"{name:<10}{x.step_ms:9.2f}{ratio:7.3f}{x.peak_bytes / 2**20:10.0f}")
    if wrong := [name for name, x in sides.items() if not x.right]:
        raise QuackError(f"linear cross-entropy differs between eager PyTorch and {wrong[0]}")


def print_quantize(compiled: bool) -> None:
    from ..bench import quantize_bench

    print("\nquantize_fp8 on bf16. TB/s count the input and the results, once.")
    titles = "".join(f"{x:>10}" for x in ("our us", "eager", "compiled", "our TB/s"))
    print(f"{'scaling':<21}{'shape':<15}{'check':<6}{titles}")
    for shape in quantize_bench.SHAPES:
        for x in quantize_bench.bench_quantize(shape, compiled):
            name, sizes = x.scaling + ", transposed" * x.transposed, "{} x {}".format(*shape)
            times = (x.our_us, x.eager_us, x.compiled_us)
            cells = "".join(f"{y:10.1f}" if y else f"{'-':>10}" for y in times)
            check = "right" if x.right else "WRONG"
            print(f"{name:<21}{sizes:<15}{check:<6}{cells}{x.tbps:10.2f}", flush=True)
            if not x.right:
                raise QuackError(f"quantize_fp8 by {name} differs from its definition")


def print_four_bits() -> None:
    from ..bench import packed_bench

    print("\nlinear_func on int4 in groups of 128, beside ours on bf16. TB/s count the weight.")
    titles = "".join(f"{x:>10}" for x in ("our us", "bf16 us", "ratio", "TB/s", "TFLOP/s"))
    print(f"{'M x N x K':<22}{'check':<6}{titles}")
    for shape in packed_bench.SHAPES:
        x, sizes = packed_bench.bench_packed(*shape), "{} x {} x {}".format(*shape)
        figures = x.our_us, x.bf16_us, x.bf16_us / x.our_us, x.tbps, x.tflops
        cells = "".join(f"{y:10.2f}" for y in figures)
        print(f"{sizes:<22}{'right' if x.right else 'WRONG':<6}{cells}", flush=True)
        if not x.right:
            raise QuackError(f"wrong results on {sizes}")


def print_new_size_times() -> None:
    from ..bench import host

    for title, rival, (ours, theirs) in (
        # This comes first, while PyTorch has met none of its sizes.
        ("call with a new M that shares no choice", "torch.mm", host.new_m_us(step=8)),
        ("call with a new M", "torch.mm", host.new_m_us(step=1)),
        ("batched call whose N grows", "torch.bmm", host.growing_n_us()),
        ("rmsnorm on a new number of rows", "F.rms_norm", host.new_rows_us()),
    ):
        print(f"{title}: {ours:.0f} us; {rival} {theirs:.0f} us; ratio {theirs / ours:.2f}")


def print_host_times(compiled: bool) -> None:
    from ..bench import host

    ours, theirs = host.repeated_call_us()
    print(f"\nrepeated call: {ours:.1f} us; torch.mm {theirs:.1f} us; ratio {theirs / ours:.2f}")
    for shape, bias in (((256, 256), False), ((4, 64, 256), False), ((4, 64, 256), True)):
        ours, theirs, *more = host.linear_us(shape, bias, compiled and len(shape) == 2)
        times = f"{ours:.1f} us; F.linear {theirs:.1f} us; ratio {theirs / ours:.2f}"
        rival = "; torch.compile {:.1f} us, first result in {:.1f} s".format(*more) if more else ""
        print(f"linear_func on {shape}{' with a bias' if bias else ''}: {times}{rival}")
    print_new_size_times()
    print(f"import to first result: {host.first_result_s():.3f} s")
