"""The MinIO server that `scripts/check-s3` and `scripts/check-hosts` start."""

import os

import pyarrow.fs


def connect_to_minio():
    """Return a second client, which shares nothing with S3A."""
    return pyarrow.fs.S3FileSystem(
        access_key=os.environ["MINIO_ROOT_USER"],
        secret_key=os.environ["MINIO_ROOT_PASSWORD"],
        endpoint_override=os.environ["LFM_S3_ENDPOINT"],
        scheme="http",
        region="us-east-1",
    )
