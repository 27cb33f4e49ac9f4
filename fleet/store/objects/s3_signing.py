"""Presigning S3 reads in a worker, for a job that has no keys. `confined` is the job's side."""

import functools
from collections.abc import Mapping, Sequence

from fleet.model.errors import NotAllowedError
from fleet.store.objects import s3_session
from fleet.store.objects.confined import SIGNED_ARGUMENTS
from fleet.store.objects.s3_requests import CONNECT_S, READ_S, Api, Request

_VALID_S = 900
"""S3 looks at the time only as a request begins. This is also how far it lets a clock be wrong."""


def read_url(roots: Sequence[str], operation: str, arguments: Mapping[str, str | int]) -> str:
    """Raises unless the request only reads, and only within the roots."""
    if operation not in SIGNED_ARGUMENTS or not arguments.keys() <= SIGNED_ARGUMENTS[operation]:
        raise NotAllowedError(f"a job that came through a server may only read storage, and may not {operation}")
    bucket, key = str(arguments.get("Bucket")), str(arguments.get("Key", arguments.get("Prefix", "")))
    location = f"s3://{bucket}/{key}"
    within = location if operation == "list_objects_v2" else f"{location}/"  # A root may be a single object.
    # Some servers and proxies would resolve `..`, and so leave the root.
    if "/" in bucket or ".." in key.split("/") or not any(within.startswith(f"{root}/") for root in roots):
        raise NotAllowedError(f"this job reaches only {', '.join(roots)}, and not {location[:300]}")
    try:
        signer = s3_session.current().signer(_region(bucket))
        return str(signer.generate_presigned_url(operation, dict(arguments), _VALID_S))
    except Exception as error:
        raise Request(Api(location, bucket), operation).explain(error) from None


@functools.lru_cache(maxsize=64)
def _region(bucket: str) -> str | None:
    """A signature names the bucket's region, which S3 tells even to those whom it refuses."""
    client = s3_session.current().client(CONNECT_S, READ_S)
    try:
        reply = client.head_bucket(Bucket=bucket)
    except client.exceptions.ClientError as error:
        if (reply := error.response)["ResponseMetadata"]["HTTPStatusCode"] >= 500:
            raise
    return reply["ResponseMetadata"]["HTTPHeaders"].get("x-amz-bucket-region") or None
