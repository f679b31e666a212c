"""The operations whose effect on a tensor or an array we know. Any other use of a value rules an edit out."""


def _qualified(modules: str, names: frozenset[str]) -> frozenset[str]:
    return frozenset(f"{module}.{name}" for module in modules.split() for name in names)


def is_numpys(names: frozenset[str]) -> bool:
    """Return whether these are the names of a function of numpy's."""
    return any(name.startswith("numpy.") for name in names)


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Methods and attributes

DESCRIPTIONS = _words("shape dtype device ndim size dim numel nbytes is_cuda")
"""These describe a tensor, and say nothing of its values or its graph."""
TO_PYTHON = _words("item tolist")
REDUCTIONS = _words("sum mean std var min max norm prod median argmax argmin any all")
COMPUTING = REDUCTIONS | _words(
    "abs sqrt exp log log1p pow square neg add sub mul div matmul mm dot tanh sigmoid relu softmax log_softmax "
    "logsumexp clamp clip round cumsum topk eq ne gt ge lt le isnan isfinite clone copy"
)
"""These write to nothing, and their result has memory of its own."""
VIEWING = _words(
    "T mT view view_as reshape flatten ravel squeeze unsqueeze transpose t permute expand narrow select chunk split "
    "unbind contiguous cpu cuda to float double half detach"
)
"""These write to nothing, and their result may share the tensor's memory."""
UPDATING = _words("add_ sub_ mul_ div_ clamp_ relu_ zero_ fill_ copy_ normal_ uniform_ fill")
"""These change the values in place, and nothing else of the tensor."""
OF_THE_GRAPH = _words("backward retain_grad grad grad_fn requires_grad")
"""These use a tensor's graph, and leave its values alone."""
REGISTERING = _words(
    "register_hook register_forward_hook register_forward_pre_hook register_backward_hook register_full_backward_hook"
)
LISTING_LAYERS = _words("children modules parameters named_children named_modules named_parameters")
INERT_METHODS = LISTING_LAYERS | _words("clear zero_grad eval train numpy")
"""These run no model, and draw nothing."""

# Functions, by module and name

TO_NUMBERS = _qualified("builtins", _words("float int bool len"))
COMPUTING_FUNCTIONS = (
    _qualified("torch numpy", COMPUTING | _words("stack cat concatenate vstack hstack where array tensor"))
    | _qualified("torch numpy", _words("zeros ones empty full zeros_like ones_like arange linspace eye"))
    | _qualified("torch numpy.random", _words("rand randn randint random normal uniform randn_like"))
    | _qualified("torch.nn.functional", _words("linear gelu softmax log_softmax cross_entropy mse_loss l1_loss"))
    | _qualified("torch.nn.functional", _words("nll_loss binary_cross_entropy binary_cross_entropy_with_logits"))
    | _qualified("builtins", _words("sum abs round"))
)
VIEWING_FUNCTIONS = _qualified("torch numpy", VIEWING | _words("from_numpy as_tensor asarray")) | _qualified(
    "builtins", _words("min max")
)
DIFFERENTIATING = _qualified("torch.autograd", _words("grad backward"))
NEW_CONTAINERS = _qualified("builtins", _words("list dict")) | _qualified(
    "collections", _words("deque defaultdict OrderedDict")
)
ITERATING = _qualified("builtins", _words("list tuple reversed"))
PRINT = "builtins.print"
INERT = _qualified("builtins", _words("print range enumerate zip str min max isinstance")) | _qualified(
    "torch numpy", _words("no_grad manual_seed sin cos")
)
ON_DESCRIPTORS = _qualified("os", _words("read write pread pwrite lseek fstat fsync ftruncate"))
DRAWING = _qualified(
    "matplotlib.pyplot",
    _words("plot scatter bar hist imshow colorbar subplot title xlabel ylabel xlim ylim grid legend tight_layout")
    | _words("savefig show"),
)
"""These use the current figure alone, or show those that are open."""
