"""Finding the steps of training with no help, and leaving the training as it was."""

import gc
import json
import sys
import threading
import warnings
import weakref
from contextlib import contextmanager
from importlib.util import find_spec

import pytest
from support import has_torch, needs_torch, run_script

from leakmagic.runtime.faults import Faults
from leakmagic.steps.training import OptimizerSteps, TrainingSteps

pytestmark = needs_torch
has_step_hook = needs_torch("2.1")
# Older compilers take torch's own hooks off the optimizers.
COUNTS_COMPILED_STEPS = "2.6"


@pytest.fixture(autouse=True)
def _import_torch():
    """Not while collecting: it would slow every check of this worker."""
    global torch, nn
    import torch
    from torch import nn


torch = nn = None


class Seen:
    def __init__(self):
        self.iterations, self.calls, self.faults = 0, [], Faults()
        self.steps = TrainingSteps(self.on_iteration, self.calls.append, self.faults)
        self.then = lambda: None

    def on_iteration(self):
        self.iterations += 1
        self.then()


@contextmanager
def following():
    seen = Seen()
    seen.steps.start()
    try:
        yield seen
    finally:
        seen.steps.stop()
    assert seen.faults.causes == {}


def network():
    return nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 4))


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.01)


def backward(model):
    loss = model(torch.ones(2, 4)).square().mean()
    loss.backward()
    return loss


def train(model, optimizer, steps=1):
    for _ in range(steps):
        optimizer.zero_grad()
        backward(model)
        optimizer.step()


def plain():
    model = network()
    optimizer = sgd(model)
    return lambda: train(model, optimizer)


def gan():
    discriminator, generator = plain(), plain()
    return lambda: (discriminator(), generator())


def accumulating():
    model = network()
    optimizer = sgd(model)
    return lambda: (backward(model), backward(model), backward(model), optimizer.step())


def wrapping():
    class Wrapper(torch.optim.Optimizer):
        def __init__(self, model):
            super().__init__(model.parameters(), {})
            self.inner = sgd(model)

        def step(self):
            self.inner.step()
            self.inner.step()

    model = network()
    optimizer = Wrapper(model)
    return lambda: train(model, optimizer)


def inside_backward():
    model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(40)))
    for parameter in model.parameters():
        optimizer = torch.optim.SGD([parameter], lr=0.01)
        parameter.register_post_accumulate_grad_hook(lambda _, optimizer=optimizer: optimizer.step())
    return lambda: backward(model)


def lbfgs():
    model = network()
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=3)
    return lambda: optimizer.step(lambda: backward(model))


def new_optimizer_each_time():
    model, kept = network(), []
    return lambda: (kept.append(sgd(model)), train(model, kept[-1]))


def new_model_each_time():
    return lambda: plain()()


@pytest.mark.mechanism
@has_step_hook
@pytest.mark.parametrize(
    "make", [plain, gan, accumulating, wrapping, inside_backward, lbfgs, new_optimizer_each_time, new_model_each_time]
)
def test_an_iteration_counts_once(make):
    iteration = make()

    with following() as seen:
        for _ in range(12):
            iteration()

    assert seen.iterations == 12


def critic_first():
    critic, generator = plain(), plain()
    return lambda: ([critic() for _ in range(5)], generator())


def critic_last():
    critic, generator = plain(), plain()
    return lambda: (generator(), [critic() for _ in range(5)])


def models_that_are_all_kept():
    kept = []
    return lambda: (kept.append(plain()), kept[-1]())


@has_step_hook
@pytest.mark.parametrize(("make", "settling"), [(critic_first, 2), (critic_last, 4), (models_that_are_all_kept, 33)])
def test_a_harder_pattern_counts_once_when_it_has_been_seen(make, settling):
    iteration = make()

    with following() as seen:
        for _ in range(settling):
            iteration()
        before = seen.iterations
        for _ in range(12):
            iteration()

    assert seen.iterations - before == 12


@has_step_hook
def test_an_optimizer_that_steps_once_an_epoch_never_leads():
    batch, epoch = plain(), plain()

    with following() as seen:
        for _ in range(4):
            for _ in range(15):
                batch()
            epoch()

    assert seen.iterations == 60


