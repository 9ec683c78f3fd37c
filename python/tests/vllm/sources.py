"""Where the tests' engines get their weights: a peer, a stand-in for the Hub, and SeaweedFS, all on loopback."""

import json
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from urllib.request import urlopen

from peers import ROOT, command, serving

# Each folder is a commit of org/model, and main is the last. With `wrong`, the last byte of each weight file is wrong.
HUB = """
import { statSync } from 'node:fs'
import { filesIn, startStandInHub } from './test/support/stand-in-hub.js'
const [, mode, ...folders] = process.argv
const isLast = (path, end) => path.endsWith('.safetensors') && end === statSync(`${folders[0]}/${path}`).size
let sent = 0
const hub = await startStandInHub(filesIn(folders[0]), {
  intercept: ({ url }, response) => url === '/sent' && response.end(String(sent)),
  onChunk(bytes, { path, offset, request }) {
    // This is how vLLM itself reads a file's header, with any loader.
    if (request.headers.range !== 'bytes=0-100000') sent += bytes.length
    if (mode === 'wrong' && isLast(path, offset + bytes.length)) bytes[bytes.length - 1] ^= 1
  },
})
const commits = [hub.commit, ...folders.slice(1).map((folder) => hub.addCommit(filesIn(folder)))]
console.log(JSON.stringify({ url: hub.url, commits }))
process.stdin.resume().on('end', () => process.exit())
"""
S3 = """
import { startS3 } from './test/support/s3.js'
const s3 = await startS3()
process.stdin.resume().on('end', () => s3.stop().then(() => process.exit()))
await s3.upload(process.argv[1], process.argv[2])
console.log(JSON.stringify(s3.env))
"""


@contextmanager
def _node(code: str, *args: object) -> Iterator[dict]:
    """Gives the first line that it prints. It ends when its input does."""
    words = ["node", "--input-type=module", "-e", code, *map(str, args)]
    with subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE, cwd=ROOT) as process:
        yield json.loads(process.stdout.readline())


@contextmanager
def hub(*folders: Path, cache: Path, is_wrong: bool = False) -> Iterator[SimpleNamespace]:
    with _node(HUB, "wrong" if is_wrong else "right", *folders) as started:
        env = {"HF_ENDPOINT": started["url"], "HF_HOME": str(cache), "HF_HUB_CACHE": str(cache), "HF_HUB_OFFLINE": "0"}
        yield SimpleNamespace(
            env=env, commits=started["commits"], sent=lambda: int(urlopen(f"{started['url']}/sent").read())
        )


def s3(folder: Path, name: str):
    """Gives the variables that lead to a server with the folder under that name."""
    return _node(S3, folder, name)


@contextmanager
def peer(home: Path) -> Iterator[SimpleNamespace]:
    """A daemon that is not the engines' own. It does not compress, so that what it has sent counts copies."""
    with serving("daemon", "--home", home, "--compress", "off"):
        yield SimpleNamespace(
            add=lambda folder: command("add", folder, "--home", home)["ticket"],
            sent=lambda: command("status", "--home", home)["bytes"]["sent"],
        )


def weight_bytes(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.glob("*.safetensors"))
