"""How a job's params, or a trial's config, reach its ranks: in a file, and also in a variable if they fit in one."""

import json
from typing import TYPE_CHECKING

from fleet.model import limits

if TYPE_CHECKING:  # This imports pydantic.
    from fleet.model.spec import JobSpec

VARIABLE = "FLEET_PARAMS"
FILE_VARIABLE = "FLEET_PARAMS_FILE"

TOO_LARGE = f"@{VARIABLE} cannot hold params of 128 KiB or more; read them from the file that {FILE_VARIABLE} names"
"""The variable's value if the params do not fit. No JSON or YAML parser accepts it, so no script takes it for empty."""


def as_json(spec: "JobSpec") -> str | None:
    return spec.trial.params if spec.trial else json.dumps(spec.params) if spec.params else None


def overflow(text: str | None) -> bool:
    return text is not None and not limits.fits_argument(f"{VARIABLE}={text}")
