"""What to try next. The searchers that need an extra are in `optuna`, `hyperopt`, `bayesopt` and `bohb`."""

from fleet.tune.search.basic_variant import BasicVariantGenerator
from fleet.tune.search.concurrency_limiter import ConcurrencyLimiter
from fleet.tune.search.repeater import Repeater
from fleet.tune.search.searcher import Searcher

__all__ = ["BasicVariantGenerator", "ConcurrencyLimiter", "Repeater", "Searcher"]
