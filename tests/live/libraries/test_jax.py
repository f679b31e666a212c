"""JAX's arrays and compilations. They share one kernel: JAX starts threads, and would slow every later check."""

import contextlib
import json
from importlib.util import find_spec

import pytest
from support import Kernel, run_script

needs_jax = pytest.mark.skipif(not find_spec("jax"), reason="needs jax")
SIZE = 400_000
SETUP = """
import os
os.environ.update(JAX_PLATFORMS="cpu", XLA_FLAGS="--xla_force_host_platform_device_count=2")
import ctypes, functools, itertools, json, jax, jax.numpy as jnp, numpy as np
from leakmagic.frontends.ipython import leakwhy
@functools.partial(jax.jit, static_argnames="rate")
def update(weights, rate):
    return weights - rate * weights
@jax.jit
def double(weights):
    return 2 * weights
def fresh():
    return double(jnp.ones(100_000)).block_until_ready()
def spread(*axes):
    sharding = jax.NamedSharding(jax.make_mesh((2,), ("a",)), jax.sharding.PartitionSpec(*axes))
    return jax.device_put(fresh(), sharding).block_until_ready()
class Box:
    pass
def lose(obj):
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(obj))
x, n, libc = jnp.ones(10), itertools.count(20), ctypes.CDLL(None)
"""


@pytest.fixture(scope="module")
def shared_kernel(tmp_path_factory):
    with contextlib.closing(Kernel(tmp_path_factory.mktemp("jax"))) as kernel:
        kernel.ok(SETUP)
        yield kernel


@pytest.fixture
def kernel(shared_kernel):
    shared_kernel.ok("kept = []")
    return shared_kernel


def holdings(kernel, question):
    """The title, and each row's detail by its path."""
    asked = (
        f"answer = leakwhy.{question}; print(json.dumps([answer.title, {{h.path: h.detail for h in answer.holdings}}]))"
    )
    return json.loads(kernel.ok(asked).stdout)


@needs_jax
def test_leakwhy_counts_each_buffer_once_and_changes_nothing(kernel):
    kernel.ok(
        """
        one = fresh(); alias = jax.device_put(one, jax.devices()[0]); view = np.asarray(one); got = jax.device_get(one)
        assert alias is not one
        orphan = jax.device_get(fresh())[:3]
        sharded, replicated, fetched, split = spread("a"), spread(), spread("a"), spread("a")
        np.asarray(fetched)
        shards = [shard.data for shard in split.addressable_shards]
        keys = jax.random.split(jax.random.key(0), 50_000)
        deleted, donated = fresh(), fresh()
        deleted.delete()
        jax.jit(lambda a: a + 1, donate_argnums=0)(donated)
        jax.make_jaxpr(kept.append)(fresh())
        unfinished = type(one).__new__(type(one))
        import gc; gc.collect(); arrays = len(jax.live_arrays())
        """
    )

    _, rows = holdings(kernel, "largest_holders(get_ipython())")

    sizes = {frozenset(names.split(", ")): float(detail.split(" kB")[0]) for names, detail in rows.items()}
    expected = {"one alias view got": 1, "orphan": 1, "sharded": 1, "replicated": 2, "fetched": 2}
    expected |= {"split shards": 1, "keys": 1}
    assert sizes == pytest.approx({frozenset(names.split()): 400 * n for names, n in expected.items()}, abs=15), str(
        rows
    )
    assert "jax.Array float32[100000] on 2 devices" in rows["sharded"]

    title, rows = holdings(kernel, "why_alive(get_ipython(), 'one')")

    assert "jax.Array float32[100000], 400 kB" in title
    assert rows["alias"] == rows["got"] == "shares its storage; frees none of it yet"
    assert any(path.startswith("view.base") for path in rows)
    assert "deleted or donated" in holdings(kernel, "why_alive(get_ipython(), 'donated')")[0]
    assert "with no data" in holdings(kernel, "why_alive(get_ipython(), 'unfinished')")[0]
    kernel.ok("assert len(jax.live_arrays()) == arrays")


