"""The units start, restart and stop as the manual says, and their sandboxes let jobs work."""

import json

import pytest

from tests.systemd.image import APPTAINER
from tests.systemd.site import CGROUP, SERVICES

TRAINING = """
    import itertools, os, subprocess, time, torch
    import torch.distributed as dist
    from fleet import train
    from fleet.train.torch import load_state, prepare_model, save_state

    dist.init_process_group("gloo")
    subprocess.Popen(["sleep", "86400"], start_new_session=True)
    model = prepare_model(torch.nn.Linear(4, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    first = load_state(model=model, optimizer=optimizer, step=0)["step"]
    attempt = os.environ["FLEET_ATTEMPT"]
    print(f"attempt {attempt} begins after step {first}.")
    for step in itertools.count(first + 1):
        optimizer.zero_grad()
        model(torch.ones(2, 4)).square().mean().backward()
        optimizer.step()
        if step == 3:
            save_state({}, model=model, optimizer=optimizer, step=step, checkpoint_upload_mode="SYNC")
        if train.should_checkpoint_and_stop():
            save_state({}, model=model, optimizer=optimizer, step=step)
            print(f"stops after step {step}.")
            break
        if step == first + 5:
            print(f"attempt {attempt} is training")
            if attempt != "1":
                break
        time.sleep(2 if step > first + 5 else 0)
"""


def train(site, *options):
    job = site.submit(TRAINING, "--workers", 2, *options)
    site.wait_for_line(job, "attempt 1 is training")
    return job


def jobs_processes(site):
    return set(site.guest.run("pgrep -u fleet-job", check=False).stdout.split())


def test_every_unit_starts_and_answers(site):
    site.wait_until_ready(*SERVICES)
    for service in (*SERVICES, "redis"):
        assert (site.unit(service, "ActiveState"), site.unit(service, "UnitFileState")) == ("active", "enabled")
        assert (service, site.unit(service, "NRestarts")) == (service, "0")
    site.guest.wait_for(f"curl -sf {SERVICES['flower']}?refresh=1 | grep -q guest")
    assert [node["state"] for node in json.loads(site.fleet("nodes", "--json").stdout)] == ["ready"]
    assert site.guest.output("systemctl --failed --no-legend") == ""


def test_two_ranks_resume_through_a_kill(site):
    job = train(site, "--max-failures", 1)
    site.guest.run(f"kill -9 {site.pids(job)[1]}")
    assert site.finish(job)["failures"] == 1
    assert "attempt 2 begins after step 3." in site.log(job)


@pytest.mark.parametrize("action", ["stop", "restart"])
def test_a_worker_that_is_stopped_has_its_jobs_save_and_leaves_nothing(site, action):
    job = train(site, "--memory-limit", "1GiB")
    before = jobs_processes(site)
    assert len(before) > 4
    site.guest.run(f"systemctl {action} fleet-worker")
    assert not before & jobs_processes(site)
    if action == "stop":
        assert (site.unit("worker", "Result"), jobs_processes(site)) == ("success", set())
        site.guest.run(f"test ! -e {CGROUP}; systemctl start fleet-worker")
    assert site.finish(job)["failures"] == 0
    log = site.log(job)
    assert f"attempt 2 begins after step {log.partition('stops after step ')[2].partition('.')[0]}." in log


def test_a_killed_worker_comes_back_without_its_old_ranks_or_their_cgroups(site):
    job = train(site, "--memory-limit", "1GiB")
    processes, cgroups = jobs_processes(site), site.rank_cgroups()
    assert len(cgroups) == 2
    site.guest.run(f"kill -9 {site.unit('worker', 'MainPID')}")
    assert site.finish(job)["failures"] == 0
    assert "attempt 2 begins after step 3." in site.log(job)
    assert not processes & jobs_processes(site)
    assert not set(cgroups) & set(site.rank_cgroups())
    assert site.unit("worker", "NRestarts") == "1"