@has_step_hook
def test_another_optimizer_takes_over_at_its_second_step():
    model = network()
    first, second = sgd(model), torch.optim.Adam(model.parameters())

    with following() as seen:
        train(model, first, 10)
        train(model, second, 10)

    assert seen.iterations == 19


@has_step_hook
def test_module_calls_end_at_an_iteration_and_can_be_resumed():
    model = network()
    optimizer = sgd(model)

    with following() as seen:
        train(model, optimizer, 3)
        assert len(seen.calls) == 1
        assert not torch.nn.modules.module._global_forward_pre_hooks
        seen.steps.resume_module_calls()
        for _ in range(4):
            model(torch.ones(4))
        train(model, optimizer, 3)

    assert (seen.iterations, len(seen.calls)) == (6, 6)


def test_without_a_step_hook_module_calls_go_on(monkeypatch):
    iteration = plain()
    with monkeypatch.context() as patch:
        patch.delattr(sys.modules["torch.optim.optimizer"], "_global_optimizer_post_hooks", raising=False)
        with following() as seen:
            patch.undo()
            for _ in range(3):
                iteration()

    assert (seen.iterations, len(seen.calls)) == (0, 3)


@pytest.mark.mechanism
def test_a_pass_counts_once_under_the_name_of_its_first_module():
    model, teacher, x = network(), nn.Linear(4, 4), torch.ones(4)

    with following() as seen:
        for _ in range(5):
            nn.MSELoss()(model(x), teacher(x))
        for _ in range(5):
            teacher(x)

    assert seen.calls[:5] == ["Sequential"] * 5
    assert seen.calls[5:] == ["Linear"] * 5


def test_a_loss_that_is_called_thrice_a_pass_does_not_keep_the_lead():
    model, loss, x = network(), nn.MSELoss(), torch.ones(4)

    with following() as seen:
        for index in range(10):
            if index == 4:
                seen.calls.clear()
            y = model(x)
            loss(y, x), loss(y, x), loss(y, x)

    assert seen.calls == ["Sequential"] * 6


def test_a_module_that_raised_jams_nothing():
    model = network()

    with following() as seen:
        with pytest.raises(RuntimeError):
            model(torch.ones(5))
        model(torch.ones(4))

    assert len(seen.calls) == 2


@pytest.mark.parametrize("use_reentrant", [True, False])
def test_recomputing_a_checkpoint_is_no_call(use_reentrant):
    from torch.utils.checkpoint import checkpoint

    model = network()

    with following() as seen:
        for _ in range(3):
            checkpoint(model, torch.ones(4, requires_grad=True), use_reentrant=use_reentrant).sum().backward()

    assert len(seen.calls) == 3


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("how", ["script", "trace", "fx", pytest.param("export", marks=needs_torch("2.6"))])
def test_a_traced_module_is_the_same_and_its_calls_count(how):
    from torch import fx

    x = torch.ones(4)
    convert = {
        "script": torch.jit.script,
        "trace": lambda model: torch.jit.trace(model, x, check_trace=False),
        "fx": fx.symbolic_trace,
        "export": lambda model: torch.export.export(model, (x,), strict=True).module(),
    }[how]
    model = network()
    expected = convert(model)

    with following() as seen:
        converted = convert(model)
        if how == "export":  # it runs the module too
            seen.calls.clear()
        results = [converted(x) for _ in range(3)]

    assert len(seen.calls) == 3
    assert len(converted.code.splitlines()) == len(expected.code.splitlines())
    assert torch.equal(results[-1], expected(x))


def test_the_weights_and_the_random_state_are_those_of_a_plain_run():
    def run():
        torch.manual_seed(0)
        model = nn.Sequential(network(), nn.Dropout(), nn.BatchNorm1d(4))
        train(model, torch.optim.Adam(model.parameters()), 5)
        return [*model.state_dict().values(), torch.get_rng_state()]

    with following() as seen:
        followed = run()

    assert seen.calls
    assert all(map(torch.equal, followed, run()))


