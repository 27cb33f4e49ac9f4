"""Reading a sweep's journal in its driver, for the loggers."""

import json
import os
from collections.abc import Iterator

from fleet.client import driver_backend
from fleet.client.driver_backend import persistently
from fleet.store.documents import Document


class Journal:
    """Reads on from where it last stopped, through the sweeps that this one restores and then this one."""

    def __init__(self) -> None:
        self._backend = driver_backend.current()
        self.record = persistently(lambda: self._backend.get(os.environ["FLEET_JOB_ID"]))
        self._runs, self._cursor = [*self.record["spec"]["sweep"]["earlier"], self.record["id"]], 0

    def new_rows(self) -> Iterator[Document]:
        while True:
            entries = persistently(
                lambda: self._backend.read(self._runs[0], "results", self._cursor, self.record["home"])
            )
            for number, data in entries:
                yield from json.loads(data)
                self._cursor = number
            if not entries:
                if len(self._runs) == 1:
                    return
                self._runs, self._cursor = self._runs[1:], 0

    def new_results(self) -> Iterator[tuple[str, Document]]:
        """The rows that are results, each after its trial's id. Call it on a journal that has not been read."""
        trials: dict[str, str] = {}
        for row in self.new_rows():
            if row["kind"] == "step":
                commands = (command for at_point in row["tape"].values() for command in at_point)
                trials |= {each["job"]: each["trial"] for each in commands if each["op"] == "launch"}
            elif row["kind"] == "result" and row["job"] in trials:
                yield trials[row["job"]], row
