"""What 0.2.0 stores and 0.1.0 did not, in one zip: a fleet's storage, its Redis keys, a sweep, and samples.

`python -m tests.formats.second_release ZIP` records today's format. A recording is never made again.
"""

import getpass
import io
import json
import os
import socket
import subprocess
import sys
import tempfile
import textwrap
import zipfile
import zlib
from pathlib import Path
from unittest import mock

from celery import Celery

import fleet
from fleet import data
from fleet.store import users
from fleet.store.jobs import catalog
from fleet.store.objects.storage import open_storage
from fleet.store.redis import keys
from fleet.system import network
from tests.formats import samples, snapshot, sweep
from tests.harness import Cluster, Process, cli, script, until
from tests.harness.cluster import FLEET
from tests.harness.jobs import PRELUDE
from tests.harness.team import Server

TOKEN = f"flt_{'0' * 48}_ada"
LARGE = bytes(range(251)) * 17_000
"""Just large enough to have its blocks hashed."""

TRAIN = """
    import torch
    import torch.distributed as dist
    from fleet import train
    from fleet.train.torch import load_state, prepare_data_loader, prepare_model, save_state

    dist.init_process_group("gloo")
    rank, resumed = dist.get_rank(), train.get_checkpoint() is not None
    torch.manual_seed(rank + 100 * resumed)
    model, own = prepare_model(torch.nn.Linear(2, 1)), torch.nn.Linear(1, 1)
    optimizer = torch.optim.Adam(model.parameters())
    loader = prepare_data_loader(torch.utils.data.DataLoader(range(16), batch_size=2, shuffle=True))
    state = {"model": model, "own": own, "optimizer": optimizer, "loader": loader}
    note, batches = load_state(**state, note=None)["note"], iter(loader)
    if not resumed:
        model(next(batches).float()).sum().backward()
        optimizer.step()
        save_state({"loss": 0.5}, **state, note=(note := f"of rank {rank}"))
    train.report({
        "loss": 0.25,
        "note": note,
        "shared": model.module.weight.tolist(),
        "own": own.weight.item(),
        "moment": optimizer.state[model.module.weight]["exp_avg"].tolist(),
        "draw": torch.randint(10**6, ()).item(),
        "batches": [batch.tolist() for batch in batches],
    })
"""
FILES = """
    Path("output.txt").write_text("é")
    save({"loss": 0.75}, {"mine": RANK, **({} if RANK else {"large": bytes(range(251)) * 17_000})})
"""
PLAIN = """
    folder = Path(os.environ["FLEET_CHECKPOINT_DIR"])
    (folder / "empty").mkdir()
    (folder / "weights").write_text("plain")
    os.link(folder / "weights", folder / "last")
    Path("run.sh").touch(0o755)
"""
UNCOMMITTED = """
    wait_for("no leader")
    save({"step": 1}, {"mine": RANK, **{f"{RANK}/{n}": n for n in range(130 * RANK)}})
"""
POOLS = """
    pools:
      rented:
        min_nodes: 1
        max_nodes: 1
        node: {cpus: 2}
        commands: {start: 'echo "$NODE" "$@" >machines', list: touch machines; cat machines, stop: rm machines}
"""


def record(target):
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        os.environ["LOGNAME"] = "grace"
        with Cluster(folder / "fleet") as cluster:
            os.environ.update(cluster.start("a", "b").env)
            (cluster.folder / "work").mkdir()
            os.chdir(cluster.folder / "work")
            cli("drain", "b", "--reason", "new driver", "--wait")
            _train(cluster)
            with Celery(broker=cluster.redis.url, set_as_current=False) as app:
                _use_the_queue(cluster, app)
                catalog.update(open_storage(cluster.storage), audit=True)  # Later jobs leave only marks.
                _use_the_server(cluster)
                _autoscale(cluster)
                _leave_work_undone(cluster, app)
            _save(cluster, folder / "saved")
        fleet.shutdown()
        sweep.record(folder / "saved/sweep")
        (folder / "saved/samples").write_bytes(b"\n".join(samples.lines()))
        (folder / "saved/position.json").write_text(json.dumps(_position()))
        with zipfile.ZipFile(target, "w", zipfile.ZIP_DEFLATED) as archive:
            for path in sorted(filter(Path.is_file, (folder / "saved").rglob("*"))):
                _refuse_traces(path, path.read_bytes())
                archive.write(path, path.relative_to(folder / "saved"))


def _train(cluster):
    script(TRAIN)
    for name, source in {"files": FILES, "plain": PLAIN, "uncommitted": UNCOMMITTED}.items():
        script(PRELUDE + textwrap.dedent(source), f"{name}.py")
    script("from fleet import tune; import sys; tune.report({'loss': int(sys.argv[1])})", "trial.py")
    author = ("-c", "user.name=grace", "-c", "user.email=grace@example.com")
    for arguments in (("init", "-q"), ("add", "."), (*author, "commit", "-qm", "Begin")):
        subprocess.run(["git", *arguments], check=True)
    script(textwrap.dedent(TRAIN) + "# An edit.\n")
    run = {"name": "lr=0.1", "storage_path": f"{cluster.storage}/runs", "params": {"lr": 0.1}}
    fleet.submit("train.py", workers=2, tags={"paper": "yes"}, **run).result()


