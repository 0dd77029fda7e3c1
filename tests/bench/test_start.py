import json
import socket
import sys

import pytest

from culet.bench.server_process import reserved_port
from culet.cli.main import main


def test_start_times_two_launches_of_the_server(toy_folder, monkeypatch, tmp_path, capfd):
    monkeypatch.setattr("culet.cli.main.log_to_stderr", lambda: None)
    results = tmp_path / "results.json"
    flags = ["--device", "cpu", "--max-model-len", "64", "--variant", "tiny"]
    assert main(["bench", "engine", str(toy_folder), "--workload", "start", "--json", str(results), *flags]) == 0
    figures = json.loads(results.read_text())["figures"]["tiny"]
    assert figures.keys() == {"start_cold_s", "start_warm_s"} and min(figures.values()) > 0
    assert capfd.readouterr().err.count("Loaded on the CPU in") == 2


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux can hold a port for another process")
def test_the_port_is_held_until_the_server_listens_on_it():
    with reserved_port() as port:
        with socket.socket() as other, pytest.raises(OSError, match="in use"):
            other.bind(("127.0.0.1", port))
        socket.create_server(("127.0.0.1", port)).close()
