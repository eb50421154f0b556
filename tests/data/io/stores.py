"""An S3 store on 127.0.0.1, with each library's options for it."""

import subprocess
import sys
from contextlib import contextmanager
from uuid import uuid4

import fsspec
import pytest

KEY, SECRET, REGION = "dummy-key", "dummy-s3cr3t/of+the=store", "us-east-1"
# No client may ask a metadata service for credentials or a region.
NO_LOOKUPS = {"AWS_EC2_METADATA_DISABLED": "true", "AWS_REGION": REGION, "AWS_DEFAULT_REGION": REGION}
# In a process of its own, since deltalake makes some requests without releasing the GIL.
_SERVER = """
import sys
from moto.server import ThreadedMotoServer
(server := ThreadedMotoServer("127.0.0.1", 0, verbose=False)).start()
print(server.get_host_and_port()[1], flush=True)
sys.stdin.read()
"""


class Store:
    def __init__(self, endpoint):
        self.options = {"key": KEY, "secret": SECRET, "endpoint_url": endpoint}
        self.delta_options = {
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_ENDPOINT_URL": endpoint,
            "AWS_REGION": REGION,
            "AWS_ALLOW_HTTP": "true",
        }
        self.iceberg_properties = {
            "s3.access-key-id": KEY,
            "s3.secret-access-key": SECRET,
            "s3.endpoint": endpoint,
            "s3.region": REGION,  # Without it, PyIceberg asks AWS.
        }
        self.fs = fsspec.filesystem("s3", **self.options)

    def folder(self):
        self.fs.mkdir(bucket := f"b{uuid4().hex}")
        return f"s3://{bucket}/rows"


@contextmanager
def s3_store():
    s3fs = pytest.importorskip("s3fs")
    pytest.importorskip("moto")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with pytest.MonkeyPatch.context() as patch:
        for name, value in NO_LOOKUPS.items():
            patch.setenv(name, value)
        with subprocess.Popen([sys.executable, "-c", _SERVER], **pipes) as server:
            try:
                endpoint = f"http://127.0.0.1:{int(server.stdout.readline())}"
                # A client that lost its options must fail here, and not go to AWS.
                patch.setenv("AWS_ENDPOINT_URL", endpoint)
                yield Store(endpoint)
            finally:
                s3fs.S3FileSystem.clear_instance_cache()
                server.kill()
