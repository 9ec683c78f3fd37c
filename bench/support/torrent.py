"""One libtorrent peer, which contacts nobody but the peers that it is given.

torrent.py make FILE TORRENT PIECE_BYTES
torrent.py seed TORRENT FOLDER ADDRESS
torrent.py get TORRENT FOLDER ADDRESS PEER...

A peer prints a JSON line once it has everything on disk, and serves until it is ended.
"""

import json
import os
import sys
import time
from pathlib import Path

import libtorrent as lt

PORT = 6881
POLL_SECONDS = 0.02
REDIAL_SECONDS = 0.5
NO_PROGRESS_SECONDS = 60


def make(file: Path, torrent: Path, piece_bytes: int) -> None:
    files = lt.file_storage()
    lt.add_files(files, str(file))
    creator = lt.create_torrent(files, piece_bytes, lt.create_torrent.v1_only)
    lt.set_piece_hashes(creator, str(file.parent))
    torrent.write_bytes(lt.bencode(creator.generate()))


def start_session(address: str) -> lt.session:
    return lt.session(
        {
            **lt.high_performance_seed(),
            "listen_interfaces": f"{address}:{PORT}",
            "enable_incoming_utp": False,
            "enable_outgoing_utp": False,
            "enable_dht": False,
            "dht_bootstrap_nodes": "",
            "enable_lsd": False,
            "enable_upnp": False,
            "enable_natpmp": False,
            # A peer that was not yet listening is otherwise left alone for a minute.
            "min_reconnect_time": 1,
            "max_failcount": 30,
        }
    )


def complete(handle: lt.torrent_handle, peers: list[str]) -> None:
    done_bytes, progressed_at, dialled_at = 0, time.monotonic(), 0.0
    while not (status := handle.status()).is_seeding:
        now = time.monotonic()
        if status.total_done > done_bytes:
            done_bytes, progressed_at = status.total_done, now
        if now - progressed_at > NO_PROGRESS_SECONDS:
            sys.exit(f"libtorrent got nothing for {NO_PROGRESS_SECONDS} s from {peers}")
        if status.num_peers < len(peers) and now - dialled_at > REDIAL_SECONDS:
            dialled_at = now
            for peer in peers:
                handle.connect_peer((peer, PORT))
        time.sleep(POLL_SECONDS)


def serve(torrent: str, folder: str, address: str, *peers: str, is_seed: bool) -> None:
    session = start_session(address)
    params = lt.add_torrent_params()
    params.ti = lt.torrent_info(torrent)
    params.save_path = folder
    params.flags = lt.torrent_flags.seed_mode if is_seed else 0
    complete(session.add_torrent(params), list(peers))
    with Path(folder, params.ti.name()).open("rb") as file:
        os.fsync(file.fileno())
    print(json.dumps({"event": "done"}), flush=True)
    while True:
        time.sleep(NO_PROGRESS_SECONDS)


match sys.argv[1:]:
    case ["make", source, target, piece_bytes]:
        make(Path(source), Path(target), int(piece_bytes))
    case ["seed" | "get" as role, *rest] if len(rest) >= 3:
        serve(*rest, is_seed=role == "seed")
    case _:
        sys.exit(__doc__)
