from pathlib import Path

import pytest

from tensorswap._connect import socket_path
from tensorswap._saved_text import ticket_text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
def test_reads_a_ticket_file_by_its_byte_order_mark(tmp_path: Path, encoding: str) -> None:
    (tmp_path / "ticket").write_bytes("\ufefftswap1abc\r\n".encode(encoding))
    assert ticket_text(f"@{tmp_path}/ticket") == "tswap1abc\r\n"


@pytest.mark.parametrize("value", ["/a b\r", '"/a b"', " '/a b'\r\n"])
def test_finds_the_socket_that_an_env_file_names(monkeypatch: pytest.MonkeyPatch, value: str) -> None:
    monkeypatch.setenv("TENSORSWAP_SOCKET", value)
    assert socket_path(None, None) == "/a b"
