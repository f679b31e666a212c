"""However a check ends, the model is as one run left it, and putting it back disturbs nothing else."""

import itertools
import threading
import weakref
from types import SimpleNamespace

import pytest
from support import needs_torch, run_script, without_faults

import leakmagic
from leakmagic.counters import headroom
from leakmagic.features.rewind import capture, copies

pytestmark = needs_torch


def make_job(width=8):
    import torch

    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(width, width), torch.nn.BatchNorm1d(width), torch.nn.Dropout())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, dampening=0.1)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1)

    def step():
        optimizer.zero_grad()
        model(torch.randn(4, width)).pow(2).mean().backward()
        optimizer.step()
        schedule.step()

    def state():
        moments = [state["momentum_buffer"] for state in optimizer.state.values()]
        tensors = [*model.state_dict().values(), *moments, *(weight.grad for weight in model.parameters())]
        return [tensor.tolist() for tensor in (*tensors, torch.get_rng_state())], schedule.state_dict()

    return SimpleNamespace(model=model, optimizer=optimizer, step=step, state=state)


def after_one_step(width=8):
    job = make_job(width)
    job.step()
    return job.state()


@pytest.mark.parametrize("error", [KeyboardInterrupt, ValueError])
@pytest.mark.parametrize("run", [2, 5, 8])
@pytest.mark.parametrize("has_stepped", [False, True])
def test_run_that_is_cut_short_is_undone(error, run, has_stepped):
    expected, job, runs = after_one_step(), make_job(), itertools.count(1)

    def step():
        is_due = next(runs) == run
        if has_stepped or not is_due:
            job.step()
        if is_due:
            raise error

    with pytest.raises(error):
        leakmagic.check(step)

    assert job.state() == expected


@pytest.mark.parametrize("writes", [{2}, {20}, {3, 4, 7}], ids=["first rewind", "later", "again while it ends"])
def test_interrupt_in_the_middle_of_putting_back_leaves_no_mixture(monkeypatch, writes):
    expected, job, write_to, calls = after_one_step(), make_job(), copies.Copy.write_to, itertools.count(1)

    def interrupted(copy, span):
        if next(calls) in writes:
            raise KeyboardInterrupt
        write_to(copy, span)

    monkeypatch.setattr(copies.Copy, "write_to", interrupted)
    with pytest.raises(KeyboardInterrupt):
        leakmagic.check(job.step)

    assert job.state() == expected


def test_optimizer_that_an_interrupted_run_has_made_gets_the_first_runs_state(shell):
    shell.run_cell("import torch; weight, runs = torch.zeros(2, requires_grad=True), 0")

    shell.run_cell(
        "%%leakcheck\noptimizer = torch.optim.SGD([weight], lr=1, momentum=0.5)\n"
        "if (runs := runs + 1) == 4: raise KeyboardInterrupt\n"
        "weight.sum().backward(); optimizer.step()"
    )

    assert shell.ev("runs, weight.tolist(), optimizer.state[weight]['momentum_buffer'].tolist()") == (
        4,
        [-1, -1],
        [1, 1],
    )


def test_models_that_the_cell_collects_are_left_as_they_are(check, shell):
    setup = "import copy, torch; model, kept = torch.nn.Linear(1, 1), []; torch.nn.init.zeros_(model.bias)"

    report = check(setup, "model = copy.deepcopy(model); model.bias.data.fill_(1); kept.append(model)", "")

    assert (report.verdict, shell.ev("{model.bias.item() for model in kept}")) == ("leak", {1})


def test_memory_guard_leaves_the_model_trained_once(monkeypatch):
    expected, job, runs = after_one_step(), make_job(), []
    shortage = headroom.Shortage("cpu", 2, 1)
    monkeypatch.setattr(headroom.Headroom, "shortage", lambda *args: shortage if len(runs) > 3 else None)

    report = without_faults(leakmagic.check(lambda: runs.append(job.step())))

    assert (report.verdict, report.executions, job.state()) == ("inconclusive", 4, expected)


