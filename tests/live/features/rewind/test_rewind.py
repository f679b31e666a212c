"""Without -n, each run starts from the same model, and the check leaves what one plain run leaves."""

import textwrap
from importlib.util import find_spec

import pytest
from support import has_torch, needs_torch, run_script, without_faults

import leakmagic

pytestmark = needs_torch
RESET = "The model was reset before each run, and is left as after one run"
SETUP = """
import copy, functools, hashlib, random, numpy, torch
from torch import nn, optim
from torch.optim import lr_scheduler
torch.set_num_threads(1)
torch.manual_seed(0); random.seed(0); numpy.random.seed(0)
x, y = torch.randn(16, 6), torch.randn(16, 2)
model = nn.Sequential(nn.Linear(6, 5), nn.BatchNorm1d(5), nn.Tanh(), nn.Linear(5, 2))
def get_loss():
    return (model(x) - y).pow(2).mean()
def epoch(*steppers):
    for _ in range(3):
        model.zero_grad()
        get_loss().backward()
        for stepper in steppers:
            stepper.step()
def tensors():
    return list(model.state_dict().values())
def digest():
    return hashlib.md5(repr([tensor.detach().to_dense().tolist() if tensor.is_sparse else tensor.tolist()
                             for tensor in tensors()]).encode()).hexdigest()
ends = set()
"""
ADAM = "opt = optim.Adam(model.parameters(), lr=0.01)\n"


@pytest.fixture
def compare(check, shell):
    """Checks a cell, and asserts that it left what one plain run does. Gives the report.

    `ends` has the model that each run ended with, and `saved` is as a checkpoint that each run overwrites.
    """

    def compare(setup, cell, options="", then="pass", saves_alike=True):
        setup, cell = SETUP + textwrap.dedent(setup), textwrap.dedent(cell).strip() + "\nends.add(saved := digest())"
        plain = {"__name__": "__main__"}
        exec(f"{setup}\n{cell}\n{then}", plain)
        report = check(setup, cell, options)
        shell.run_cell(then).raise_error()
        assert shell.user_ns["digest"]() == plain["digest"]()
        assert (shell.user_ns["saved"] == plain["saved"]) == saves_alike
        return report

    return compare


def assert_all_runs_alike(report, shell):
    assert (report.verdict, report.executions, len(shell.user_ns["ends"])) == ("clean", 7, 1), str(report)
    assert RESET in str(report)


@pytest.mark.mechanism
def test_one_cycle_does_not_run_out_and_training_goes_on_as_after_one_run(compare, shell):
    setup = ADAM + "schedule = lr_scheduler.OneCycleLR(opt, 0.1, total_steps=7)"

    assert_all_runs_alike(compare(setup, "epoch(opt, schedule)", then="epoch(opt, schedule)"), shell)


@pytest.mark.mechanism
def test_given_number_of_runs_trains_on(check, shell):
    report = check(SETUP + ADAM, "epoch(opt); ends.add(digest())", "-n 3")

    assert len(shell.user_ns["ends"]) == 5
    assert "reset" not in str(report)


OPTIMIZERS = [
    *(
        f"{name}(model.parameters())"
        for name in ["Adadelta", "Adagrad", "Adamax", "AdamW", "ASGD", "NAdam", "RAdam", "Rprop"]
    ),
    "Adam(model.parameters(), amsgrad=True)",
    "RMSprop(model.parameters(), momentum=0.9, centered=True)",
    "SGD(model.parameters(), lr=0.1, momentum=0.9, nesterov=True)",
    "SGD(model.parameters(), lr=0.1, momentum=0.9, dampening=0.5)",
    "LBFGS(model.parameters(), lr=0.1, max_iter=3)",
    pytest.param("Adam(model.parameters(), lr=torch.tensor(0.01), fused=True)", marks=needs_torch("2.6")),
    pytest.param("Adafactor(model.parameters())", marks=needs_torch("2.6")),
    pytest.param("Muon([model[0].weight, model[3].weight])", marks=needs_torch("2.9")),
]