def _send(app, task_id, spec, **options):
    spec = {"working_dir": cli("pack", ".").stdout.strip(), **spec}
    app.send_task(keys.SUBMIT_TASK, [spec], task_id=task_id, queue=keys.SUBMIT_QUEUE, **options)


def _use_the_queue(cluster, app):
    app.send_task(keys.CANCEL_TASK, ["never-sent"], queue=keys.SUBMIT_QUEUE)
    _send(app, "files", {"command": "files.py", "workers": 2})
    search = {"metric": "loss", "mode": "min", "space": {"x": {"grid_search": [2, 1]}}}
    _send(app, "search", {"command": "python trial.py {x}", "sweep": search})
    for name in ("files", "search"):
        until(lambda name=name: cluster.redis.client.zscore(keys.ARCHIVED, name), name)


def _use_the_server(cluster):
    with mock.patch("secrets.token_hex", lambda count: "00" * count):
        assert users.add(cluster.redis.client, "ada", "admin") == TOKEN
    script("uploaded", "../weights/w")
    with Server(cluster) as server:
        env = {name: value for name, value in os.environ.items() if name not in ("FLEET_REDIS_URL", "FLEET_STORAGE")}
        for arguments in (
            ("models", "add", "best", "../weights"),
            ("models", "add", "best", "lr=0.1"),
            ("models", "remove", "best@1"),
            ("run", "--name", "plain", "plain.py"),
        ):
            cli(*arguments, env=env | server.variables(TOKEN))


def _autoscale(cluster):
    pools = script(POOLS, str(cluster.folder / "pools.yaml"))
    autoscaler = Process([*FLEET, "autoscale", pools], cluster.folder / "autoscaler.log", cwd=cluster.folder).start()
    try:
        records = Path(cluster.storage, "capacity/rented/machines")
        autoscaler.wait_until(lambda: any("started" in path.read_text() for path in records.glob("*")), "a machine")
    finally:
        autoscaler.kill()


def _leave_work_undone(cluster, app):
    """A job is paused. Another ends with no leader, so its events are unread and its checkpoint is not committed."""
    paused = fleet.submit("plain.py", name="paused", pool="rented", input=["files:data"])
    paused.pause()
    paused.set_priority(7)
    until(lambda: (paused.status()["state"], paused.status()["priority"]) == ("paused", 7))
    spec = {"command": "uncommitted.py", "workers": 2, "env": {"GATES": str(cluster.folder)}}
    _send(app, "uncommitted", spec, link=app.signature("publish", queue="shop"))
    until(lambda: b'"state":"claimed"' in (cluster.redis.client.get(keys.record("uncommitted")) or b""))
    until(lambda: b'"state":"running"' in cluster.redis.client.get(keys.record("uncommitted")))
    cluster.coordinators[0].stop()
    (cluster.folder / "no leader").touch()

    def count(name):
        return sum(fields[b"e"].split()[1] == name for _, fields in cluster.redis.client.xrange(keys.EVENTS))

    until(lambda: count(b"RankExited") == count(b"PartListed") + count(b"PartStored") == 2)


def _position():
    shard = data.range(20).random_shuffle().streaming_split(3, equal=False)[0]
    batches = iter(shard.iter_batches(batch_size=2))
    next(batches)
    return {"state": shard.state_dict(), "rows": [int(row) for batch in batches for row in batch["id"]]}


def _save(cluster, target):
    client = cluster.redis.client
    cluster.workers["b"].kill()
    cluster.workers["a"].kill()
    client.delete(keys.COORDINATORS, *(key for key in client.scan_iter() if client.ttl(key) > 0))
    snapshot.save(cluster, target)
    (target / "storage/jobs/search/snapshot.pkl").unlink()  # It holds paths. The other sweep keeps its own.
    for path in target.glob("storage/owners/*.json"):
        neutral = {"host": "host", "network": "network", "redis": "redis://127.0.0.1:9/0"}
        path.write_text(json.dumps(json.loads(path.read_text()) | neutral))


def _refuse_traces(name, content):
    """Nothing may tell of the machine that made the recording."""
    if name.suffix == ".z":
        content = zlib.decompress(content)
    elif name.parent.name in ("blobs", "packs") and zipfile.is_zipfile(io.BytesIO(content)):
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            content += b"".join(map(archive.read, archive.namelist()))
    with mock.patch.dict(os.environ, clear=True):
        places = [tempfile.gettempdir(), Path.home(), sys.prefix, sys.base_prefix, Path(__file__).parents[2]]
        names = [f'"{socket.gethostname()}"', f'"owner":"{getpass.getuser()}"', network.namespace_id()]
    for trace in [*(f"{place}/" for place in places), *names]:
        assert trace.encode() not in content.replace(b"\\", b""), f"{name} has {trace}"


if __name__ == "__main__":
    record(Path(sys.argv[1]).absolute())
