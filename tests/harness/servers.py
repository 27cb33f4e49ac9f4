"""Redis and an S3 server."""

import contextlib
import json
import os
import shutil
import subprocess
from pathlib import Path

import boto3
import botocore.config
import botocore.exceptions
import redis

from tests.harness.processes import Process, free_port, program

PASSWORD = "not-for-logs"
AWS = {
    "AWS_ACCESS_KEY_ID": "testing",
    "AWS_SECRET_ACCESS_KEY": "testing-secret",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
}


class Redis(Process):
    def __init__(self, folder, *options, host="127.0.0.1"):
        folder.mkdir(parents=True, exist_ok=True)
        self.folder, self.host, self.port = folder, host, free_port()
        self.url = f"redis://:{PASSWORD}@{host}:{self.port}/0"
        self.client = redis.Redis.from_url(self.url, protocol=2, retry=None)
        settings = ["--bind", host, "--port", self.port, "--requirepass", PASSWORD, "--masterauth", PASSWORD]
        durable = ["--dir", folder, "--appendonly", "yes", "--save", ""]
        super().__init__([program("redis-server"), *settings, *durable, *options], folder.with_suffix(".log"))

    def start(self):
        super().start()
        self.wait_until(self.answers, "Redis")
        return self

    def wipe(self):
        """Come back with nothing, as after the loss of a disk."""
        self.kill()
        shutil.rmtree(self.folder)
        self.folder.mkdir()
        self.start()

    def answers(self):
        with contextlib.suppress(redis.RedisError):
            return self.client.ping()
        return False


class Sentinel(Process):
    """One Sentinel, which fails over as soon as it can."""

    def __init__(self, folder, master):
        folder.mkdir(parents=True)
        port = free_port()
        self.url = f"redis+sentinel://:{PASSWORD}@127.0.0.1:{port}/main/0"
        self.client = redis.Redis("127.0.0.1", port, password=PASSWORD, protocol=2, retry=None)
        (folder / "sentinel.conf").write_text(
            f"bind 127.0.0.1\nport {port}\nrequirepass {PASSWORD}\nsentinel monitor main 127.0.0.1 {master.port} 1\n"
            f"sentinel auth-pass main {PASSWORD}\nsentinel down-after-milliseconds main 3000\n"
        )
        super().__init__([program("redis-server"), folder / "sentinel.conf", "--sentinel"], folder / "sentinel.log")

    def start(self):
        super().start()
        self.wait_until(self._knows_a_replica, "Sentinel")
        return self

    def _knows_a_replica(self):
        with contextlib.suppress(redis.RedisError):
            return any(replica["master-link-status"] == "ok" for replica in self.client.sentinel_slaves("main"))
        return False


class S3Server(Process):
    """A server with one bucket."""

    bucket = "fleet"

    def __init__(self, command, folder, host, port, **variables):
        (folder / "data").mkdir(parents=True, exist_ok=True)
        self.folder, self.host, self.port = folder, host, port
        self.env_vars = {**AWS, "AWS_ENDPOINT_URL": f"http://{host}:{port}"}
        super().__init__(command, folder / "s3.log", {**os.environ, **AWS, **variables}, folder)
        self.client = boto3.session.Session(AWS["AWS_ACCESS_KEY_ID"], AWS["AWS_SECRET_ACCESS_KEY"]).client(
            "s3",
            "us-east-1",
            endpoint_url=self.env_vars["AWS_ENDPOINT_URL"],
            config=botocore.config.Config(retries={"total_max_attempts": 1}),
        )

    def start(self):
        super().start()
        self.wait_until(self._takes_writes, "the S3 server")
        return self

    def prefix(self):
        return f"s3://{self.bucket}/{os.urandom(4).hex()}"

    def keys(self, url):
        prefix = url.removeprefix(f"s3://{self.bucket}/")
        pages = self.client.get_paginator("list_objects_v2").paginate(Bucket=self.bucket, Prefix=prefix)
        return [item["Key"] for page in pages for item in page.get("Contents", [])]

    def _takes_writes(self):
        failures = (botocore.exceptions.BotoCoreError, botocore.exceptions.ClientError)
        with contextlib.suppress(*failures):
            with contextlib.suppress(botocore.exceptions.ClientError):
                self.client.create_bucket(Bucket=self.bucket)
            # A new server's second write waits some 19 s for more volumes. No test or benchmark should meet that.
            return [self.client.put_object(Bucket=self.bucket, Key="ready", Body=os.urandom(4096)) for _ in range(2)]
        return False


