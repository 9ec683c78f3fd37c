// Members of a team that list made-up fetches, for tests of the catalog alone.
import { once } from 'node:events'
import { createServer } from 'node:net'
import { CID } from 'multiformats/cid'
import { sha256 } from 'multiformats/hashes/sha2'
import { expect, onTestFinished } from 'vitest'
import { eventually } from '../daemon/start-daemon.js'
import { REPO } from '../origin/stand-in.js'
import { startLocalPeer, teamKey } from '../support/peers.js'

const DAG_CBOR = 0x71
const rootOf = (text) => String(CID.createV1(DAG_CBOR, sha256.digest(Buffer.from(text))))

export const [ROOT, OTHER_ROOT] = [rootOf('provisional'), rootOf('final')]
export const TREE = {
  repo: REPO,
  commit: 'c'.repeat(40),
  refs: ['main'],
  resolvedAt: Date.now(),
  order: Date.now(),
  files: [{ path: 'config.json', size: 2, gitOid: 'a'.repeat(40) }],
}
export const never = new AbortController().signal

/** A team whose daemons have all met. `start` adds a member that names the given ones. */
export async function startCatalogs({ daemons: count = 0 } = {}) {
  const secretFile = teamKey()
  const start = async (named, options, role) => {
    const peer = await startLocalPeer({ secretFile, peers: named.flatMap(({ addrs }) => addrs), ...options }, role)
    const { catalog, host } = peer.parts
    catalog.isLoading = false
    return { peer, catalog, settings: peer.settings, id: host.id, addrs: peer.addrs }
  }
  const daemons = []
  while (daemons.length < count) daemons.push(await start(daemons, {}, { isDaemon: true }))
  await eventually(() => {
    for (const { catalog } of daemons) expect(catalog.team.members).toHaveLength(count - 1)
  })
  return { daemons, start }
}

/** Lists a fetch. `found` gathers the ids of the other fetchers. */
export async function fetchAt({ catalog }, tree = TREE, root = ROOT) {
  const found = new Set()
  return { found, ...(await catalog.listFetch(tree, root, ({ id }) => found.add(id))) }
}

export async function listFinal({ catalog }, tree) {
  const files = tree.files.map((file) => ({ ...file, held: true }))
  return catalog.list(await catalog.sign({ ...tree, root: OTHER_ROOT, files }))
}

/** A port that takes connections and never answers. */
export async function startSilent() {
  const sockets = []
  const server = createServer((socket) => sockets.push(socket.on('error', () => {}))).listen(0, '127.0.0.1')
  await once(server, 'listening')
  onTestFinished(() => {
    server.close()
    for (const socket of sockets) socket.destroy()
  })
  return { addrs: [`127.0.0.1:${server.address().port}`] }
}