def test_nothing_is_kept_alive():
    with following():
        model = network()
        optimizer = sgd(model)
        train(model, optimizer, 2)
        references = [weakref.ref(model), weakref.ref(optimizer)]
        del model, optimizer
        gc.collect()

        assert [reference() for reference in references] == [None, None]


def torchs_state():
    modules = (
        "torch.nn.modules.module",
        "torch.optim.optimizer",
        "torch._dynamo.eval_frame",
        "torch._dynamo.convert_frame",
    )
    names = {(module, name): one for module in modules for name, one in vars(sys.modules.get(module, gc)).items()}
    tables = {
        key: (dict(one), dict(vars(one)))
        for key, one in names.items()
        if key[1].endswith("_hooks") and hasattr(one, "move_to_end")
    }
    return {key: id(one) for key, one in names.items()}, tables, sys.meta_path[:]


@pytest.mark.mechanism
@has_step_hook
@pytest.mark.parametrize("on_another_thread", [False, True])
def test_stopping_inside_a_callback_undoes_everything(on_another_thread):
    from torch.optim.optimizer import register_optimizer_step_post_hook

    iteration, users = plain(), []
    iteration()
    before = torchs_state()

    def stop():
        thread = threading.Thread(target=seen.steps.stop)
        (thread.start(), thread.join()) if on_another_thread else seen.steps.stop()

    with following() as seen, register_optimizer_step_post_hook(lambda *step: users.append(1)):
        seen.then = stop
        iteration()
        iteration()

    assert (seen.iterations, len(seen.calls), len(users)) == (1, 1, 2)
    assert torchs_state() == before


@has_step_hook
def test_every_optimizers_steps_can_be_counted_instead():
    iterations, taken = [gan(), wrapping()], []
    steps = OptimizerSteps(lambda optimizer: taken.append(1), Faults())

    steps.start()
    for iteration in iterations:
        iteration()
    steps.stop()
    iterations[0]()

    assert len(taken) == 3


def compiled_module(compile):
    model = compile(network())
    return lambda: backward(model)


def compiled_in_place(compile):
    class Net(nn.Linear):
        def forward(self, x):
            return super().forward(x).relu()

    model = Net(4, 4)
    model.compile(**compile.options)
    return lambda: backward(model)


def compiled_function(compile):
    class Layer(nn.Linear):
        def __call__(self, x):
            return super().__call__(x) + 1

    model = nn.Sequential(Layer(4, 4), nn.ReLU())

    def predict(x):
        return model(x).sin()

    predict = compile(predict)
    return lambda: backward(predict)


def compiled_part(compile):
    model = nn.Sequential(nn.Linear(4, 4), compile(network()), nn.ReLU())
    return lambda: backward(model)


def training_a_compiled_module(compile):
    model = compile(network())
    optimizer = sgd(model)
    return lambda: train(model, optimizer)


def compiled_optimizer(compile):
    model = nn.Linear(4, 4)
    optimizer = torch.optim.Adam(model.parameters())
    step = compile(optimizer.step, fullgraph=False)
    return lambda: (backward(model), step())


def compiled_iteration(compile):
    model = nn.Linear(4, 4)
    optimizer = sgd(model)

    def iteration():
        optimizer.zero_grad()
        backward(model)
        optimizer.step()

    return compile(iteration, fullgraph=False)


def compiled_whole(compile):
    """With no graph break there is no moment at which to count its step."""

    class Descent(torch.optim.Optimizer):
        @torch.no_grad()
        def step(self):
            for parameter in self.param_groups[0]["params"]:
                parameter.sub_(parameter.grad)

    model = nn.Linear(4, 4)
    optimizer = Descent(model.parameters(), {})
    backward(model)

    def update():
        optimizer.step()

    return compile(update)


class Compiler:
    def __init__(self):
        torch._dynamo.reset()
        torch._dynamo.utils.counters.clear()
        self.graphs = []
        self.options = {"backend": lambda graph, inputs: self.graphs.append(len(graph.graph.nodes)) or graph.forward}
        self.options["fullgraph"] = True

    def __call__(self, code, **options):
        return torch.compile(code, **self.options | options)

    def work(self):
        counters = torch._dynamo.utils.counters
        return self.graphs, dict(counters["frames"]), sum(counters["graph_break"].values())