@pytest.mark.parametrize("warmup", [0, 2])
@pytest.mark.parametrize("room", [0, 50_000], ids=["for no copy", "for the start alone"])
def test_without_room_the_step_runs_once(monkeypatch, room, warmup):
    expected, job = after_one_step(64), make_job(64)
    monkeypatch.setattr(copies, "_room", lambda: room)

    report = without_faults(leakmagic.check(job.step, warmup=warmup))

    assert (report.verdict, report.executions, job.state()) == ("inconclusive", 1, expected)
    assert all(words in str(report) for words in ("ran once", "no room", "leakmagic.follow()", "runs=5"))


def test_without_room_a_step_that_changes_no_model_is_checked(monkeypatch):
    job = make_job()
    job.model.eval()
    monkeypatch.setattr(copies, "_room", lambda: 0)

    report = without_faults(leakmagic.check(lambda: job.model(job.model[0].weight).sum().backward()))

    assert (report.verdict, report.executions) == ("clean", 7)


def test_full_disk_is_no_room(tmp_path):
    source = """
        import resource, leakmagic, torch
        weight = torch.zeros(100_000, requires_grad=True)
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
        report = leakmagic.check(lambda: weight.data.add_(1))
        print("no room" in str(report), weight.unique().tolist())
    """

    assert run_script(tmp_path, source) == "True [1.0]\n"


@pytest.mark.parametrize("changes_it", [False, True])
def test_only_what_may_train_is_copied_and_a_wrong_guess_ends_the_check(check, shell, monkeypatch, changes_it):
    saved, append_to = [], copies.Copy.append_to
    monkeypatch.setattr(capture, "_SPARE_BYTES", 10_000)
    monkeypatch.setattr(copies.Copy, "append_to", lambda *args: saved.append(args[0].span.size) or append_to(*args))
    setup = """
        import torch
        unrelated, frozen, head = torch.nn.Linear(300, 300), torch.nn.Linear(200, 200), torch.nn.Linear(200, 1)
        torch.nn.init.zeros_(frozen.requires_grad_(False).weight)
        optimizer = torch.optim.SGD([*frozen.parameters(), *head.parameters()], lr=0.1)
    """
    cell = "head(frozen(torch.ones(200))).backward(); optimizer.step()" + "; frozen.weight[7, 3] += 1" * changes_it

    report = check(setup, cell, "")

    assert max(saved) == 800
    assert (report.executions, shell.user_ns["frozen"].weight.sum()) == ((1, 1) if changes_it else (7, 0))
    assert ("use %%leakcheck --follow to watch one run, or -n 5" in str(report)) == changes_it


def test_large_buffer_is_copied_though_nothing_trains(monkeypatch):
    job = make_job()
    monkeypatch.setattr(capture, "_SPARE_BYTES", 8)
    model, batch = job.model[1], job.model[0].weight.detach()

    report = without_faults(leakmagic.check(lambda: model(batch)))

    assert (report.verdict, model.num_batches_tracked.item()) == ("clean", 1)


def test_copy_takes_none_of_the_processs_memory(tmp_path):
    source = """
        import leakmagic, psutil, torch
        weight, seen = torch.ones(50_000_000, requires_grad=True), []
        def step():
            weight.data += 1
            seen[:] = [max([psutil.Process().memory_info().rss, *seen])]
        leakmagic.check(lambda: None)
        before = psutil.Process().memory_info().rss
        print(leakmagic.check(step).verdict, weight[-1].item(), seen[0] - before < weight.numel() * 4 / 2)
    """

    assert run_script(tmp_path, source) == "clean 2.0 True\n"


def test_tensors_keep_their_identity_memory_and_version():
    import torch

    job, seen = make_job(), set()
    optimizer = torch.optim.Adam(job.model.parameters())
    weight = job.model[0].weight
    saved_for_backward = (weight * weight).sum()

    def step():
        version = weight._version
        saved_for_backward.backward(retain_graph=True)
        weight.data -= 0.1 * weight.grad
        job.model[0].bias.grad = torch.ones(8)
        weight.grad = None
        optimizer.step()
        moment = optimizer.state[job.model[0].bias]["exp_avg"]
        seen.add((version, weight.data_ptr(), id(moment), moment.data_ptr()))

    assert without_faults(leakmagic.check(step)).verdict == "clean"
    assert len(seen) == 1


@needs_torch("2.1")
def test_memory_that_the_first_run_makes_stays_where_it_is():
    import torch

    model, seen = torch.nn.Linear(2, 2), set()

    def step():
        model.double()(torch.ones(2).double()).sum().backward()
        model.weight.data -= model.weight.grad
        seen.add((model.weight.data_ptr(), model.weight.grad.data_ptr(), model.weight.grad.sum().item()))

    assert without_faults(leakmagic.check(step)).verdict == "clean"
    assert len(seen) == 1


