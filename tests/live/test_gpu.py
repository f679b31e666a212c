"""Whole checks on a real device, or on the CPU where there is none.

`make test-gpu` runs this file alone, where there is no IPython, so it must not import `support` or use `conftest`.
"""

import ctypes
import gc
import inspect
import os
from functools import partial

import pytest

import leakmagic

WANTED = os.environ.get("LEAKMAGIC_TEST_DEVICE")
MB = 2**20

pytestmark = pytest.mark.torch


@pytest.fixture(scope="module")
def torch():
    try:
        import torch
    except ImportError as error:
        pytest.exit(f"These tests need torch, which this Python cannot import: {error}", 1)
    return torch


@pytest.fixture(scope="module")
def device(torch):
    """As a report names it."""
    apis = {"cuda": torch.cuda, "xpu": getattr(torch, "xpu", None), "mps": getattr(torch.backends, "mps", None)}
    found = [f"{kind}:0" for kind, api in apis.items() if api and api.is_available()]
    usable = found if WANTED == "gpu" else [one for one in (*found, "cpu") if one.startswith(WANTED or "")]
    if not usable:
        wanted = "CUDA, XPU or MPS" if WANTED == "gpu" else WANTED
        pytest.exit(f"torch {torch.__version__} finds no {wanted} device. To run without: make test-gpu DEVICE=cpu", 1)
    return usable[0]


@pytest.fixture
def cuda(device):
    if not device.startswith("cuda"):
        pytest.skip("needs a CUDA device")
    return device


@pytest.fixture
def model(torch, device):
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(256, 1024), torch.nn.ReLU(), torch.nn.Linear(1024, 1)).to(device)


@pytest.fixture
def get_loss(torch, device, model):
    """Its graph saves 1 MB of activations, and a quarter as much of input."""
    return lambda: model(torch.randn(256, 256, device=device)).square().mean()


def check(step, runs=8):
    return sound(leakmagic.check(step, runs=runs))


def sound(report):
    print(report)  # for pytest to show if the test fails
    assert "itself failed" not in str(report)
    return report


def blames(report, function, text):
    """Whether it names the line of `function` that has this text."""
    lines, first = inspect.getsourcelines(function)
    (number,) = (number for number, line in enumerate(lines, first) if text in line)
    return f"line {number}:  " in str(report)


