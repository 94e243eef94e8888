"""An S3 server on loopback: SeaweedFS, with explicit keys and without telemetry."""

import json
import subprocess
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import s3fs

from tests.support import ROOT, find_free_port, wait_for_port

ACCESS_KEY = "TESTACCESSKEY"
SECRET_KEY = "test-secret-key"
BUCKET = "bucket"
STARTUP_TIMEOUT_SECONDS = 120
SERVICES = ("master", "volume", "filer", "s3")


class S3Server:
    def __init__(self, directory):
        self.directory = directory
        self.ports = {
            f"{service}.{name}": find_free_port()
            for service in SERVICES
            for name in ("port", "port.grpc")
        }
        endpoint = f"http://127.0.0.1:{self.ports['s3.port']}"
        self.environment = {
            "AWS_ACCESS_KEY_ID": ACCESS_KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET_KEY,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_ENDPOINT_URL": endpoint,
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        self.filesystem = s3fs.S3FileSystem(
            key=ACCESS_KEY, secret=SECRET_KEY, endpoint_url=endpoint, use_listings_cache=False
        )
        credentials = [{"accessKey": ACCESS_KEY, "secretKey": SECRET_KEY}]
        identity = {"name": "test", "credentials": credentials, "actions": ["Admin"]}
        (directory / "s3.json").write_text(json.dumps({"identities": [identity]}))

    def start(self):
        flags = {
            "dir": self.directory,
            "ip": "127.0.0.1",
            "ip.bind": "127.0.0.1",
            "s3.ip.bind": "127.0.0.1",
            "master.telemetry": "false",
            "master.volumeSizeLimitMB": 256,
            "master.raftHashicorp": "true",  # It elects itself sooner than the default.
            "master.electionTimeout": "1s",
            "volume.max": 16,
            "volume.minFreeSpace": "1MiB",
            "s3": "true",
            "s3.config": self.directory / "s3.json",
            "s3.port.iceberg": 0,
            **self.ports,
        }
        command = [ROOT / ".venv-s3/bin/weed", "server"]
        command += [f"-{name}={value}" for name, value in flags.items()]
        with (self.directory / "server.log").open("a") as log_file:
            self.process = subprocess.Popen(
                command, cwd=self.directory, stdout=log_file, stderr=log_file
            )
        wait_for_port(self.ports["s3.port"], self.process)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def create_bucket(self):
        """Create `BUCKET`, and wait until the volume server accepts its objects."""
        deadline = time.monotonic() + STARTUP_TIMEOUT_SECONDS
        while True:
            try:
                self.filesystem.makedirs(BUCKET, exist_ok=True)
                self.filesystem.pipe(f"{BUCKET}/ready", b"ready")
                return
            except OSError:
                if time.monotonic() > deadline:
                    raise
                time.sleep(0.2)

    def upload_directory(self, directory, prefix):
        """Upload the files under `directory`, and return the URL of their `prefix`."""
        paths = [path for path in Path(directory).rglob("*") if path.is_file()]
        keys = [f"{BUCKET}/{prefix}/{path.relative_to(directory).as_posix()}" for path in paths]
        contents = {key: path.read_bytes() for key, path in zip(keys, paths, strict=True)}
        self.filesystem.pipe(contents, batch_size=8)
        return f"s3://{BUCKET}/{prefix}"


@contextmanager
def start_s3_server():
    with tempfile.TemporaryDirectory() as directory:
        server = S3Server(Path(directory))
        try:
            server.start()
            server.create_bucket()
            yield server
        finally:
            server.kill()
