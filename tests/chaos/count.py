"""Counts until the file named by END appears, or to STEPS, saving at each step. It needs no torch."""

import json
import os
import tempfile
import time
from pathlib import Path

from fleet import train

checkpoint = train.get_checkpoint()
step = int(Path(checkpoint.path, "step").read_text()) if checkpoint else 0
score = json.loads(os.environ.get("FLEET_PARAMS") or "{}").get("x", 0)

while step < int(os.environ["STEPS"]) if "STEPS" in os.environ else not os.path.exists(os.environ["END"]):
    step += 1
    time.sleep(0.5)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "step").write_text(str(step))
        train.report({"step": step, "score": score}, train.Checkpoint(folder))
