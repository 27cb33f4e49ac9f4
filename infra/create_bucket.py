"""Create the bucket that FLEET_STORAGE names, unless it exists, and wait until it takes writes."""

import contextlib
import os
from urllib.parse import urlsplit

import boto3
from botocore.config import Config


def main() -> None:
    bucket = urlsplit(os.environ["FLEET_STORAGE"]).netloc
    s3 = boto3.client("s3", config=Config(retries={"mode": "standard", "total_max_attempts": 10}))
    # SeaweedFS gives the second error even to the bucket's owner. If it is not ours, the next call fails.
    with contextlib.suppress(s3.exceptions.BucketAlreadyOwnedByYou, s3.exceptions.BucketAlreadyExists):
        s3.create_bucket(Bucket=bucket)
    # The gateway can answer its health check before there is a volume to write to.
    s3.put_object(Bucket=bucket, Key=".ready", Body=os.urandom(4096))
    s3.delete_object(Bucket=bucket, Key=".ready")
    print(f"bucket {bucket} is ready")


if __name__ == "__main__":
    main()
