"""Memory that no Python object shows: malloc's, other allocators', devices' and child processes'."""

import pytest
import tomli
from support import ROOT, needs_torch

LIBC = """
import ctypes, mmap
libc = ctypes.CDLL(None)
libc.malloc.restype = libc.mmap.restype = ctypes.c_void_p
libc.free.argtypes = [ctypes.c_void_p]
libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
def mapped(size):
    address = libc.mmap(None, ctypes.c_size_t(size), 3, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, ctypes.c_long(0))
    ctypes.memset(address, 1, size)
    return address
"""


def test_line_that_takes_most_is_not_blamed_if_a_later_one_gives_it_back(kernel):
    kernel.ok(LIBC)

    report = kernel.check("big = libc.malloc(900_000)\nlibc.malloc(100_000)\nlibc.free(big)")

    assert (report.findings[0].kind, report.findings[0].path, report.findings[0].cell_line.line) == ("native", "", 3)


@pytest.mark.mechanism
def test_pages_from_mmap_are_seen(kernel):
    kernel.ok(LIBC)

    report = kernel.check("x = 1\naddress = mapped(2_000_000)")

    assert (report.verdict, report.findings[0].kind, report.findings[0].cell_line.line) == ("leak", "native", 3)
    assert report.bytes_per_run == pytest.approx(2_000_000, rel=0.1)
    assert kernel.check("libc.munmap(mapped(2_000_000), 2_000_000)").verdict == "clean"


@pytest.mark.mechanism
def test_filling_a_buffer_that_was_there_is_no_leak(kernel):
    kernel.ok("import numpy as np; replay = np.zeros((100, 500_000)); n = 0")

    assert kernel.check("replay[n] = 1\nn += 1").verdict == "clean"


@pytest.mark.parametrize(
    ("library", "making"),
    [
        ("pyarrow", "pyarrow.compute.add(pyarrow.array(data), 1)"),
        ("polars", "polars.Series(data) + 1"),
        ("mmap", "filled(mmap.mmap(-1, 2_000_000))"),
    ],
)
def test_what_an_extension_object_owns_is_credited_to_its_holder(kernel, library, making):
    pytest.importorskip(library)
    kernel.ok(f"import numpy, {library}{'.compute' * (library == 'pyarrow')}\ndata = numpy.ones(250_000); kept = []")
    kernel.ok("def filled(pages):\n    pages.write(data)\n    return pages")

    healthy = kernel.check(f"last = {making}")
    report = kernel.check(f"kept.append({making})")

    assert healthy.verdict in ("clean", "bounded"), healthy
    assert [finding.path[:8] for finding in report.findings] == ["kept[-1]"], report
    assert report.bytes_per_run == pytest.approx(2_000_000, rel=0.3)


def test_arrow_column_is_credited_to_the_table_that_the_same_line_makes_larger(kernel):
    pytest.importorskip("pandas")
    pytest.importorskip("pyarrow")
    kernel.ok(
        LIBC
        + """
import pandas
def rows(): return pandas.DataFrame({"text": pandas.array(["x" * 100] * 500, "string[pyarrow]"), "score": 1.0})
table, scores = rows(), rows()[["score"]]
"""
    )

    together = kernel.check("table = pandas.concat([table, rows()], ignore_index=True)")
    apart = kernel.check("scores = pandas.concat([scores, rows()[['score']]])\nlost = libc.malloc(60_000)")

    assert [finding.path[:5] for finding in together.findings] == ["table"], together
    assert together.bytes_per_run == pytest.approx(58_000, rel=0.3)
    assert [finding.path[:6] for finding in apart.findings] == ["", "scores"], apart


@pytest.fixture
def leaky_csr_product(kernel):
    pytest.importorskip("memray")
    if kernel.ok("import torch; print(torch.backends.mkl.is_available())").stdout != "True\n":
        pytest.skip("only MKL builds have this leak")


@needs_torch("2.1")
def test_operator_and_the_function_that_it_calls_are_named(kernel, leaky_csr_product):
    kernel.ok("import sys, torch; dense = (torch.rand(200, 200) < 0.05).float(); sparse = dense.to_sparse_csr()")

    report = kernel.check("mixed = sparse @ dense\nboth = (sparse @ sparse) @ dense", "-n 9")

    assert "aten.mm → mkl_sparse_spmm" in report.findings[0].summary, str(report)
    assert report.findings[0].cell_line.line == 3
    assert {frame.function: frame.library for frame in report.findings[0].native_stack}["aten.mm"] == "libtorch_cpu.so"
    assert kernel.ok("print('torch._dynamo' in sys.modules)").stdout == "False\n"


def test_tiny_leak_takes_no_traced_run_from_a_large_native_one(kernel):
    kernel.ok(LIBC + "log = []")
    cell = "libc.malloc(500_000)\nlog.append([])"

    short, ample, ignoring = (kernel.check(cell, options) for options in ("-n 5", "-n 8", "-n 5 --ignore log"))

    for report in (short, ample):
        assert (report.findings[0].kind, report.findings[0].cell_line.line) == ("native", 2), str(report)
        assert report.findings[1].path.startswith("log"), str(report)
    assert short.findings[1].cell_line is None
    assert "Too few runs were left to trace every finding: try -n 10." in str(short)
    assert ample.findings[1].cell_line.line == 3
    assert "Too few runs" not in str(ample) + str(ignoring)
    assert [finding.cell_line.line for finding in ignoring.findings] == [2]


@needs_torch
def test_library_line_and_operator_are_found_under_a_tensor_subclass(kernel, leaky_csr_product):
    pytest.importorskip("torch_geometric")
    case = tomli.loads((ROOT / "tests" / "cases" / "core_sparse_addmetapaths_csr_matmul.toml").read_text("utf-8"))
    kernel.ok(case["setup"])

    report = kernel.check(case["cell"], "-n 12")

    finding = report.findings[0]
    assert "aten.mm → mkl_sparse_spmm" in finding.summary, str(report)
    assert finding.source_line.file.startswith("torch_geometric")
    assert "torch.matmul(" in finding.source_line.code


@needs_torch("2.1")
def test_tracing_native_memory_compiles_nothing_anew(kernel):
    kernel.ok(LIBC + "import torch\nfast = torch.compile(lambda x: x.sin() + 1, backend='eager', fullgraph=True)")

    report = kernel.check("y = fast(torch.ones(3)), libc.malloc(100_000)", "-n 12")

    assert (report.verdict, report.findings[0].cell_line.line) == ("leak", 2)
    assert kernel.ok("print(dict(torch._dynamo.utils.counters['stats'])['unique_graphs'])").stdout == "1\n"


@pytest.mark.parametrize(("keeps", "verdict"), [("kept.append", "leak"), ("len", "clean")])
def test_growth_in_a_child_process_is_reported_as_its_own(kernel, keeps, verdict):
    child = f"import sys\nkept = []\nfor line in sys.stdin:\n    {keeps}(b'x' * 3_000_000)\n    print(flush=True)"
    kernel.ok(
        f"import sys, subprocess\nchild = subprocess.Popen([sys.executable, '-c', {child!r}], stdin=-1, stdout=-1)"
    )

    report = kernel.check("child.stdin.write(b'\\n'); child.stdin.flush(); child.stdout.readline();")

    assert report.verdict == verdict
    if verdict == "leak":
        name = f"child process {kernel.ok('print(child.pid)').stdout.strip()}"
        assert report.findings[0].summary.startswith(name)
        assert any(series["name"].startswith(name) for series in report.to_dict()["series"])
        assert report.bytes_per_run == pytest.approx(3_000_000, rel=0.1)