class S3(S3Server):
    """SeaweedFS."""

    def __init__(self, folder, host="127.0.0.1"):
        port = free_port()
        others = [f"-{part}.port{kind}" for part in ("master", "volume", "filer", "admin") for kind in ("", ".grpc")]
        command = [
            *(program("weed"), "mini", f"-dir={folder / 'data'}", f"-ip={host}", f"-ip.bind={host}"),
            *("-master.telemetry=false", "-webdav=false", "-admin.ui=false", "-s3.port.iceberg=0"),
            *(f"-s3.port={port}", *(f"{flag}={free_port()}" for flag in (*others, "-s3.port.grpc"))),
        ]
        super().__init__(command, folder, host, port)

    def kill(self):
        super().kill()
        for word in self.command:
            if ".port" in word:  # It leaves a socket file for some of its ports, whatever TMPDIR is.
                for leftover in Path("/tmp").glob(f"seaweedfs-*-{word.partition('=')[2]}.sock"):
                    leftover.unlink(missing_ok=True)


class MinIO(S3Server):
    """A second opinion on the protocol, and a server that has users, policies and Object Lock."""

    def __init__(self, folder):
        port, user, password = free_port(), AWS["AWS_ACCESS_KEY_ID"], AWS["AWS_SECRET_ACCESS_KEY"]
        command = [
            *(program("minio"), "server", folder / "data", "--quiet", "--certs-dir", folder / "certs"),
            *("--address", f"127.0.0.1:{port}", "--console-address", f"127.0.0.1:{free_port()}"),
        ]
        super().__init__(
            command, folder, "127.0.0.1", port, HOME=str(folder), MINIO_ROOT_USER=user, MINIO_ROOT_PASSWORD=password,
            MINIO_UPDATE="off", MINIO_BROWSER="off", MINIO_CALLHOME_ENABLE="off", MC_UPDATE="off",
            MC_HOST_own=f"http://{user}:{password}@127.0.0.1:{port}",
        )  # fmt: skip

    def locked_bucket(self):
        """The URL of a new bucket in which every version is kept for a day."""
        name = f"locked-{os.urandom(4).hex()}"
        self.client.create_bucket(Bucket=name, ObjectLockEnabledForBucket=True)
        lock = {"ObjectLockEnabled": "Enabled", "Rule": {"DefaultRetention": {"Mode": "GOVERNANCE", "Days": 1}}}
        self.client.put_object_lock_configuration(Bucket=name, ObjectLockConfiguration=lock)
        return f"s3://{name}/fleet"

    def user(self, policy):
        """The variables of a new user who has only this policy."""
        name, password = f"user-{os.urandom(4).hex()}", os.urandom(8).hex()
        (file := self.folder / f"{name}.json").write_text(json.dumps(policy))
        self._admin("user", "add", "own", name, password)
        self._admin("policy", "create", "own", name, file)
        self._admin("policy", "attach", "own", name, "--user", name)
        return {**self.env_vars, "AWS_ACCESS_KEY_ID": name, "AWS_SECRET_ACCESS_KEY": password}

    def _admin(self, *words):
        command = [program("mc"), "--config-dir", self.folder / "mc", "admin", *words]
        done = subprocess.run(command, env=self.env, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
