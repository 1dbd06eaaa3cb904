"""A formula taken apart: its response, predictors and offsets, and the names that they mention."""

import ast
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from formulaic import Formula, SimpleFormula
from formulaic.errors import FormulaicError
from formulaic.parser import DefaultFormulaParser
from formulaic.parser.types import ASTNode, Factor, Term

from l2ejax.errors import InputError
from l2ejax.formulas.names import alias, masked, quoted, syntax, unaliased, unmasked
from l2ejax.inputs.censored import Censored

CENSORINGS: dict[str, Callable[[Any, Any], Censored]] = {
    "Surv": Censored.right,
    "Censored": Censored,
    "Censored.right": Censored.right,
    "Censored.left": Censored.left,
}


class Terms(NamedTuple):
    """The parts of `response ~ predictors + offset(...)`."""

    text: str
    response: tuple[Factor, ...]
    predictors: tuple[Term, ...]
    """In the order written. The intercept, if any, is the term of degree 0."""
    offsets: tuple[Factor, ...]
    censoring: str | None = None
    """The call of a censored response, such as "Surv", whose arguments `response` then holds."""

    @property
    def ends(self) -> tuple[Factor, ...]:
        """The factors that bound an interval, and so may be infinite."""
        return self.response if self.censoring == "Censored" else ()

    @property
    def intercept(self) -> bool:
        return any(term.degree == 0 for term in self.predictors)

    @property
    def factors(self) -> list[Factor]:
        """The predictors' factors, each once, without the literal numbers."""
        every = (factor for term in self.predictors for factor in term.factors)
        return list(dict.fromkeys(factor for factor in every if not is_literal(factor)))

    def spelt(self, name: str) -> str:
        """The name that statsmodels gives the column that formulaic calls `name`."""
        factors = [factor for factor in self.factors if not is_lookup(factor)]
        for factor in factors:
            if is_call(factor, "bs", "cr", "cs", "cc") and "intercept=True" not in factor.expr:
                pattern = rf"(?<={re.escape(factor.expr)}\[)\d+"
                name = re.sub(pattern, lambda number: str(int(number[0]) - 1), name)
        for text in re.findall(r'"([^"\']*)"', self.text):
            name = name.replace(f"'{text}'", f'"{text}"')
        for text in re.findall("`[^`]*`", " ".join(factor.expr for factor in factors)):
            name = name if text in self.text else name.replace(text, text[1:-1])
        return name


def parse(formula: str, columns: Sequence[str], reserved: Collection[str] = ()) -> Terms:
    """Parse `formula`. Its `.` stands for the `columns` that are not `reserved` or on the left."""
    if not isinstance(formula, str):
        raise TypeError(
            f'`formula` must be text such as "y ~ x", not a {type(formula).__name__}. '
            "It comes before the frame."
        )
    left, _ = _sides(formula, columns, columns)
    used = mentioned(factor for term in left for factor in term.factors if not is_literal(factor))
    others = [name for name in columns if used.get(name, True) and name not in reserved]
    left, right = _sides(formula, columns, others)
    offsets = [term for term in right if any(is_call(f, "offset") for f in term.factors)]
    for term in (*left, *offsets):
        if len(term.factors) > 1 or term.degree == 0:
            raise InputError(
                f"In `formula`, {str(term)!r} cannot be a response or an offset. "
                "Put arithmetic inside `I(...)` or `offset(...)`."
            )
    factors = [factor for term in right for factor in term.factors if not is_literal(factor)]
    for factor in set(filter(is_lookup, factors)) & {f for f in factors if not is_lookup(f)}:
        raise InputError(f"`{factor.expr}` is both a column and a term. Rename the column.")
    response, censoring = _censored(tuple(term.factors[0] for term in left))
    predictors = tuple(term for term in right if not any(term is offset for offset in offsets))
    return Terms(formula, response, predictors, tuple(t.factors[0] for t in offsets), censoring)


def _censored(response: tuple[Factor, ...]) -> tuple[tuple[Factor, ...], str | None]:
    """The two arguments of a call that censors, and its name; or the response as it is."""
    if not any(is_call(factor, *CENSORINGS) for factor in response):
        return response, None
    call = syntax(response[0].expr)
    if len(response) > 1 or not isinstance(call, ast.Call) or len(call.args) != 2 or call.keywords:
        raise InputError(
            "A censored response is `Surv(time, event)`, `Censored(low, high)` or "
            "`Censored.left(value, below)`, and nothing else. For late entry, pass "
            'family=Truncated(...) and fixed={"low": "entry"}.'
        )
    arguments = tuple(
        lookup(unaliased(node.id))
        if isinstance(node, ast.Name)
        else Factor(unmasked(ast.unparse(node), ""), eval_method="python")
        for node in call.args
    )
    return arguments, ast.unparse(call.func)


