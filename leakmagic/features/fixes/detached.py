"""The uses of a tensor that give the same result once it is detached."""

import ast

from leakmagic.features.fixes import operations
from leakmagic.features.fixes.flow import Flow, Position
from leakmagic.features.fixes.syntax import only_computes

_BY_VALUE = (ast.Eq, ast.NotEq, ast.Lt, ast.LtE, ast.Gt, ast.GtE)
_KEEPING_SHAPE = ("cpu", "cuda", "to", "float", "double", "abs", "sqrt", "exp", "log", "clone")


class DetachedFlow(Flow):
    """Allows a tensor, and all that is computed from it, to end only in numbers, text and conditions.

    A detached tensor has the same memory as the original, so those are the same. No gradient can come of them.
    """

    def _use(self, node: ast.AST, held: Position) -> None:
        parent = self._program.parent(node)
        match parent:
            case ast.Attribute(_, name, ast.Load()):
                self._attribute(parent, name, held)
            case ast.Subscript(tensor, _, ast.Load()) if tensor is node:
                self.follow(parent, held._replace(private=0))
            case ast.BinOp(op=ast.Mod()):  # it may make text, which names the graph
                raise self._unknown(node)
            case ast.BinOp() | ast.UnaryOp() | ast.BoolOp():
                self.follow(parent, held._replace(private=0))
            case ast.AugAssign(target):
                self.store_into(target, held._replace(private=0))
            case ast.Compare(_, comparisons, others):
                pairs = zip(comparisons, others, strict=True)
                if not all(isinstance(sign, _BY_VALUE) or isinstance(other, ast.Constant) for sign, other in pairs):
                    raise self._unknown(node)
            case ast.If() | ast.While() | ast.IfExp() | ast.Assert(msg=None):
                pass
            case ast.FormattedValue(_, -1, None) if held.is_scalar:  # its text may name the graph
                text = self._program.parent(parent)
                if operations.PRINT not in self._program.library_names(self._program.parent(text)):
                    raise self._unknown(node)
            case ast.FormattedValue(conversion=-1) | ast.Expr() if held.is_scalar:
                pass
            case _:
                raise self._unknown(node)

    def _attribute(self, attribute: ast.Attribute, name: str, held: Position) -> None:
        call = self._program.parent(attribute)
        if name in operations.DESCRIPTIONS:
            return
        if not (isinstance(call, ast.Call) and call.func is attribute):
            if name not in ("T", "mT"):
                raise self._unknown(attribute)
            self.follow(attribute, held._replace(private=0))
        elif name not in (*operations.TO_PYTHON, "detach"):
            if name not in operations.COMPUTING | operations.VIEWING or not only_computes(call):
                raise self._unknown(attribute)
            is_reduced = name in operations.REDUCTIONS and not (call.args or call.keywords)
            is_scalar = is_reduced or (held.is_scalar and name in _KEEPING_SHAPE)
            self.follow(call, held._replace(is_scalar=is_scalar, private=0))

    def _pass(self, call: ast.Call, node: ast.AST, held: Position) -> None:
        names = self._program.library_names(call)
        # Only a scalar prints the same apart from its `grad_fn`. A longer tensor is laid out around that.
        if self._program.calls(call, operations.TO_NUMBERS) or (operations.PRINT in names and held.is_scalar):
            return
        is_known = self._program.calls(call, operations.COMPUTING_FUNCTIONS | operations.VIEWING_FUNCTIONS)
        # These would raise for a tensor that has a graph, and not for one without.
        is_known = is_known and not operations.is_numpys(names)
        if not (only_computes(call) and (is_known or self._program.is_plain_layer(call.func))):
            raise self._unknown(call)
        is_scalar = held.is_scalar and any(name.startswith("builtins.") for name in names)
        self.follow(call, Position(is_scalar=is_scalar, receiver=held.receiver))

    def _update(self, target: ast.AST, held: Position) -> None:
        """Allow it if nothing else has the tensor, since the update changes the graph for all that have it."""
        self.store_into(target, held)