@pytest.mark.mechanism
@has_step_hook
@pytest.mark.parametrize(
    ("make", "name"),
    [
        (compiled_module, "Sequential"),
        pytest.param(compiled_in_place, "Net", marks=needs_torch("2.6")),
        (compiled_function, "predict"),
        (compiled_part, "Sequential"),
        (training_a_compiled_module, None),
        (compiled_optimizer, None),
        (compiled_iteration, None),
        pytest.param(compiled_whole, "update", marks=needs_torch("2.6")),
    ],
)
@pytest.mark.compiles
def test_compiled_code_is_counted_and_compiles_as_it_would_have(make, name):

    def run(followed):
        compiler, seen = Compiler(), Seen()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            step = make(compiler)
            for index in range(9):
                if index in followed[:1]:
                    seen.steps.start()
                step()
                if index in followed[-1:]:
                    seen.steps.stop()
        return seen, compiler.work(), {str(warning.message) for warning in caught}

    _, plain_work, plain_warnings = run(followed=())
    for followed in (range(3), range(3, 6)):
        seen, work, given = run(followed)

        assert work == plain_work
        assert given <= plain_warnings
        assert seen.faults.causes == {}
        if name:
            assert seen.calls == [name] * 3
        elif has_torch(COUNTS_COMPILED_STEPS):
            assert seen.iterations == 3
        else:
            assert 3 in (seen.iterations, len(seen.calls))


@needs_torch("2.13")
@pytest.mark.compiles
def test_a_users_own_global_hook_still_gets_its_warning():
    model = torch.compile(network(), backend="eager")

    with following(), nn.modules.module.register_module_forward_hook(lambda *call: None):  # noqa: SIM117
        with pytest.warns(UserWarning, match="global hooks"):
            model(torch.ones(4))


PROLOGUE = """
import json, sys
from leakmagic.runtime.faults import Faults
from leakmagic.steps.training import TrainingSteps
iterations, calls, faults = [], [], Faults()
steps = TrainingSteps(lambda: iterations.append(1), calls.append, faults)
"""


def test_torch_is_hooked_once_imported_and_shows_no_trace_of_it(tmp_path):
    script = """
import importlib.util, warnings
finders = sys.meta_path[:]
steps.start()
assert importlib.util.find_spec("torch").origin and "torch" not in sys.modules
import torch
model = torch.nn.Linear(2, 2)
model(torch.ones(2))
if hasattr(torch, "compile"):
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*global hooks")
        compiled(torch.ones(2))
    torch._dynamo.config.error_on_recompile = True
torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
parallel = torch.nn.parallel.DistributedDataParallel(model)
for _ in range(3):
    parallel(torch.ones(2)).sum().backward()
steps.stop()
if hasattr(torch, "compile"):
    compiled(torch.ones(2))
modules = filter(None, map(sys.modules.get, ["torch", "torch._dynamo"]))
loaders = {type(loader).__name__ for one in modules for loader in (one.__loader__, one.__spec__.loader)}
ours = [one for one in sys.meta_path if "leakmagic" in type(one).__module__]
print(json.dumps([calls, list(loaders), not ours and all(one in sys.meta_path for one in finders), faults.causes]))
"""

    printed = json.loads(run_script(tmp_path, PROLOGUE + script, GLOO_SOCKET_IFNAME="lo").splitlines()[-1])

    assert printed == [["Linear", *["DistributedDataParallel"] * 2], ["SourceFileLoader"], True, {}]


@has_step_hook
@pytest.mark.skipif(not find_spec("lightning"), reason="needs lightning")
def test_lightning_with_accumulation(tmp_path):
    script = """
steps.start()
import lightning, torch
class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(2, 1)
    def training_step(self, batch):
        return self.layer(batch).mean()
    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())
trainer = lightning.Trainer(max_epochs=2, accumulate_grad_batches=2, barebones=True, accelerator="cpu")
trainer.fit(Model(), torch.utils.data.DataLoader(torch.ones(10, 2)))
print(json.dumps([len(iterations), faults.causes]))
"""

    assert json.loads(run_script(tmp_path, PROLOGUE + script).splitlines()[-1]) == [10, {}]
