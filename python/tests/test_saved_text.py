from pathlib import Path

import pytest
from peers import serving

from tensorswap._connect import connect, socket_path
from tensorswap._model import Model


def test_reads_a_ticket_file_by_its_byte_order_mark(tmp_path: Path) -> None:
    (tmp_path / "model").mkdir()
    (tmp_path / "model" / "small").write_text("hello")
    with serving("share", tmp_path / "model") as share, connect() as bridge:
        for encoding in ("utf-8", "utf-16-le", "utf-16-be"):
            (tmp_path / "ticket").write_bytes(f"\ufeff{share['ticket']}\r\n".encode(encoding))
            assert Model(bridge, f"@{tmp_path}/ticket").read_file("small") == b"hello"


@pytest.mark.parametrize("value", ["/a b\r", '"/a b"', " '/a b'\r\n"])
def test_finds_the_socket_that_an_env_file_names(monkeypatch: pytest.MonkeyPatch, value: str) -> None:
    monkeypatch.setenv("TENSORSWAP_SOCKET", value)
    assert socket_path(None, None) == "/a b"
