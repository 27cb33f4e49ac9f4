"""Warnings that both a node and the coordinator may give. They are worded alike, so that a job gets each once."""

NOTHING_SAVED = "nothing has been saved yet in the checkpoint folder "


def nothing_saved(checkpoint_dir: str) -> str:
    return f"{NOTHING_SAVED}{checkpoint_dir}; check that --checkpoint-dir names the folder that the script saves in"
