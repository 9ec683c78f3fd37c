"""A worker whose group is coordinated by a real etcd that asks for client certificates."""

import shutil
import socket
import subprocess

import torch
from group_support import LOOPBACK, ROOT, Processes, failure

import tensorswap.torch as ts

ETCD = shutil.which(ROOT / ".tools/debian/usr/bin/etcd") or "etcd"
NEW_CERTIFICATE = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes"


def free_ports():
    with socket.create_server(("127.0.0.1", 0)) as one, socket.create_server(("127.0.0.1", 0)) as other:
        return one.getsockname()[1], other.getsockname()[1]


def test_joins_with_a_client_certificate(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    signed = "-CA ca.pem -CAkey ca.key -addext subjectAltName=IP:127.0.0.1"
    for name, flags in {"ca": "", "etcd": signed, "worker": signed}.items():
        line = f"openssl {NEW_CERTIFICATE} -subj /CN={name} -keyout {name}.key -out {name}.pem {flags}"
        subprocess.run(line.split(), check=True, capture_output=True)
    port, peer_port = free_ports()
    url = f"https://127.0.0.1:{port}"
    urls = f"--listen-client-urls {url} --advertise-client-urls {url} --listen-peer-urls http://127.0.0.1:{peer_port}"
    tls = "--cert-file etcd.pem --key-file etcd.key --trusted-ca-file ca.pem --client-cert-auth"
    command = [ETCD, *f"{urls} {tls} --heartbeat-interval 20".split()]
    with Processes() as processes:
        etcd = processes.enter_context(subprocess.Popen([*command, "--election-timeout=200"], stderr=subprocess.PIPE))
        processes.callback(etcd.kill)
        assert any(b"serving client" in line for line in etcd.stderr)
        monkeypatch.setenv("TENSORSWAP_ETCD_CA", "ca.pem")
        ticket = processes.group(
            "--etcd", url, "--min-workers", 1, "--etcd-cert", "worker.pem", "--etcd-key", "worker.key"
        )
        assert "give --etcd-key too" in str(failure(ts.join, ticket, etcd_cert="worker.pem", **LOOPBACK))
        monkeypatch.setenv("HOME", str(tmp_path))
        with ts.join(ticket, etcd_cert=tmp_path / "worker.pem", etcd_key="~/worker.key", **LOOPBACK) as group:
            assert group.all_reduce(torch.ones(2)).round == 1