@pytest.mark.parametrize("has_stepped", [False, True])
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_optimizer_starts_each_run_as_it_started_the_first(compare, shell, optimizer, has_stepped):
    setup = f"""
        opt = optim.{optimizer}
        def closure():
            opt.zero_grad(); loss = get_loss(); loss.backward(); return loss
        def train():
            for _ in range(2): opt.step(closure)
        if {has_stepped}: train()
    """

    assert_all_runs_alike(compare(setup, "train()", then="train()"), shell)


BARE = """
w, b = torch.randn(6, 2, requires_grad=True), torch.zeros(2, requires_grad=True)
def get_loss(): return (x @ w + b - y).pow(2).mean()
def tensors(): return [w, b]
"""
CUSTOM = """
class Lion(optim.Optimizer):
    def __init__(self, params): super().__init__(params, {"lr": 0.01})
    @torch.no_grad()
    def step(self):
        for p in self.param_groups[0]["params"]:
            state = self.state[p]
            if not state:
                state.update(m=torch.ones_like(p), t=3, **more(p))
            state["t"] += 1
            state["m"] = 0.9 * state["m"] + p.grad / state["t"]
            p -= 0.01 * state["m"]
            remember(state, p)
def more(p): return {}
def remember(state, p): pass
opt = Lion(model.parameters())
"""
WAYS_TO_TRAIN = {
    "nested schedulers": (
        ADAM + "parts = [lr_scheduler.LambdaLR(opt, lambda n: n / 4), lr_scheduler.ExponentialLR(opt, 0.5)]\n"
        "schedule = lr_scheduler.SequentialLR(opt, parts, [2]); del parts",
        "epoch(opt, schedule)",
    ),
    "plateau": (
        ADAM + "schedule = lr_scheduler.ReduceLROnPlateau(opt, patience=1)",
        "for _ in range(2): epoch(opt); schedule.step(1.0)",
    ),
    "schedule by hand": (
        ADAM + "class Noam:\n"
        "    def __init__(self, opt): self.opt, self.n = opt, 0\n"
        "    def step(self): self.n += 1; self.opt.param_groups[0]['lr'] = numpy.float64(0.1) / self.n\n"
        "schedule = Noam(opt)",
        "epoch(opt, schedule)",
    ),
    "two optimizers": (
        "opts = [optim.Adam(model[0].parameters()), optim.SGD(model[3].parameters(), lr=0.1, momentum=0.9)]",
        "epoch(*opts)",
    ),
    "optimizer of the user's": (CUSTOM, "epoch(opt)"),
    "optimizer made anew": ("", "opt = optim.Adam(model.parameters()); epoch(opt)"),
    "first optimizer kept": ("opts = {}", "opt = optim.Adam(model.parameters()); opts.setdefault(0, opt); epoch(opt)"),
    "optimizer made once": ("opts = {}", "epoch(opts.setdefault(0, optim.Adam(model.parameters())))"),
    "gradients left over": (ADAM + "get_loss().backward()", "get_loss().backward(); opt.step()"),
    "gradients never zeroed": (ADAM, "get_loss().backward(); opt.step()"),
    "statistics alone": ("", "with torch.no_grad(): model(x)"),
    "left in eval mode": (ADAM, "epoch(opt); model.eval()"),
    "frozen, then thawed": (ADAM + "model[0].requires_grad_(False)", "epoch(opt); model.requires_grad_(); epoch(opt)"),
    "no optimizer": ("", "epoch()\nfor p in model.parameters(): p.data -= 0.1 * p.grad"),
    "data replaced": ("", "epoch()\nfor p in model.parameters(): p.data = p.data - 0.1 * p.grad"),
    "dtype changed": ("x, y = x.double(), y.double()", "model.double(); epoch(optim.SGD(model.parameters(), lr=0.1))"),
    "bare tensors": (BARE, "get_loss().backward()\nwith torch.no_grad(): w -= 0.1 * w.grad; b -= 0.1 * b.grad"),
    "bare tensors, rebound": (
        BARE,
        "get_loss().backward()\nw, b = [(t - 0.1 * t.grad).detach().requires_grad_() for t in (w, b)]",
    ),
    "momentum by hand": (
        BARE + "speeds = {t: torch.zeros_like(t) for t in (w, b)}",
        "get_loss().backward()\nfor t in (w, b): speeds[t] = 0.9 * speeds[t] + t.grad; t.data -= 0.1 * speeds[t]",
    ),
    "average in a model": (
        ADAM + "average = copy.deepcopy(model).requires_grad_(False)\ndef tensors(): return [*average.parameters()]",
        "epoch(opt)\nfor a, p in zip(average.parameters(), model.parameters()): a.data.lerp_(p.data, 0.1)",
    ),
    "average in a dict": (
        ADAM + "class EMA:\n"
        "    def __init__(self): self.n, self.shadow = 0, {k: p.data.clone() for k, p in model.named_parameters()}\n"
        "    def update(self):\n"
        "        self.n += 1\n"
        "        for k, p in model.named_parameters(): self.shadow[k] = self.shadow[k].lerp(p.data, 1 / (1 + self.n))\n"
        "ema = EMA()\ndef tensors(): return ema.shadow.values()",
        "epoch(opt); ema.update()",
    ),
    "buffer rebound": (
        ADAM + "model.register_buffer('mean', torch.zeros(6))",
        "epoch(opt); model.mean = 0.9 * model.mean + x.mean(0)",
    ),
    "tied weights": (
        "model = nn.Sequential(nn.Linear(6, 6), nn.Linear(6, 6), nn.Linear(6, 2))\n"
        "model[1].weight = model[0].weight\n" + ADAM,
        "epoch(opt)",
    ),
    "new head": (
        "",
        "model[3] = nn.Linear(5, 2); nn.init.ones_(model[3].weight); nn.init.ones_(model[3].bias)\n"
        "epoch(optim.Adam(model.parameters()))",
    ),
    "model replaced by its copy": ("", "epoch(optim.Adam(model.parameters())); model = copy.deepcopy(model)"),
    "copy trained": ("", "model = copy.deepcopy(model); epoch(optim.Adam(model.parameters()))"),
    "scripted": ("model = torch.jit.script(model)\n" + ADAM, "with torch.jit.optimized_execution(False): epoch(opt)"),
    "many sizes": (
        "model = nn.Sequential(*(nn.Linear(n, n + 1) for n in range(6, 40)), nn.Linear(40, 2))\n" + ADAM,
        "epoch(opt)",
    ),
    "sparse gradients": (
        "model = nn.Embedding(5000, 2, sparse=True); x = torch.arange(16) * 7\n"
        "opt = optim.SparseAdam(list(model.parameters()))",
        "epoch(opt)",
    ),
    "odd tensors beside": (
        ADAM + "model.odd = nn.Module()\n"
        "for name, tensor in dict(\n"
        "    sparse=torch.eye(3).to_sparse(), meta=torch.empty(3, device='meta'), wide=torch.ones(1).expand(9, 9),\n"
        "    quantized=torch.quantize_per_tensor(x, 0.1, 0, torch.qint8), empty=torch.ones(0), column=x[:, 1],\n"
        "    opaque=x.to_mkldnn() if torch.backends.mkldnn.is_available() else None,\n"
        "    inference=torch.inference_mode()(torch.ones)(3),\n"
        "    read_only=torch.frombuffer(b'abcd', dtype=torch.uint8),\n"
        ").items(): model.odd.register_buffer(name, tensor, persistent=False)\n"
        "model.odd.forward = lambda x: x",
        "epoch(opt)",
    ),
    "named in a string": (ADAM, "eval('epo' + 'ch')(globals()['o' + 'pt'])"),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("way", WAYS_TO_TRAIN)
def test_each_run_starts_alike(compare, shell, way):
    setup, cell = WAYS_TO_TRAIN[way]

    assert_all_runs_alike(compare(setup, cell, then=cell), shell)


@needs_torch("2.3")
@pytest.mark.parametrize("has_stepped", [False, True])
def test_scaler(compare, shell, has_stepped):
    cell = "for _ in range(3): opt.zero_grad(); scaler.scale(get_loss()).backward(); scaler.step(opt); scaler.update()"
    setup = ADAM + "scaler = torch.amp.GradScaler('cpu', growth_interval=2)\n" + cell * has_stepped
    setup += "\ndef tensors(): return [*model.parameters(), scaler._scale, scaler._growth_tracker]"

    assert_all_runs_alike(compare(setup, cell, then=cell), shell)


def test_bytes_that_are_moved_in_chunks_as_a_gpus_are(compare, shell, monkeypatch):
    monkeypatch.setattr("leakmagic.libraries.torch.contents._ADDRESSABLE", ())
    monkeypatch.setattr("leakmagic.libraries.torch.contents._DEVICE_CHUNK", 50)

    assert_all_runs_alike(compare(ADAM, "epoch(opt)", then="epoch(opt)"), shell)


@needs_torch("2.6")
def test_ranks_stay_in_step_and_their_shards_end_trained_once(tmp_path):
    source = """
        import leakmagic, torch
        from torch.distributed.fsdp import fully_shard
        torch.distributed.init_process_group("gloo", init_method="file://" + __file__ + ".store", rank=0, world_size=1)
        def outcome(wrap, run):
            torch.manual_seed(0)
            model = wrap(torch.nn.Linear(4, 4))
            optimizer = torch.optim.Adam(model.parameters())
            def step():
                optimizer.zero_grad(); model(torch.randn(2, 4)).sum().backward(); optimizer.step()
            report = run(step)
            step()
            return [getattr(weight, "_local_tensor", weight).tolist() for weight in model.parameters()], report
        mesh = torch.distributed.init_device_mesh("cpu", (1,))
        for wrap in (torch.nn.parallel.DistributedDataParallel, lambda model: fully_shard(model, mesh=mesh)):
            weights, report = outcome(wrap, leakmagic.check)
            print(weights == outcome(wrap, lambda step: step())[0], report.executions, "failed" in str(report))
    """

    assert run_script(tmp_path, source, GLOO_SOCKET_IFNAME="lo") == "True 12 False\n" * 2


RANDOM = """
model.add_module("dropout", nn.Dropout())
own, numpys = torch.Generator().manual_seed(1), numpy.random.default_rng(1)
def get_loss():
    noise = random.random() + numpy.random.rand() + numpys.random()
    return (model(x[torch.randperm(16, generator=own)]) - noise).pow(2).mean()
"""


@pytest.mark.mechanism
@pytest.mark.parametrize("options", ["", "--peak", "-w 0"])
def test_random_numbers_go_on_but_the_last_run_repeats_the_first(compare, shell, options):
    report = compare(RANDOM + ADAM, "epoch(opt)", options, then="epoch(opt)")

    assert len(shell.user_ns["ends"]) == report.executions - 1
    assert RESET in str(report)
    assert "checkpoint" not in str(report)


def test_head_that_a_run_leaves_without_a_gradient_is_skipped_as_in_the_first(compare):
    setup = "opt = optim.AdamW(model.parameters())"

    compare(setup, "model[0](x).sum().backward(); opt.step(); get_loss().backward(); opt.step()")


@pytest.mark.parametrize("new_head", ["", "model = nn.Sequential(*model[:3], nn.Linear(5, 2))"])
def test_model_is_the_first_runs_though_the_cell_counts_its_own_steps(compare, new_head):
    cell = f"{new_head}\nsteps += 1\nepoch(optim.SGD(model.parameters(), lr=0.1 / steps))"

    report = compare("steps = 0", cell, saves_alike=False)

    assert "a checkpoint that the cell saves may have a later run's" in str(report)


def test_gradients_alone_add_up_once_and_get_no_note(compare):
    report = compare(
        "model.eval()\ndef tensors(): return [p.grad for p in model.parameters()]", "get_loss().backward()"
    )

    assert (report.executions, "reset" in str(report)) == (7, False)


def test_model_made_anew_needs_nothing(check, shell):
    cell = "model = nn.Linear(6, 2); epoch(optim.Adam(model.parameters())); ends.add(digest())"

    report = check(SETUP + "ends = set(); digest = lambda: 0", cell, "")

    assert (report.verdict, report.executions, "reset" in str(report)) == ("clean", 7, False)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("setup", "cell"),
    [
        ("model = nn.Sequential(nn.LazyLinear(2))\n" + ADAM, "epoch(opt)"),
        ("model = None", "model = model or nn.Linear(6, 2); epoch(optim.Adam(model.parameters()))"),
    ],
)
def test_weights_that_the_first_run_makes_end_as_it_left_them(compare, shell, setup, cell):
    report = compare(setup, cell, saves_alike=False)

    assert len(shell.user_ns["ends"]) == 2
    assert "Linear.weight`" in str(report)
    assert "first made or found after the first run" in str(report)


