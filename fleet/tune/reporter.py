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

    def _columns(self) -> Columns:
        return Columns(self.parameter_columns, self.metric_columns, self.max_progress_rows)