def test_kept_tensor_counts_once_and_on_its_device(torch, device):
    kept = []

    report = check(lambda: kept.append(torch.ones(MB // 4, device=device)))

    assert (report.verdict, len(report.findings)) == ("leak", 1)
    assert report.bytes_per_run == pytest.approx(MB, rel=0.01)
    if device != "cpu":
        assert report.bytes_by_device[device] == MB
        assert f"on {device}" in str(report).splitlines()[0]
        assert f"{device} allocator" in [series["name"] for series in report.to_dict()["series"]]


def test_replaced_tensor_is_clean(torch, device):
    last = {}

    assert check(lambda: last.update(x=torch.ones(MB // 4, device=device))).verdict == "clean"


@pytest.mark.torch("2.7")  # before, a graph does not show what it saves
def test_retained_graph(torch, device, get_loss):
    history = []

    def step():
        loss = get_loss()
        history.append(loss)

    report = check(step)

    assert (report.verdict, len(report.findings)) == ("leak", 1)
    assert "autograd graph" in report.findings[0].summary
    assert report.bytes_by_device[device] == pytest.approx(1.25 * MB, rel=0.05)
    assert blames(report, step, "history.append")


def test_loss_that_is_read_as_a_number_keeps_no_graph(get_loss):
    last = {}

    assert check(lambda: last.update(loss=get_loss().item())).verdict == "clean"


@pytest.mark.parametrize(("is_ring", "verdict"), [(True, "cycle"), (False, "clean")])
def test_cycle(torch, device, is_ring, verdict):
    def step():
        state = {"activations": torch.ones(MB, device=device)}
        state["owner"] = state if is_ring else None

    report = check(step)

    assert report.verdict == verdict
    if is_ring:
        assert report.bytes_by_device[device] == pytest.approx(4 * MB, rel=0.05)


@pytest.fixture
def allocator(torch, device):
    """Its two functions, which no tensor is behind."""
    if device.startswith("cuda"):
        return partial(torch.cuda.caching_allocator_alloc, device=0), torch.cuda.caching_allocator_delete
    libc = ctypes.CDLL(None) if device == "cpu" and os.name == "posix" else None
    if not hasattr(libc, "mallinfo2"):
        pytest.skip("needs CUDA's allocator or glibc's")
    libc.malloc.restype, libc.free.argtypes = ctypes.c_void_p, [ctypes.c_void_p]
    return libc.malloc, libc.free


@pytest.mark.parametrize(("frees", "verdict"), [(False, "leak"), (True, "clean")])
def test_raw_allocation(device, allocator, frees, verdict):
    allocate, free = allocator

    def step():
        address = allocate(3 * MB + 1)
        if frees:
            free(address)

    report = check(step)

    assert report.verdict == verdict
    if not frees:
        assert [finding.kind for finding in report.findings] == ["native"]
        assert report.bytes_by_device[device] == pytest.approx(3 * MB, rel=0.01)
        assert blames(report, step, "allocate(")


def test_mixed_precision_step_is_clean(torch, device, model, get_loss):
    if not hasattr(getattr(torch, "amp", None), "GradScaler"):
        pytest.skip("needs torch 2.3, whose scaler is for any device")
    kind, optimizer = torch.device(device).type, torch.optim.AdamW(model.parameters())
    scaler = torch.amp.GradScaler(kind, init_scale=16.0)  # so low that no step is skipped
    before = model[0].weight.detach().clone()

    def step():
        optimizer.zero_grad()
        with torch.autocast(kind):
            loss = get_loss()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()

    assert check(step).verdict == "clean"
    assert not torch.equal(model[0].weight, before)


@pytest.mark.torch("2.0")  # before, optimizers have no global hook
@pytest.mark.parametrize(("keeps", "verdict"), [(True, "leak"), (False, "clean")])
def test_followed_run(torch, device, model, keeps, verdict):
    optimizer, outputs = torch.optim.SGD(model.parameters(), lr=0.001), []

    def train():
        for _ in range(100):
            optimizer.zero_grad()
            hidden = model[0](torch.randn(32, 256, device=device))
            model[1:](hidden).square().mean().backward()
            optimizer.step()
            if keeps:
                outputs.append(hidden.detach())

    with leakmagic.follow() as run:
        train()
    report = sound(run.report)

    assert (report.verdict, report.executions) == (verdict, 100)
    if keeps:
        assert report.bytes_by_device[device] == pytest.approx(MB / 8, rel=0.05)
        assert blames(report, train, "outputs.append")


def test_store_in_a_backward_hook_gets_its_own_line(model, get_loss):
    """On a GPU the hook runs on a thread of autograd's."""
    gradients = []

    def hook(gradient):
        gradients.append(gradient.clone())

    model[0].weight.register_hook(hook)

    report = check(lambda: get_loss().backward())

    assert report.verdict == "leak"
    assert blames(report, hook, "gradients.append")


def test_blocks_that_are_larger_than_their_tensors_are_no_second_leak(torch, cuda):
    kept = []

    report = check(lambda: kept.append([torch.ones(129, device=cuda) for _ in range(100)]))

    assert (len(report.findings), report.bytes_by_device[cuda]) == (1, 100 * 129 * 4)


def test_pinned_tensor_counts_once_and_as_its_whole_block(torch, cuda):
    kept = []

    report = check(lambda: kept.append(torch.ones(MB + 1000).pin_memory()), runs=12)

    assert len(report.findings) == 1
    assert report.bytes_per_run == pytest.approx(8 * MB, rel=0.02)


def test_garbage_is_not_held_back_on_the_device(torch, cuda):
    def step():
        for _ in range(16):
            ring = [torch.empty(512 * MB, dtype=torch.uint8, device=cuda)]
            ring.append(ring)
            del ring
            _ = [[] for _ in range(2 * gc.get_threshold()[0])]

    def peak(run):
        gc.collect()
        torch.cuda.reset_peak_memory_stats()
        run()
        return torch.cuda.max_memory_allocated()

    assert peak(lambda: check(step, runs=3)) <= peak(step) + 1024 * MB


def test_peak_is_the_devices_own_mark(torch, cuda, get_loss):
    def step():
        get_loss().backward()

    step()
    torch.cuda.reset_peak_memory_stats()
    step()
    height = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()

    peak = sound(leakmagic.check(step, peak=True)).peak

    assert peak.bytes_by_device[cuda] == pytest.approx(height, rel=0.1)
    assert "activations" in {part.role for part in peak.parts}


def test_failed_allocation_gives_its_size_and_the_locals(torch, device, capsys):
    def step():
        table = torch.ones(4 * MB, device=device)
        return table, torch.empty(2**50, dtype=torch.uint8, device=device)

    with pytest.raises(RuntimeError):
        leakmagic.check(step)

    printed = capsys.readouterr().err
    assert "more was asked for" in printed
    assert "step() → local 'table'" in printed


def test_model_ends_trained_once(torch, model, get_loss):
    def train(run):
        model.load_state_dict(start)
        torch.manual_seed(1)
        optimizer = torch.optim.Adam(model.parameters())

        def step():
            optimizer.zero_grad()
            get_loss().backward()
            optimizer.step()

        run(step)
        return [weight.detach().cpu().clone() for weight in model.parameters()]

    start = {name: tensor.cpu().clone() for name, tensor in model.state_dict().items()}

    checked, plain = train(lambda step: sound(leakmagic.check(step))), train(lambda step: step())

    assert all(map(partial(torch.allclose, atol=1e-5), checked, plain))


def test_copy_of_the_model_is_not_on_the_device(torch, cuda, model, get_loss):
    optimizer = torch.optim.Adam(model.parameters())

    def step():
        optimizer.zero_grad()
        get_loss().backward()
        optimizer.step()

    def peak_of(runs):
        torch.cuda.reset_peak_memory_stats()
        report = check(step, runs)
        return report.verdict, "was reset" in str(report), torch.cuda.max_memory_allocated()

    rewound, trained_on = peak_of(None), peak_of(5)

    assert rewound == ("clean", True, trained_on[2])
