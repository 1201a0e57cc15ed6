"""The cache with a fake compiler, and the real compiler on one kernel of each family."""

from dataclasses import replace

import pytest
from support import packs, workers

from quack_aot.core.problem import Group
from quack_aot.generator.ops import gemm
from quack_aot.generator.spaces import support
from quack_aot.generator.toolchain import keys
from quack_aot.generator.toolchain.cache import build

pytestmark = pytest.mark.usefixtures("compiler")
CLEAR = support.recipes("sm_90a")["clear"]


def named(*names):
    return [replace(CLEAR, name=str(name)) for name in names]


def test_compiling_again_gives_the_shipped_cubins(tmp_path):
    names = [f"gemm_bf16_nt_{packs.baked(x)[0]}" for x in ("persistent", "split", "gemv")]
    built, failed = build([gemm.recipe(name, "sm_90a") for name in names], tmp_path)

    assert not failed
    for name in names:
        kernel, fatbin = built[name]
        assert kernel.cubin_sha256 == packs.shipped().kernels[name].cubin_sha256
        assert name in kernel.entry
        assert fatbin[:4] == bytes.fromhex("50ed55ba")


def test_an_fp16_kernel_made_from_its_twins_ptx_is_the_one_that_tracing_gives(tmp_path):
    for epilogue, layout in ((None, "nt"), ("dgated", "nn")):
        name = Group("fp16", layout, epilogue).kernel(
            packs.baked("split", "fp16", layout, epilogue)[0]
        )
        recipe = gemm.recipe(name, "sm_90a")
        built, _ = build([replace(recipe, bf16_twin=None)], tmp_path)
        assert (
            recipe.bf16_twin
            and built[name][0].cubin_sha256 == packs.shipped().kernels[name].cubin_sha256
        )


def test_a_new_activation_recompiles_only_the_fused_kernels(monkeypatch, tmp_path):
    recipes = [
        gemm.recipe(f"{x}_{packs.PINGPONG}", "sm_90a") for x in ("gemm_bf16_nt", "gemm_act_bf16_nt")
    ]
    before = [keys.cache_key(x) for x in recipes]
    ((name, path),) = keys.TRACED.items()
    (tmp_path / "copy.py").write_text(path.read_text() + "def square(x): return x * x")
    monkeypatch.setitem(keys.TRACED, name, tmp_path / "copy.py")
    monkeypatch.setattr(keys, "source_hash", keys.source_hash.__wrapped__)
    assert [keys.cache_key(x) == key for x, key in zip(recipes, before, strict=True)] == [
        True,
        False,
    ]


@pytest.mark.parametrize(
    ("constant", "kernel"),
    [
        ("rows.UNIT", "rows.softmax"),
        ("rows.EXCHANGE_BYTES", "rows.softmax"),
        ("rows.NORM_STATISTICS", "rows.norm"),
        ("problem.BY_HALF", "sm90.fused"),
    ],
)
def test_a_constant_of_the_core_recompiles_the_kernels_that_use_it(monkeypatch, constant, kernel):
    hash_of = keys.source_hash.__wrapped__
    used, unused = hash_of(kernel), hash_of("support.clear")
    monkeypatch.setattr(f"{keys.CORE}.{constant}", 77)
    assert hash_of(kernel) != used
    assert hash_of("support.clear") == unused


def test_a_recipe_that_disagrees_with_its_cubin_is_refused(tmp_path):
    built, failed = build([replace(CLEAR, params=(*CLEAR.params, ("unused", "i32")))], tmp_path)
    assert not built
    assert "takes parameters of [8, 8] bytes; its recipe, [8, 8, 4]" in failed["clear"]


def test_a_compile_that_hangs_or_crashes_is_retried_and_costs_only_itself(tmp_path):
    flaky = tmp_path / "flaky"
    recipes = named("hang", "good", "crash", flaky)
    built, failed = build(recipes, tmp_path, work=workers.fake_compile, limit_s=2)

    assert set(built) == {"good", str(flaky)}
    assert failed == {"hang": "hung for 2 s", "crash": "crashed with exit code -6"}


def test_only_what_is_missing_or_damaged_is_compiled_again(tmp_path):
    recipes = named("kept", "damaged", "lost")
    first, _ = build(recipes, tmp_path, work=workers.fake_compile)
    kept, damaged, lost = (tmp_path / keys.cache_key(x) for x in recipes)
    damaged.write_bytes(damaged.read_bytes()[:-1])
    lost.unlink()
    inode = kept.stat().st_ino

    assert build(recipes, tmp_path, work=workers.fake_compile) == (first, {})
    assert kept.stat().st_ino == inode
    build(recipes, tmp_path, cold=True, work=workers.fake_compile)
    assert kept.stat().st_ino != inode


def test_the_key_covers_the_config_the_sources_and_the_compiler(monkeypatch, tmp_path):
    recipe = gemm.recipe("gemm_bf16_nt_persistent_128x256x64_c2x1_s4", "sm_90a")
    key, locate = keys.cache_key(recipe), keys.locate
    monkeypatch.setattr(keys, "source_hash", keys.source_hash.__wrapped__)

    def key_with(module, text):
        copy = tmp_path / "copy.py"
        copy.write_text(locate(f"{keys.GENERATOR}.{module}").read_text() + text)
        with monkeypatch.context() as patch:
            patch.setattr(keys, "locate", lambda x: copy if x.endswith(module) else locate(x))
            return keys.cache_key(recipe)

    assert key_with("kernels.common.ptx", "X = 1") != key
    assert key_with("kernels.common.ptx", "# a comment") == key
    assert key_with("kernels.warp_mma.gemv", "X = 1") == key
    assert keys.cache_key(replace(recipe, geometry=replace(recipe.geometry, stages=3))) != key
    monkeypatch.setattr(keys, "tool_versions", lambda: ["5.0.0", "12.9"])
    assert keys.cache_key(recipe) != key