def test_the_other_services_come_back_from_a_kill_while_a_job_trains(site):
    job = train(site)
    ranks = site.pids(job)
    for service in ("redis", "coordinator", "server", "ui", "flower"):
        before = site.unit(service, "MainPID")
        site.guest.run(f"kill -9 {before}")
        site.guest.wait_for(f"! systemctl show --value -p MainPID fleet-{service} | grep -qxE '0|{before}'")
        site.wait_until_ready(service if service in SERVICES else "coordinator")
    site.wait_until_ready(*SERVICES)
    assert (site.status(job)["state"], site.pids(job)) == ("running", ranks)


def test_the_autoscaler_asks_for_a_machine_and_finds_it_again_after_a_kill(site):
    guest, machines = site.guest, "/var/lib/fleet-autoscale/machines"
    commands = {
        "start": 'mkdir -p ~/machines; echo "$@" > ~/machines/"$NODE"',
        "list": "mkdir -p ~/machines; ls ~/machines",
        "stop": 'rm ~/machines/"$NODE"',
    }
    pool = {"max_nodes": 2, "node": {"cpus": 4}, "idle_timeout": 1, "commands": commands}
    guest.write("/etc/fleet/pools.yaml", json.dumps({"pools": {"rented": pool}}))
    guest.run("""
        cp /root/checkout/infra/systemd/fleet-autoscale.service /etc/systemd/system/
        . /etc/fleet/redis.env; umask 077
        sed "s/coordinator:[^@]*@/autoscaler:$REDIS_AUTOSCALER_PASSWORD@/" /etc/fleet/coordinator.env \\
            > /etc/fleet/autoscale.env
        systemctl start fleet-autoscale
    """)
    guest.wait_for("journalctl -u fleet-autoscale | grep -q leading")
    site.submit("", "--pool", "rented")
    guest.wait_for(f"grep -rqse --pool=rented {machines}")
    guest.run(f"kill -9 {site.unit('autoscale', 'MainPID')}")
    guest.wait_for("test $(journalctl -u fleet-autoscale | grep -c leading) = 2")
    site.cancel_jobs()
    guest.wait_for("journalctl -u fleet-autoscale | grep -q 'a node has gone'")
    assert guest.output(f"ls {machines}; journalctl -u fleet-autoscale | grep -c 'starting a node'") == "1"
    guest.run("systemctl stop fleet-autoscale")
    assert site.unit("autoscale", "Result") == "success"


def test_a_job_has_what_programs_expect_and_none_of_the_workers_rights(site):
    script = f"""
        test $(id -un) = fleet-job
        test $(ulimit -n) -ge 65536
        touch ~/file /tmp/file /dev/shm/file
        python -m venv --without-pip environment
        mkdir -m 2775 team && cp -a team copy && tar -c team | tar -xp -C copy
        test ! -r /etc/fleet/worker.env
        test ! -w /opt/fleet/bin
        test ! -w {CGROUP}/cgroup.procs
    """
    site.finish(site.submit(script, name="job.sh"))
    assert site.unit("worker", "LimitMEMLOCK") == "infinity"


def test_a_job_can_mount_in_a_user_namespace_and_run_apptainer(site):
    script = f"""
        mkdir here
        unshare --map-root-user --mount sh -ec 'mount --bind /etc here; test -f here/passwd; mount -t tmpfs - here'
        mkdir -p root/bin root/var/mail && chmod 2775 root/var/mail
        cp /bin/busybox root/bin && ln -s busybox root/bin/sh && seq -f mark%g 1 > root/mark
        export PATH={APPTAINER}/bin:$PATH
        apptainer exec --userns --bind "$PWD/here:/data" root busybox cat /mark
        apptainer build image.sif root
        apptainer exec --userns image.sif busybox cat /mark
        apptainer exec --userns --unsquash image.sif busybox cat /mark
    """
    site.finish(job := site.submit(script, name="job.sh"))
    assert site.log(job).count("mark1") == 3
