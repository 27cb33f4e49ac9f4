"""Domains: the values that one parameter may take, and how they are drawn."""

import copy
import inspect
import math
import numbers
import operator
import random
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from fractions import Fraction
from typing import Any, Self

from fleet.model.errors import SpecError
from fleet.tune.search import samplers
from fleet.tune.search.dimension import GRID, Computed, Drawn
from fleet.tune.search.resolve import resolve_one
from fleet.tune.search.seeds import seed_from
from fleet.tune.search.text import short


class Domain(Drawn):
    """A parameter that is drawn anew for each trial."""

    def sample(self, config: Any = None, size: int = 1, random_state: Any = None) -> Any:
        """One value, or a list if `size` is not 1. `config` is what `sample_from` sees: one, or one for each value."""
        rng = random_state if isinstance(random_state, random.Random) else random.Random(seed_from(random_state))
        configs = config if isinstance(config, list) else [config] * size
        values = [resolve_one(self, configs[index] or {}, rng) for index in range(size)]
        return values[0] if size == 1 else values

    def draw(self, rng: random.Random) -> Any:
        """One value, which may itself hold domains."""
        if type(self).sample is Domain.sample:
            raise NotImplementedError(f"{type(self).__name__} must define sample() or draw()")
        return self.sample(random_state=rng.getrandbits(32))

    def cast(self, value: Any) -> Any:
        return value

    def is_valid(self, value: Any) -> bool:
        return True

    def is_function(self) -> bool:
        return False

    def get_sampler(self) -> samplers.Sampler | None:
        return getattr(self, "sampler", None)

    def _copy_with(self, **changes: Any) -> Self:
        other = copy.copy(self)
        vars(other).update(changes)
        return other


class Float(Domain):
    """Real numbers between two bounds or, with `normal`, around a mean."""

    log = False
    q: float | None = None
    mean = 0.0
    sd: float | None = None

    default_sampler_cls = _Uniform = samplers.UniformFloat
    _LogUniform = samplers.LogUniformFloat

    @property
    def sampler(self) -> samplers.Sampler:
        bounded = self._LogUniform() if self.log else self._Uniform()
        plain = bounded if self.sd is None else samplers.Normal(self.mean, self.sd)
        return samplers.Quantized(plain, self.q) if self.q else plain

    def __init__(self, lower: float | None, upper: float | None) -> None:
        self.lower = -math.inf if lower is None else _real("lower", lower)
        self.upper = math.inf if upper is None else _real("upper", upper)
        _check_order(self.lower, self.upper)

    def uniform(self) -> Self:
        self._check_bounded()
        return self._copy_with(log=False, sd=None)

    def loguniform(self, base: object = None) -> Self:
        self._check_bounded()
        _check_log(self.lower, base)
        return self._copy_with(log=True, sd=None)

    def normal(self, mean: float = 0.0, sd: float = 1.0) -> Self:
        if _real("sd", sd) <= 0:
            raise SpecError(f"sd must be above 0, not {sd!r}; for one fixed value, write the value itself")
        return self._copy_with(log=False, mean=_real("mean", mean), sd=float(sd))

    def quantized(self, q: float) -> Self:
        if _real("q", q) <= 0:
            raise SpecError(f"q must be above 0, not {q!r}")
        for bound in (self.lower, self.upper):
            if math.isfinite(bound) and not math.isclose(bound / q, round(bound / q)):
                raise SpecError(f"the bound {bound!r} is not a multiple of q={q!r}; change one of them")
        return self._copy_with(q=float(q))

    def draw(self, rng: random.Random) -> float:
        if self.sd is not None:
            return self.nearest(rng.normalvariate(self.mean, self.sd))
        self._check_bounded()
        if self.log:
            return self.nearest(math.exp(rng.uniform(math.log(self.lower), math.log(self.upper))))
        share = rng.random()
        return self.nearest(self.lower * (1 - share) + self.upper * share)

    def nearest(self, value: float) -> float:
        """The closest value that the domain holds."""
        if self.q is not None:
            # Multiplied as the decimal that was written, so that three steps of 0.1 are 0.3.
            value = float(round(value / self.q) * Fraction(repr(self.q)))
        return max(self.lower, min(self.upper, float(value)))

    def cast(self, value: Any) -> float:
        return float(value)

    def is_valid(self, value: Any) -> bool:
        return isinstance(value, numbers.Real) and self.lower <= float(value) <= self.upper

    def _check_bounded(self) -> None:
        if math.isinf(self.lower) or math.isinf(self.upper):
            raise SpecError("a uniform domain needs both bounds; for unbounded values use randn")

    def __repr__(self) -> str:
        if self.sd is not None:
            return _as_call("randn", self.mean, self.sd, self.q)
        return _as_call("loguniform" if self.log else "uniform", self.lower, self.upper, self.q)


