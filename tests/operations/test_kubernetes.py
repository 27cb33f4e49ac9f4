"""infra/kubernetes, as far as it can be checked with no cluster. Its Redis pods are run as processes on loopback."""

import contextlib
import copy
import os
import re
import shutil
import subprocess
import sys

import pytest
import redis
import yaml

from fleet.store.redis.address import Address
from fleet.system.settings import Settings
from tests.harness import Process, until
from tests.harness.deployed import LONG_UPLOAD_S, ROOT, USERS, accepted
from tests.harness.processes import free_port, program
from tests.harness.secured import Authority

FOLDER = ROOT / "infra/kubernetes"
KUSTOMIZATION = yaml.safe_load((FOLDER / "kustomization.yaml").read_text())
FILES = [FOLDER / name for name in KUSTOMIZATION["resources"] if name.endswith(".yaml")]
OBJECTS = [each for path in FILES for each in yaml.safe_load_all(path.read_text())]
PODS = {each["metadata"]["name"]: each["spec"]["template"] for each in OBJECTS if "template" in each.get("spec", ())}
FIELDS = {
    "spec.nodeName": "node7",
    "status.podIP": "10.0.0.7",
    "metadata.name": "redis-1",
    "metadata.namespace": "fleet",
}


@pytest.fixture(scope="module")
def secrets(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kubernetes") / "secrets"
    subprocess.run(["sh", FOLDER / "secrets.sh", folder], check=True, capture_output=True)
    assert not any(path.stat().st_mode & 0o077 for path in folder.rglob("*"))
    return folder


def of_kind(kind):
    return {each["metadata"]["name"]: each["spec"] for each in OBJECTS if each["kind"] == kind}


def amount(quantity):
    return int(quantity.removesuffix("Gi")) * (2**30 if quantity.endswith("Gi") else 1)


def executed(command, variables, folder):
    """The `fleet` command that a container's shell would run."""
    if command[0] != "sh":
        return command
    (folder / "fleet").write_text('#!/bin/sh\nprintf "%s\\n" fleet "$@"\n')
    (folder / "fleet").chmod(0o755)
    env = {**variables, "PATH": f"{folder}:{os.environ['PATH']}"}
    return subprocess.run(command, env=env, check=True, capture_output=True, text=True).stdout.splitlines()


def resolved(container, secrets, fields=FIELDS):
    """Its command and its variables, as the kubelet would give them."""

    def expand(text):
        return re.sub(r"\$\((\w+)\)", lambda found: variables[found[1]], text)

    variables, (generated,) = {}, KUSTOMIZATION["configMapGenerator"]
    for source in container.get("envFrom", []):
        if "configMapRef" in source:
            assert source["configMapRef"]["name"] == generated["name"]
            variables.update(literal.split("=", 1) for literal in generated["literals"])
        elif source["secretRef"]["name"] != "fleet-storage":
            variables.update(
                (path.name, path.read_text()) for path in (secrets / source["secretRef"]["name"]).iterdir()
            )
    for each in container["env"]:
        match each:
            case {"valueFrom": {"secretKeyRef": {"name": name, "key": key}}}:
                variables[each["name"]] = (secrets / name / key).read_text()
            case {"valueFrom": {"fieldRef": {"fieldPath": path}}}:
                variables[each["name"]] = fields[path]
            case {"valueFrom": {"resourceFieldRef": {"resource": resource}}}:
                kind, _, what = resource.partition(".")
                variables[each["name"]] = str(amount(container["resources"][kind][what]))
            case _:
                assert not re.search("URL|PASSWORD|TOKEN|AUTH|SECRET|KEY", each["name"])
                variables[each["name"]] = expand(each["value"])
    return list(map(expand, container["command"])), variables


def selected(selector):
    wanted = [(key, [value]) for key, value in selector.get("matchLabels", {}).items()]
    wanted += [(term["key"], term["values"]) for term in selector.get("matchExpressions", [])]
    return [name for name, pod in PODS.items() if all(pod["metadata"]["labels"].get(k) in v for k, v in wanted)]


def ports(*names):
    containers = [container for name in names for container in PODS[name]["spec"]["containers"]]
    return {port["name"]: port["containerPort"] for container in containers for port in container["ports"]}


def worker_with_rdma():
    """The worker's DaemonSet, with the component's JSON patch applied."""
    (component,) = yaml.safe_load(re.search("#(components.*)", (FOLDER / "kustomization.yaml").read_text())[1])[
        "components"
    ]
    (patch,) = yaml.safe_load((FOLDER / component / "kustomization.yaml").read_text())["patches"]
    (worker,) = (
        each for each in OBJECTS if {"kind": each["kind"], "name": each["metadata"]["name"]} == patch["target"]
    )
    worker = copy.deepcopy(worker)
    for operation in yaml.safe_load(patch["patch"]):
        assert operation["op"] == "add"
        *steps, last = operation["path"].split("/")[1:]
        place = worker
        for step in steps:
            place = place[int(step) if step.isdecimal() else step]
        if isinstance(place, list):
            place.insert(int(last), operation["value"])
        else:
            place[last.replace("~1", "/")] = operation["value"]
    return worker


def test_with_rdma_the_same_worker_gets_devices_and_lifts_its_limit_on_locked_memory():
    (plain,), (patched,) = (
        PODS["worker"]["spec"]["containers"],
        worker_with_rdma()["spec"]["template"]["spec"]["containers"],
    )
    assert patched["command"] == ["prlimit", "--memlock=unlimited", *plain["command"]]
    assert patched["securityContext"]["capabilities"]["add"] == [
        "SYS_RESOURCE",
        *plain["securityContext"]["capabilities"]["add"],
    ]
    assert patched["resources"]["limits"] == {**plain["resources"]["limits"], "rdma/rdma_shared_device_a": 1}


@pytest.mark.parametrize("version", ["1.30", "1.37"])
def test_every_object_fits_the_strict_schemas(version, tmp_path):
    assert {*FILES, FOLDER / "kustomization.yaml"} == set(FOLDER.glob("*.yaml"))
    mistaken = tmp_path / "mistaken.yaml"
    mistaken.write_text((FOLDER / "ui.yaml").read_text().replace("replicas", "replicaz"))
    (patched := tmp_path / "rdma.yaml").write_text(yaml.safe_dump(worker_with_rdma()))
    command = [program("kubernetes-validate"), "--strict", "-k", version, *FILES, patched, mistaken]
    said = subprocess.run(command, capture_output=True, text=True).stdout
    assert len(re.findall("^INFO.* passed for ", said, re.MULTILINE)) == len(OBJECTS) + 2, said
    assert re.findall("^(?:ERROR|WARN).*", said, re.MULTILINE) == re.findall(".*mistaken.*replicaz.*", said) != []


@pytest.mark.parametrize(("pod_ip", "any_ip"), [("10.0.0.7", "0.0.0.0"), ("fd00::7", "::")])
@pytest.mark.parametrize("name", USERS)
def test_fleet_takes_each_command_and_variable_and_listens_where_it_is_probed(name, pod_ip, any_ip, secrets, tmp_path):
    (container,) = PODS[name]["spec"]["containers"]
    command, variables = resolved(container, secrets, {**FIELDS, "status.podIP": pod_ip})
    options = accepted(executed(command, variables, tmp_path), variables)
    assert options["host"] in (pod_ip, any_ip)
    assert options["port"] == ports(name)["http"]
    paths = {"server": ["/healthz"] * 3, "ui": ["/healthz"] * 3, "flower": ["/healthcheck"] * 3}.get(
        name, ["/healthz", "/healthz", "/readyz"]
    )
    probes = [container[f"{kind}Probe"]["httpGet"] for kind in ("startup", "liveness", "readiness")]
    assert probes == [{"path": path, "port": "http"} for path in paths]
    assert variables.get({"ui": "FLEET_UI_TOKEN", "flower": "FLEET_FLOWER_AUTH"}.get(name, "FLEET_STORAGE"))
    (mount,) = (mount["mountPath"] for mount in container["volumeMounts"] if mount["name"] == "ca")
    assert variables["FLEET_REDIS_URL"].endswith(f"?ssl_ca_certs={mount}/ca.crt")
    if name == "worker":
        assert (options["name"], variables["FLEET_NODE_ADDRESS"]) == (FIELDS["spec.nodeName"], pod_ip)
        assert f" {options['run_as']} " in (ROOT / "infra/Dockerfile").read_text()
        assert "/dev/shm" in [mount["mountPath"] for mount in container["volumeMounts"]]


def test_a_worker_offers_what_its_pod_requests_and_can_read_a_roles_token(secrets):
    pod = PODS["worker"]["spec"]
    (container,) = pod["containers"]
    options, requests = accepted(*resolved(container, secrets)), container["resources"]["requests"]
    assert (options["cpus"], options["memory"]) == (amount(requests["cpu"]), str(amount(requests["memory"])))
    assert container["resources"]["limits"]["memory"] == requests["memory"]
    defaults = Settings.load()
    assert amount(requests["ephemeral-storage"]) > defaults.cache_bytes + defaults.data_cache_bytes
    # The worker drops its other groups, so the token's must be its user's own.
    group = pod["securityContext"]["fsGroup"]
    assert re.search(rf"useradd [^&]*--gid {group} {options['run_as']} ", (ROOT / "infra/Dockerfile").read_text())
    (account,) = (each["metadata"]["name"] for each in OBJECTS if each["kind"] == "ServiceAccount")
    assert {PODS[name]["spec"]["serviceAccountName"] for name in ("worker", "coordinator", "ui")} == {account}


@pytest.mark.parametrize("name", ["worker", "coordinator", "redis"])
def test_a_long_upload_outlasts_no_grace_period_but_a_stuck_process_is_still_killed(name):
    assert PODS[name]["spec"]["terminationGracePeriodSeconds"] > LONG_UPLOAD_S
    for container in PODS[name]["spec"]["containers"]:
        assert name == "worker" or container["lifecycle"]["preStop"]
        for probe in container.keys() & {"startupProbe", "livenessProbe"}:
            assert container[probe]["terminationGracePeriodSeconds"] <= 600


def test_an_oom_kill_is_confined_to_one_process_in_workers_containers_and_no_others(tmp_path):
    """The cgroups are plain folders here."""
    pod = PODS["single-process-oom"]["spec"]
    assert pod["hostPID"]
    assert all(pod[key] == PODS["worker"]["spec"][key] for key in ("nodeSelector", "tolerations"))
    (container,) = pod["containers"]
    _, script, root = container["command"]
    assert [mount["mountPath"] for mount in container["volumeMounts"]] == [root]
    (tmp_path / "fleet").write_text("import time; time.sleep(600)")

    with contextlib.ExitStack() as stack:

        def started(*arguments):
            process = Process([sys.executable, *arguments], tmp_path / "log").start()
            stack.callback(process.kill)
            return process

        def container_of(name, command):
            (folder := tmp_path / "cgroup/kubepods" / name).mkdir(parents=True)
            (folder / "cgroup.procs").write_text(f"{started(tmp_path / 'fleet', command).pid}\n")
            (folder / "memory.oom.group").write_text("1\n")
            return folder / "memory.oom.group"

        other = container_of("other", "coordinator")
        guard = started(ROOT / "infra" / os.path.basename(script), tmp_path / "cgroup")
        for name in ("first", "restarted"):
            setting = container_of(name, "worker")
            guard.wait_until(lambda setting=setting: setting.read_text() == "0", "the setting to be turned off")
        assert other.read_text() == "1\n"


def test_services_budgets_and_policies_fit_the_pods_that_they_select():
    assert of_kind("Deployment")["coordinator"]["replicas"] == 2
    for name in ("coordinator", "redis"):
        (apart,) = PODS[name]["spec"]["affinity"]["podAntiAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"]
        assert selected(apart["labelSelector"]) == selected(of_kind("PodDisruptionBudget")[name]["selector"]) == [name]
    for name, service in of_kind("Service").items():
        assert selected({"matchLabels": service["selector"]}) == [name]
        assert {port["targetPort"]: port["port"] for port in service["ports"]} == ports(name)
    opened = {}
    for policy in of_kind("NetworkPolicy").values():
        allowed = {port["port"] for rule in policy["ingress"] for port in rule.get("ports", [])}
        assert allowed == {port for name in selected(policy["podSelector"]) for port in ports(name).values()}
        peers = [peer["podSelector"] for rule in policy["ingress"] for peer in rule["from"] if "podSelector" in peer]
        opened |= dict.fromkeys(selected(policy["podSelector"]), sorted(n for peer in peers for n in selected(peer)))
    assert opened == {
        "redis": sorted([*USERS, "redis"]),
        "worker": ["worker"],
        "coordinator": [],
        "server": [],
        "ui": [],
        "flower": [],
    }


def test_the_certificate_has_the_names_that_redis_goes_by(secrets):
    command, variables = resolved(PODS["redis"]["spec"]["containers"][1], secrets)
    sentinels = variables["REDIS_SENTINELS"].split()
    assert command[-1] in sentinels
    assert f"@{','.join(sentinels)}/" in (secrets / "fleet/worker-url").read_text()
    for member in (*sentinels, variables["REDIS_FIRST"]):
        check = [
            "verify",
            "-x509_strict",
            "-CAfile",
            "ca.crt",
            "-verify_hostname",
            member.partition(":")[0],
            "redis.crt",
        ]
        subprocess.run([program("openssl"), *check], cwd=secrets / "redis-tls", check=True, capture_output=True)


class Pod:
    """The manifest's two containers, with each member's name replaced by a port of localhost."""

    def __init__(self, number, folder, secrets, places):
        self.folder, self.processes = folder / f"redis-{number}", []

        def here(text):
            text = text.replace("/etc/fleet/redis", str(folder / "files"))
            return re.sub(r"(redis-\d)[\w.]+:(\d+)", lambda found: f"localhost:{places[found[1], found[2]]}", text)

        for container in PODS["redis"]["spec"]["containers"]:
            command, variables = resolved(container, secrets)
            command[-1] = command[-1].replace("redis-1", self.folder.name)
            env = {name: here(value) for name, value in variables.items()}
            env |= {"PATH": os.environ["PATH"], "REDIS_TLS_DIR": str(folder / "tls")}
            quick = "repl-diskless-sync-delay 0" if command[2] == "server" else "sentinel failover-timeout fleet 3000"
            (data := self.folder / container["name"]).mkdir(parents=True)
            self.processes.append(
                Process([*map(here, command), "bind 127.0.0.1", quick], data.with_suffix(".log"), env, data)
            )
        self.server, self.sentinel = self.processes
        probe = PODS["redis"]["spec"]["containers"][0]["readinessProbe"]["exec"]["command"]
        self._probe = [here(word.replace("$POD.$DOMAIN", f"{self.folder.name}.redis")) for word in probe]
        password = (secrets / "redis/REDIS_ADMIN_PASSWORD").read_text()
        self.data, self.watcher = (
            Address(f"rediss://admin:{password}@{each.command[3]}?ssl_ca_certs={folder}/tls/ca.crt").connect()
            for each in self.processes
        )

    def start(self):
        for process in self.processes:
            process.start()

    def kill(self):
        for process in self.processes:
            process.kill()

    def is_ready(self):
        assert self.server.alive, self.server.output()
        return subprocess.run(self._probe, env=self.server.env, capture_output=True).returncode == 0

    def knows_the_others(self):
        with contextlib.suppress(redis.RedisError):
            replicas = [each for each in self.watcher.sentinel_slaves("fleet") if each["master-link-status"] == "ok"]
            return len(replicas) == 2 == self.watcher.sentinel_master("fleet")["num-other-sentinels"]
        return False


def takes(client, key, value):
    with contextlib.suppress(redis.RedisError):
        return client.set(key, value)
    return False


def test_redis_keeps_its_data_when_the_primary_loses_its_disk_and_when_all_restart_after_that(secrets, tmp_path):
    (shipped,) = yaml.safe_load((ROOT / "infra/redis/kustomization.yaml").read_text())["configMapGenerator"]
    assert {"name": "files", "configMap": {"name": shipped["name"]}} in PODS["redis"]["spec"]["volumes"]
    (tmp_path / "files").mkdir()
    for name in shipped["files"]:
        shutil.copy(ROOT / "infra/redis" / name, tmp_path / "files")
    authority = Authority(tmp_path / "tls")
    places = {(f"redis-{number}", str(port)): free_port() for number in range(3) for port in ports("redis").values()}
    pods = first, *others = [Pod(number, tmp_path, secrets, places) for number in range(3)]
    sentinels = first.server.env["REDIS_SENTINELS"].replace(" ", ",")
    url = re.sub(r"@[^/]+", f"@{sentinels}", (secrets / "fleet/coordinator-url").read_text())
    client = Address(url.replace("/etc/fleet/tls/ca.crt", str(authority.ca))).connect()

    def settled():
        until(lambda: all(pod.is_ready() for pod in pods), "every pod to be ready")
        (primary,) = (pod for pod in pods if pod.data.role()[0] == b"master")
        return primary

    try:
        for pod in pods:
            pod.start()
        assert settled() is first
        assert first.data.config_get("appendonly", "maxmemory-policy") == {
            "appendonly": "yes",
            "maxmemory-policy": "noeviction",
        }
        until(lambda: takes(client, "fleet:kept", 1), "the primary to take writes")
        until(lambda: all(pod.data.get("fleet:kept") and pod.knows_the_others() for pod in pods), "replication")

        # Back at once, before the Sentinels have missed it. Its own is away for the failover, so it hears of none.
        first.kill()
        shutil.rmtree(first.folder / "server/appendonlydir")
        first.server.start()
        primary = settled()
        assert primary in others
        first.kill()
        until(lambda: takes(primary.data, "fleet:later", 2), "the new primary to take writes with one replica")
        until(lambda: all(pod.data.get("fleet:later") for pod in others), "replication")

        # The first pod's Sentinel still takes it for the primary, and it lacks the last write.
        for pod in others:
            pod.kill()
        for pod in pods:
            pod.start()
        assert settled() in others
        assert [pod.data.mget("fleet:kept", "fleet:later") for pod in pods] == [[b"1", b"2"]] * 3
    finally:
        for pod in pods:
            pod.kill()
            print(*(process.output()[-3000:] for process in pod.processes))