def test_tensors_that_the_code_has_kept_are_not_overwritten():
    import torch

    job, batch, log = make_job(), torch.full((8,), 7.0), []
    job.model.register_buffer("last_batch", torch.zeros(8))
    job.model.register_buffer("mean", torch.zeros(8))

    def step():
        job.model.zero_grad(set_to_none=True)
        job.step()
        job.model.last_batch, job.model.mean = batch, job.model.mean + 1
        bias = job.model[1].weight
        bias.data = bias.data + 1
        log.append([(tensor, tensor.tolist()) for tensor in (job.model.mean, bias.grad)])

    without_faults(leakmagic.check(step))

    assert batch.tolist() == [7] * 8
    assert [tensor.tolist() for row in log for tensor, _ in row] == [values for row in log for _, values in row]
    assert job.model.mean.tolist() == [1] * 8


@needs_torch("2.3")
def test_nothing_is_kept_alive_while_the_code_runs():
    import torch

    jobs, found = [make_job()], []

    def step():
        job = jobs.pop()
        job.step()
        torch.utils.swap_tensors(job.model[1].running_mean, torch.zeros(8))  # it refuses a weakly referenced tensor
        probes = [weakref.ref(part) for part in (job.model, job.model[0].weight, job.model[0].weight.untyped_storage())]
        jobs.append(make_job())
        del job
        found.append([probe() for probe in probes] == [None] * 3)

    without_faults(leakmagic.check(step))

    assert all(found)


@needs_torch("2.1")
def test_modes_and_subclasses_see_nothing():
    import torch
    from torch.utils._python_dispatch import TorchDispatchMode

    calls, is_running = [], [False]

    def note(*args):
        calls.extend(args[:1] * (not is_running[0]))

    class Functions(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            note(function)
            return function(*args, **kwargs or {})

    class Operators(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            note(function)
            return function(*args, **kwargs or {})

    class Subclass(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            note(function)
            return super().__torch_function__(function, types, args, kwargs)

    class Model(torch.nn.Linear):
        def __getattribute__(self, name):
            note(name)
            return super().__getattribute__(name)

    is_running[0] = True
    model = Model(2, 2)
    model.register_buffer("count", torch.zeros(2).as_subclass(Subclass))
    optimizer = torch.optim.NAdam(model.parameters())

    def step():
        is_running[0] = True
        model(torch.randn(2)).sum().backward()
        optimizer.step()
        model.count = model.count + 1
        is_running[0] = False

    with Functions(), Operators():
        is_running[0] = False
        report = leakmagic.check(step)

    assert calls == []
    assert "The model was reset before each run, and" in str(without_faults(report))
    assert (type(model.count), model.count.tolist()) == (Subclass, [1, 1])


@needs_torch("2.1")
@pytest.mark.parametrize("reads_it", [False, True])
def test_training_on_another_thread_is_not_undone(reads_it):
    import torch

    weight = torch.zeros(2, requires_grad=True)
    weight.grad = -torch.ones(2)
    optimizer, asked, done = torch.optim.SGD([weight], lr=1), threading.Semaphore(0), threading.Semaphore(0)
    is_over = []

    def train():
        while asked.acquire() and not is_over:
            optimizer.step()
            done.release()

    def step(*named):
        asked.release()
        done.acquire()

    thread = threading.Thread(target=train)
    thread.start()
    try:
        report = without_faults(leakmagic.check((lambda: step(weight)) if reads_it else step))
    finally:
        is_over.append(True)
        asked.release()
        thread.join()

    assert weight.tolist() == [report.executions] * 2
    assert (report.executions, "another thread" in str(report)) == ((1, True) if reads_it else (7, False))


@needs_torch("2.1")
def test_failure_of_ours_ends_a_check_that_trains(monkeypatch):
    expected, job = after_one_step(), make_job()
    monkeypatch.setattr(capture.Capture, "read", lambda *args: 1 / 0)

    report = leakmagic.check(job.step)

    assert (report.verdict, report.executions, job.state()) == ("inconclusive", 1, expected)
    assert "ZeroDivisionError" in str(report)
