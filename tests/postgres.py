"""A real PostgreSQL cluster on 127.0.0.1, as a context manager."""

import os
import shutil
import socket
import subprocess
import tempfile
from contextlib import contextmanager
from glob import glob
from pathlib import Path

PASSWORD = "s3cr@t/pass word"


def find_bin_directory():
    """Return the directory of PostgreSQL's binaries (not on Debian's PATH), or None."""
    initdb = shutil.which("initdb") or max(glob("/usr/lib/postgresql/*/bin/initdb"), default=None)
    return initdb and Path(initdb).resolve().parent


@contextmanager
def run_postgres():
    """Yield a URL with no password, for the user `shop` and PASSWORD."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    user = "nobody" if os.geteuid() == 0 else None  # the server refuses to run as root
    with tempfile.TemporaryDirectory(prefix="fsengine-postgres-") as directory:
        if user:
            shutil.chown(directory, user)
        Path(directory, "password").write_text(PASSWORD)
        Path(directory, "password").chmod(0o644)

        def run_program(program, *arguments):
            command = [find_bin_directory() / program, "-D", "data", *arguments]
            subprocess.run(command, cwd=directory, user=user, check=True, stdout=subprocess.DEVNULL)

        run_program(
            "initdb", "-U", "shop", "-A", "scram-sha-256", "--pwfile=password", "-N", "-E", "UTF8"
        )
        options = f"-h 127.0.0.1 -p {port} -c unix_socket_directories= -c fsync=off"
        run_program("pg_ctl", "start", "-w", "-l", "log", "-o", options)
        try:
            yield f"postgresql://shop@127.0.0.1:{port}/postgres"
        finally:
            run_program("pg_ctl", "stop", "-m", "immediate")