def _sides(formula: str, columns: Sequence[str], dot: Sequence[str]) -> list[list[Term]]:
    """The terms on the left and on the right."""
    context = {
        "__formulaic_variables_available__": list(map(alias, dot)),
        "__formulaic_variables_used_lhs__": [],
    }
    try:
        text = masked(formula, columns)
        parsed = Formula(text, _ordering="none", _context=dict(context))
    except (FormulaicError, SyntaxError) as error:
        reason = unmasked(re.sub(r"\x1b\[[\d;]*m", "", str(error)), formula)
        raise InputError(
            f"`formula` cannot be parsed: {reason}\nA name that is a number, or has spaces or "
            "symbols, goes in backticks. Arithmetic or a chain of methods goes in `I(...)`."
        ) from None
    sides: list[Any] = [getattr(parsed, side, None) for side in ("lhs", "rhs")]
    if not (all(isinstance(side, SimpleFormula) for side in sides) and sides[0]):
        raise InputError(
            f'`formula` must have the form "response ~ predictors", not {formula!r}. A random '
            "effect is a term of its own, as in `y ~ x + (1 | id)`."
        )
    tree: Any = DefaultFormulaParser().get_ast(text, context=dict(context))
    if any(node.operator.symbol != "+" for node in _operations(tree.args[0])):
        left = unmasked(text.partition("~")[0], formula).strip()
        raise InputError(f"The left side of a formula does no arithmetic. Write `I({left}) ~ ...`.")
    for node in _operations(tree.args[1]):
        _refuse_idle(node, context, formula, set(columns) - set(dot))
    return [[Term(_restored(f, formula) for f in term.factors) for term in side] for side in sides]


def _operations(node: Any) -> Iterator[ASTNode]:
    if isinstance(node, ASTNode):
        yield node
        for argument in node.args:
            yield from _operations(argument)


def _refuse_idle(node: Any, context: dict[str, Any], formula: str, spare: set[str]) -> None:
    """Raise for an operation on terms that would do nothing, and so was meant as something else.

    The columns that `.` leaves out are `spare`: removing one again does no harm.
    """
    symbol = node.operator.symbol
    if symbol not in ("**", "^", "*", ":", "-") or len(node.args) != 2:
        return
    first, second = (list(argument.to_terms(context=context)) for argument in node.args)
    if symbol == "-":
        present = {factor for term in first for factor in term.factors}
        for factor in {factor for term in second for factor in term.factors} - present:
            if not is_literal(factor) and unaliased(factor.expr) not in spare:
                name = unmasked(factor.expr, formula)
                raise InputError(
                    f"In a formula `-` removes terms, and none has `{name}`. Check its spelling "
                    "or, for a difference, write `I(a - b)`."
                )
    elif len(first) == 1 and (symbol in ("**", "^") or first == second):
        base = " * ".join(unmasked(factor.expr, formula) for factor in first[0].factors)
        if isinstance(node.args[0], ASTNode):
            base = "(...)"
        raise InputError(
            f"In a formula `{symbol}` crosses terms, and a term crossed with itself is unchanged. "
            f"For a power, write `I({base}**{2 if first == second else second[0]})`."
        )


def _restored(factor: Factor, formula: str) -> Factor:
    """A factor of the masked formula, in the user's names."""
    if is_literal(factor):
        return factor
    if is_lookup(factor) and "." not in factor.expr:
        return lookup(unaliased(factor.expr))
    code = unmasked(factor.expr, formula)
    if is_lookup(factor) and not all(map(str.isidentifier, factor.expr.split("."))):
        return lookup(code)
    return Factor(code, eval_method="python")  # formulaic reads `day.dt.month` as one name


def lookup(name: str) -> Factor:
    """The factor that is just the column `name`. The name is never parsed."""
    return Factor(name, eval_method="lookup")


def is_literal(factor: Factor) -> bool:
    return factor.eval_method is Factor.EvalMethod.LITERAL


def is_lookup(factor: Factor) -> bool:
    return factor.eval_method is Factor.EvalMethod.LOOKUP


def is_call(factor: Factor, *functions: str) -> bool:
    return not is_lookup(factor) and factor.expr.startswith(tuple(f"{f}(" for f in functions))


def written(factor: Factor) -> str:
    """The factor as the argument of a function."""
    return quoted(factor.expr) if is_lookup(factor) else factor.expr


def mentioned(factors: Iterable[Factor]) -> dict[str, bool]:
    """Each name in the factors, and whether it is only ever called, as `f(x)` or `np.f(x)`."""
    names: dict[str, bool] = {}
    for factor in factors:
        if is_lookup(factor):
            names[factor.expr] = False
            continue
        nodes = list(ast.walk(syntax(factor.expr)))
        calls = {node.func: node for node in nodes if isinstance(node, ast.Call)}
        for node in nodes:
            if isinstance(node, ast.Name):
                name = unaliased(node.id)
                names[name] = names.get(name, True) and (node in calls or node.id == "np")
                if name == "Q" and node in calls:
                    constants = [arg for arg in calls[node].args if isinstance(arg, ast.Constant)]
                    names.update({str(arg.value): False for arg in constants})
    return names