@needs_jax
def test_a_kept_array_is_weighed_and_compiling_in_the_warm_up_is_quiet(kernel):
    report = kernel.check("y = update(x, 0.5)\nkept.append(spread('a'))\nnp.asarray(kept[-1]);", "-n 5")

    (finding,) = report.findings
    assert (finding.path, finding.cell_line.code) == ("kept[-1]._npy_value", "kept.append(spread('a'))")
    assert finding.bytes_per_run == pytest.approx(2 * SIZE, rel=0.03)  # with its copy on the host, but not its shards


@needs_jax
@pytest.mark.mechanism
def test_a_changing_static_argument_is_one_finding_beside_other_leaks(kernel):
    cell = "lose(Box())\nkept.append(double(x))\nlibc.malloc(700_000)\ny = update(x, next(n)).block_until_ready()"

    report = kernel.check(cell, "-n 9")

    assert [(one.kind, one.path, one.cell_line and one.cell_line.line) for one in report.findings] == [
        ("cache", "update", 5),
        ("native", "", 4),
        ("tensor", "kept[-1]", 3),
        ("native", "", 2),
    ], str(report)
    assert "compiles update again each run" in report.findings[0].summary
    assert report.findings[1].bytes_per_run == pytest.approx(700_000, rel=0.25)
    kernel.ok("assert not jax._src.monitoring.get_event_duration_listeners()")


@needs_jax
def test_a_changing_shape_names_the_users_function(kernel):
    report = kernel.check("ones = jnp.ones(next(n))\ndouble(ones).block_until_ready()\ndel ones", "-n 4")

    (finding,) = report.findings
    assert (finding.kind, finding.path, finding.cell_line.line) == ("cache", "double", 3)
    assert finding.bytes_per_run == report.bytes_per_run
    assert "line 2 compiles broadcast_in_dim too" in str(report)


@needs_jax
def test_a_new_function_each_run_is_a_leak_only_if_it_is_kept(kernel):
    cell = "f = jax.jit(lambda a: a + 1)\ny = f(x).block_until_ready()"

    kept, dropped = kernel.check(f"{cell}\nkept.append(f)", "-n 4"), kernel.check(cell, "-n 6")

    assert [(one.kind, one.path) for one in kept.findings] == [("cache", "<lambda>")], str(kept)
    assert "kept keeps the compiled functions" in str(kept)
    assert dropped.verdict == "clean", str(dropped)


@needs_jax
def test_entries_that_change_places_in_a_c_cache_are_no_growth(kernel):
    kernel.ok(
        """
        table_of = jax._src.util.weakref_lru_cache(lambda key: bytearray(key.size))
        def entry(size):
            key = Box()
            key.size = size
            table_of(key)
            return key
        def renew():
            for at, key in enumerate(keys):
                keys[at] = entry(key.size)
        keys, spare = [entry(100_000 * n) for n in range(1, 9)], [Box() for _ in range(500)]
        """
    )
    cell = "del spare[:8]\nrenew()"  # so that the new keys get other addresses

    renewed, added = kernel.check(cell, "-n 12"), kernel.check("kept.append(entry(400_000))", "-n 6")

    assert (renewed.verdict, renewed.findings) == ("clean", ()), str(renewed)
    assert (added.verdict, added.bytes_per_run) == ("leak", pytest.approx(SIZE, rel=0.02)), str(added)


@needs_jax
def test_following_a_job_that_imports_jax_itself(tmp_path):
    source = """
        import leakmagic
        with leakmagic.follow() as run:
            import jax
            update = jax.jit(lambda weights, rate: weights * rate, static_argnums=1)
            for step in range(45):
                update(1.0, step).block_until_ready()
                run.tick()
        print(run.report.verdict, *((one.kind, one.path, one.cell_line.line) for one in run.report.findings))
    """
    assert run_script(tmp_path, source, JAX_PLATFORMS="cpu").strip() == "leak ('cache', '<lambda>', 7)"


@needs_jax
def test_a_check_initialises_no_backend(tmp_path):
    source = """
        import jax, leakmagic
        print(leakmagic.check(lambda: None, runs=3).verdict, jax._src.xla_bridge.backends_are_initialized())
    """
    assert run_script(tmp_path, source).split() == ["clean", "False"]