class Integer(Domain):
    """Whole numbers from `lower` to below `upper`. With `q` above 1, its multiples up to and including `upper`."""

    log = False
    q = 1

    default_sampler_cls = _Uniform = samplers.UniformInteger
    _LogUniform = samplers.LogUniformInteger

    @property
    def sampler(self) -> samplers.Sampler:
        plain = self._LogUniform() if self.log else self._Uniform()
        return samplers.Quantized(plain, self.q) if self.q > 1 else plain

    def __init__(self, lower: int, upper: int) -> None:
        self.lower, self.upper = _whole("lower", lower), _whole("upper", upper)
        _check_order(self.lower, self.upper)

    def uniform(self) -> Self:
        return self._copy_with(log=False)

    def loguniform(self, base: object = None) -> Self:
        _check_log(self.lower, base)
        return self._copy_with(log=True)

    def quantized(self, q: int) -> Self:
        if _whole("q", q) < 1:
            raise SpecError(f"q must be at least 1, not {q!r}")
        other = self._copy_with(q=int(q))
        if not other.values:
            raise SpecError(f"no multiple of q={q} lies between {self.lower} and {self.upper}; use a smaller q")
        return other

    @property
    def values(self) -> range:
        return range(-(-self.lower // self.q) * self.q, self.upper + (self.q > 1), self.q)

    def draw(self, rng: random.Random) -> int:
        values = self.values
        if not self.log:
            return rng.randrange(values.start, values.stop, self.q)
        value = int(math.exp(rng.uniform(math.log(values[0]), math.log(values[-1] + self.q))))
        return self.nearest(value - value % self.q)

    def nearest(self, value: float) -> int:
        """The closest value that the domain holds."""
        return max(self.values[0], min(self.values[-1], round(Fraction(value) / self.q) * self.q))

    def cast(self, value: Any) -> int:
        return int(value)

    def is_valid(self, value: Any) -> bool:
        return isinstance(value, numbers.Real) and value % 1 == 0 and math.floor(value) in self.values

    def __repr__(self) -> str:
        return _as_call("lograndint" if self.log else "randint", self.lower, self.upper, self.q if self.q > 1 else None)


class Categorical(Domain):
    """One of the given objects, itself and not a copy."""

    default_sampler_cls = samplers.UniformCategory
    sampler = samplers.UniformCategory()

    def __init__(self, categories: Iterable[Any]) -> None:
        self.categories = options("choice", categories)

    def uniform(self) -> Self:
        return self

    def grid(self) -> dict[str, Sequence[Any]]:
        return grid_search(self.categories)

    def draw(self, rng: random.Random) -> Any:
        return rng.choice(self.categories)

    def position(self, value: Any) -> int | None:
        """Where `value` is among the categories. The same object comes before an equal one: True is not 1."""
        for same in (operator.is_, _equal):
            for index, category in enumerate(self.categories):
                if same(category, value):
                    return index
        return None

    def is_valid(self, value: Any) -> bool:
        return self.position(value) is not None

    def __len__(self) -> int:
        return len(self.categories)

    def __getitem__(self, index: int) -> Any:
        return self.categories[index]

    def __repr__(self) -> str:
        return f"choice({short(self.categories, exact=True)})"


class Function(Domain, Computed):
    """Whatever a function returns. It may read the trial's other parameters."""

    def __init__(self, func: Callable[..., Any]) -> None:
        if not callable(func):
            raise SpecError(f"sample_from needs a function, not {short(func, exact=True)}; put `lambda:` before it")
        self.func = func
        self.takes_config = _takes_config(func)

    def is_function(self) -> bool:
        return True

    def __repr__(self) -> str:
        return f"sample_from({short(self.func)})"


def uniform(lower: float, upper: float) -> Float:
    """A float between the bounds."""
    return Float(lower, upper).uniform()


def quniform(lower: float, upper: float, q: float) -> Float:
    """`uniform`, rounded to a multiple of `q`. Both bounds must be multiples, and both can be drawn."""
    return uniform(lower, upper).quantized(q)


def loguniform(lower: float, upper: float, base: object = None) -> Float:
    """A float between the bounds, with each order of magnitude as likely as the next."""
    return Float(lower, upper).loguniform(base)


def qloguniform(lower: float, upper: float, q: float, base: object = None) -> Float:
    """`loguniform`, rounded to a multiple of `q`."""
    return loguniform(lower, upper, base).quantized(q)


def randint(lower: int, upper: int) -> Integer:
    """An integer of `range(lower, upper)`."""
    return Integer(lower, upper)


def qrandint(lower: int, upper: int, q: int = 1) -> Integer:
    """A multiple of `q` between the bounds. `upper` can be drawn unless `q` is 1."""
    return Integer(lower, upper).quantized(q)


def lograndint(lower: int, upper: int, base: object = None) -> Integer:
    """`randint`, with each order of magnitude as likely as the next."""
    return Integer(lower, upper).loguniform(base)


def qlograndint(lower: int, upper: int, q: int, base: object = None) -> Integer:
    """`qrandint`, with each order of magnitude as likely as the next."""
    return lograndint(lower, upper, base).quantized(q)


def randn(mean: float = 0.0, sd: float = 1.0) -> Float:
    """A normally distributed float."""
    return Float(None, None).normal(mean, sd)


def qrandn(mean: float, sd: float, q: float) -> Float:
    """`randn`, rounded to a multiple of `q`."""
    return randn(mean, sd).quantized(q)


def choice(categories: Iterable[Any]) -> Categorical:
    """One of `categories`, each as likely as the next."""
    return Categorical(categories)


def sample_from(func: Callable[..., Any]) -> Function:
    """The result of `func()` or `func(config)`. Read other parameters as `config["a"]` or `spec.config.a`."""
    return Function(func)


def grid_search(values: Iterable[Any]) -> dict[str, Sequence[Any]]:
    """Every one of `values`, in every combination with the space's other grids, once for each sample."""
    return {GRID: options(GRID, values)}


def options(what: str, values: Any) -> Sequence[Any]:
    """The values of a choice or a grid, as a sequence. A range stays a range, however long."""
    if isinstance(values, str | bytes | Domain) or not isinstance(values, Iterable) or not getattr(values, "ndim", 1):
        raise SpecError(f"{what} needs a list of values, not {short(values, exact=True)}; put it in brackets")
    if isinstance(values, Mapping) and GRID in values:
        raise SpecError(f"{what} needs a list of values, not a grid_search; use one or the other")
    listed: Sequence[Any]
    if isinstance(values, range):
        listed = values
    elif isinstance(values, set | frozenset):
        # A set's own order differs between processes, and a seed would not repeat it.
        listed = sorted(values, key=lambda value: (0, value) if isinstance(value, int | float) else (1, short(value)))
    elif getattr(values, "ndim", None) == 1 and hasattr(values, "tolist"):
        listed = values.tolist()
    else:
        listed = list(values)
    if not listed:
        raise SpecError(f"{what} has no values; give it at least one")
    return listed


def _real(name: str, value: Any) -> float:
    if not isinstance(value, numbers.Real) or not math.isfinite(value):
        raise SpecError(f"{name} must be a finite number, not {value!r}")
    return float(value)


def _whole(name: str, value: Any) -> int:
    if not isinstance(value, numbers.Integral) and not _real(name, value).is_integer():
        raise SpecError(f"{name} must be a whole number, not {value!r}; for fractions use uniform or quniform")
    return int(value)


def _check_order(lower: float, upper: float) -> None:
    if lower >= upper:
        raise SpecError(f"lower={lower!r} must be below upper={upper!r}; for one fixed value, write the value itself")


def _check_log(lower: float, base: object) -> None:
    if lower <= 0:
        raise SpecError(f"a logarithmic domain needs bounds above 0, not lower={lower!r}; raise it, or draw uniformly")
    if base is not None:
        warnings.warn("base has no effect: every base gives the same distribution", DeprecationWarning, stacklevel=4)


def _as_call(name: str, first: float, second: float, q: float | None) -> str:
    return f"{name}({first!r}, {second!r})" if q is None else f"q{name}({first!r}, {second!r}, {q!r})"


def _equal(left: Any, right: Any) -> bool:
    try:
        return bool(left == right)
    except (TypeError, ValueError, RuntimeError):  # arrays and tensors compare element by element
        return False


def _takes_config(func: Callable[..., Any]) -> bool:
    try:
        signature = inspect.signature(func)
    except (TypeError, ValueError):
        return False

    def accepts(*arguments: object) -> bool:
        try:
            signature.bind(*arguments)
        except TypeError:
            return False
        return True

    if not accepts():
        if not accepts(None):
            raise SpecError(f"sample_from cannot call {short(func)}: it must take the config, or no argument")
        return True
    # A library's optional argument, such as the `low` of np.random.uniform, is not a place for the config.
    return accepts(None) and (inspect.isfunction(func) or next(iter(signature.parameters)) in ("config", "spec"))
