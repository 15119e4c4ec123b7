from support.buckets import bucket, s3_process  # noqa: F401
