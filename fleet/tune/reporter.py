"""What `fit()` shows of a sweep."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from fleet.client.display.trial_table import Columns
from fleet.tune.checks import check_count


@dataclass(kw_only=True)
class CLIReporter:
    """Columns are names, or a dict of names to headings. By default the table has the first few of each."""

    metric_columns: Sequence[str] | Mapping[str, str] | None = None
    parameter_columns: Sequence[str] | Mapping[str, str] | None = None
    max_progress_rows: int = 20
    max_report_frequency: float = 30
    """The seconds between tables, where the output is not a terminal."""

    def __post_init__(self) -> None:
        self.max_progress_rows = check_count("max_progress_rows", self.max_progress_rows)

    def add_metric_column(self, metric: str, representation: str | None = None) -> None:
        self.metric_columns = _with(self.metric_columns, metric, representation)

    def add_parameter_column(self, parameter: str, representation: str | None = None) -> None:
        self.parameter_columns = _with(self.parameter_columns, parameter, representation)

    def _columns(self) -> Columns:
        return Columns(self.parameter_columns, self.metric_columns, self.max_progress_rows)


def _with(columns: Sequence[str] | Mapping[str, str] | None, name: str, heading: str | None) -> dict[str, str]:
    headings = dict(columns) if isinstance(columns, Mapping) else {each: each for each in columns or ()}
    return {**headings, name: heading or name}