LEAKS = {
    "cat": (
        "model.register_buffer('bank', torch.ones(1, 500))",
        "model.bank = torch.cat([model.bank, torch.ones(1, 500)])",
    ),
    "graph": ("model.register_buffer('bank', torch.ones(2))", "model.bank = 0.9 * model.bank + model(x).mean(0)"),
    "list": ("model.bank = []", "model.bank.append(model[0].weight.detach().clone())"),
    "counter": ("model.n, bank = 0, {}", "model.n += 1; bank[model.n] = torch.ones(500)"),
    "chance": ("bank = {}", "bank[torch.rand(()).item()] = torch.ones(500)"),
    "gradient's graph": ("bank = torch.ones(9, requires_grad=True)", "bank.pow(3).sum().backward(create_graph=True)"),
    "sparse gradient": ("bank = nn.Embedding(9, 99, sparse=True)", "bank(torch.arange(9)).sum().backward()"),
    "scheduler's key": (
        "class Schedule:\n"
        "    def __init__(self): self.opt, self.n, self.bank = opt, 0, {}\n"
        "    def step(self): self.n += 1; self.bank[self.n] = torch.ones(500)\n"
        "schedule = Schedule()",
        "schedule.step()",
    ),
    "optimizer's state, used by the cell": (
        "",
        "opt.state[model[0].bias].setdefault('bank', []).append(torch.ones(500))",
    ),
    "aliases of gradients": (
        "bank = []\nmodel.zero_grad = lambda: opt.zero_grad(set_to_none=False)",
        "bank.append(model[0].weight.grad)",
    ),
    "aliases of moved weights": ("bank = []; x = x.double()", "bank.append(model[0].weight.detach())"),
    "optimizer's list": (
        CUSTOM + "def more(p): return {'bank': []}\ndef remember(state, p): state['bank'].append(p.clone())",
        "",
    ),
    "optimizer's cat": (
        CUSTOM + "def more(p): return {'bank': torch.ones(0)}\n"
        "def remember(state, p): state['bank'] = torch.cat([state['bank'], p.flatten().repeat(9)])",
        "",
    ),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("leak", LEAKS)
def test_leak_is_as_large_as_when_nothing_is_put_back(check, shell, leak):
    setup, store = LEAKS[leak]
    setup, cell = f"{SETUP}{ADAM}{setup}", f"model.to(x.dtype); epoch(opt)\n{store}"
    plain = {}
    exec(f"{setup}\n{cell}", plain)
    trained_on = check(setup, cell, "-n 12")

    report = check(setup, cell, "")

    assert (trained_on.verdict, report.verdict) == ("leak", "leak")
    assert report.findings[0].path == trained_on.findings[0].path
    assert report.findings[0].cell_line == trained_on.findings[0].cell_line
    assert report.bytes_per_run == pytest.approx(trained_on.bytes_per_run, rel=0.1)
    assert shell.user_ns["model"][0].weight.tolist() == plain["model"][0].weight.tolist()
    # Before torch 2.1 it cannot be told whether a graph has saved the buffer's memory.
    is_left = leak.startswith(("cat", "optimizer", "scheduler")) or (leak == "graph" and not has_torch("2.1"))
    assert ("could not be put back" in str(report)) == is_left, report


def test_function_and_marked_test_are_rewound_too(tmp_path):
    (tmp_path / "test_marked.py").write_text(
        textwrap.dedent("""
            import pytest, torch
            @pytest.fixture
            def parts():
                model = torch.nn.Linear(1, 1, bias=False)
                torch.nn.init.zeros_(model.weight)
                yield model, torch.optim.SGD(model.parameters(), lr=1, momentum=0.5)
                assert model.weight.item() == -1
            @pytest.mark.no_leaks
            def test_step(parts):
                model, optimizer = parts
                assert model.weight.item() == 0
                model.weight.sum().backward()
                optimizer.step()
        """)
    )
    source = """
        import functools, leakmagic, pytest, torch
        def descend(w):
            w.data -= 1
        def closure():
            w = torch.zeros(2, requires_grad=True)
            leakmagic.check(lambda: descend(w))
            leakmagic.check(functools.partial(descend, w))
            return w.tolist()
        print(closure(), pytest.main(["-q", "test_marked.py"]) == 0)
    """

    assert run_script(tmp_path, source).endswith("[-2.0, -2.0] True\n")


@needs_torch("2.1")
def test_model_that_only_its_optimizer_reveals_ends_trained_once(monkeypatch):
    import torch

    weight = torch.zeros(2, requires_grad=True)
    weight.grad = torch.ones(2)
    monkeypatch.setattr(textwrap, "hidden", torch.optim.SGD([weight], lr=1), raising=False)

    report = without_faults(leakmagic.check(lambda: getattr(textwrap, "HIDDEN".lower()).step()))

    assert weight.tolist() == [-1, -1]
    assert "could not be put back" in str(report)


TRAINERS = {
    "lightning": """
        import lightning
        class Model(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.layers = nn.Sequential(nn.Linear(6, 5), nn.Dropout(), nn.Linear(5, 1))
            def training_step(self, batch):
                self.log("loss", loss := self.layers(batch).pow(2).mean())
                return loss
            def configure_optimizers(self):
                opt = torch.optim.Adam(self.parameters())
                return [opt], [torch.optim.lr_scheduler.OneCycleLR(opt, 0.1, total_steps=3)]
        model, loader = Model(), torch.utils.data.DataLoader(torch.randn(8, 6), batch_size=4, shuffle=True)
        stop = lightning.pytorch.callbacks.EarlyStopping("loss", patience=2, min_delta=99)
        trainer = lightning.Trainer(max_epochs=3, callbacks=[stop], accelerator="cpu", logger=False,
                                    enable_progress_bar=False, enable_model_summary=False, default_root_dir=folder)
        def train():
            trainer.fit(model, loader)
            trainer.save_checkpoint("last.ckpt")
        def outcome():
            return trainer.global_step, torch.load("last.ckpt")["state_dict"]
    """,
    "transformers": """
        import transformers
        config = transformers.GPT2Config(n_layer=1, n_head=1, n_embd=4, vocab_size=9, n_positions=4)
        model = transformers.GPT2LMHeadModel(config)
        rows = [{"input_ids": row, "labels": row} for row in torch.randint(9, (8, 4))]
        arguments = transformers.TrainingArguments(folder, num_train_epochs=1, per_device_train_batch_size=4,
                                                   learning_rate=0.1, use_cpu=True, report_to=[], disable_tqdm=True)
        trainer = transformers.Trainer(model, arguments, train_dataset=rows)
        def train():
            trainer.train()
            torch.save(model.state_dict(), "last.ckpt")
        def outcome():
            return trainer.state.global_step, torch.load("last.ckpt")
    """,
}


@pytest.mark.parametrize(
    "library",
    [pytest.param(name, marks=pytest.mark.skipif(not find_spec(name), reason=f"needs {name}")) for name in TRAINERS],
)
def test_trainer_trains_in_each_run_and_leaves_what_one_does(tmp_path, library):
    source = f"""
        import leakmagic, torch
        from torch import nn
        def outcome_of(folder, run):
            torch.manual_seed(0)
{textwrap.indent(TRAINERS[library], "    ")}
            def counted():
                before = next(model.parameters()).tolist()
                train()
                assert next(model.parameters()).tolist() != before
            run(counted)
            steps, saved = outcome()
            return steps, [[tensor.tolist() for tensor in table.values()] for table in (saved, model.state_dict())]
        plain = outcome_of("plain", lambda train: train())
        print(plain == outcome_of("checked", lambda train: print(leakmagic.check(train))))
    """

    printed = without_faults(run_script(tmp_path, source))

    assert printed.endswith("True\n")
    assert RESET in printed
    assert "checkpoint that" not in printed
