"""Redis and an S3 server."""

import contextlib
import os
import shutil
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


class S3(Process):
    """SeaweedFS, with one bucket."""

    bucket = "fleet"

    def __init__(self, folder, host="127.0.0.1"):
        (folder / "data").mkdir(parents=True, exist_ok=True)
        self.host, self.port = host, free_port()
        self.env_vars = {**AWS, "AWS_ENDPOINT_URL": f"http://{host}:{self.port}"}
        others = [f"-{part}.port{kind}" for part in ("master", "volume", "filer", "admin") for kind in ("", ".grpc")]
        command = [
            *(program("weed"), "mini", f"-dir={folder / 'data'}", f"-ip={host}", f"-ip.bind={host}"),
            *("-master.telemetry=false", "-webdav=false", "-admin.ui=false", "-s3.port.iceberg=0"),
            *(f"-s3.port={self.port}", *(f"{flag}={free_port()}" for flag in (*others, "-s3.port.grpc"))),
        ]
        super().__init__(command, folder / "s3.log", {**os.environ, **AWS}, folder)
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

    def kill(self):
        super().kill()
        for word in self.command:
            if ".port" in word:  # It leaves a socket file for some of its ports, whatever TMPDIR is.
                for leftover in Path("/tmp").glob(f"seaweedfs-*-{word.partition('=')[2]}.sock"):
                    leftover.unlink(missing_ok=True)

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
