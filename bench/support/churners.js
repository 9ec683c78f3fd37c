// What the users of a daemon do to it. Each errand uses models and identities that the daemon has never met.
import assert from 'node:assert/strict'
import { createHash, randomBytes } from 'node:crypto'
import { once } from 'node:events'
import { readFileSync, rmSync } from 'node:fs'
import { createServer } from 'node:http'
import { connect } from 'node:net'
import { join } from 'node:path'
import { createInterface } from 'node:readline'
import { PROTOCOL } from '../../dist/bridge/messages.js'
import { askDaemon } from '../../dist/daemon/control-socket.js'
import { createPeer } from '../../dist/index.js'
import { SECRET_BYTES } from '../../dist/session/secrets.js'
import { encodeTicket, parseTicket } from '../../dist/session/ticket.js'
import { Child } from '../../test/support/child.js'
import { layeredTensors, writeWeights } from '../../test/support/weights.js'
import { MIB } from './bench.js'

const FILE = 'model.safetensors'
const MODEL_BYTES = 4 * MIB
const MODELS_A_ROUND = 4

const digest = (kind, data) => createHash(kind).update(data).digest('hex')

function assertSame(found, wanted) {
  assert.ok(Buffer.from(found).equals(wanted), 'the bytes differ')
}

/** A Hub whose repos each hold one file. `repos` maps their names to its bytes. */
export async function standInHub(bench) {
  const repos = new Map()
  const server = createServer((request, response) => {
    const [, repo, kind] = /^(?:\/api\/models)?\/(.+?)\/(revision|tree|resolve)\//.exec(request.url)
    const bytes = repos.get(repo)
    const [oid, size] = [digest('sha1', repo), bytes.length]
    if (kind === 'resolve') return response.end(bytes)
    const file = { type: 'file', path: FILE, size, oid, lfs: { oid: digest('sha256', bytes), size } }
    response.end(JSON.stringify(kind === 'tree' ? [file] : { id: repo, sha: oid }))
  }).listen(0, '127.0.0.1')
  await once(server, 'listening')
  bench.defer(() => server.close().closeAllConnections())
  return { repos, url: `http://127.0.0.1:${server.address().port}` }
}

/** One round of errands, in the folder `dir`. `daemon` is its `ready` event, and `counts` gains what is done. */
export class Round {
  #peers = []
  #children = []
  #paths = 0

  constructor({ bench, daemon, hub, secretFile, counts, number, dir }) {
    Object.assign(this, { bench, daemon, hub, secretFile, counts, number, dir })
  }

  async run() {
    try {
      const [member, outsider] = await Promise.all([
        this.#peer({ secretFile: this.secretFile, peers: this.daemon.addrs }),
        this.#peer({}),
      ])
      const models = async () => {
        for (let model = 0; model < MODELS_A_ROUND / 2; model++) {
          await this.#shared(member)
          await this.#fetched(outsider, member)
        }
      }
      const rare = [() => this.#killedFetcher(), () => this.#wrongSecret(), () => this.#killedMember()]
      await Promise.all([models(), this.#channel(outsider), this.#mirror(), rare[this.number % rare.length]()])
      await this.#inspect()
    } finally {
      await Promise.all([...this.#peers.map((peer) => peer.stop()), ...this.#children.map((child) => child.kill())])
      rmSync(this.dir, { recursive: true, force: true })
    }
  }

  #count(what) {
    this.counts[what] = (this.counts[what] ?? 0) + 1
  }

  #path() {
    return join(this.dir, `${this.#paths++}`)
  }

  #ask(request) {
    return askDaemon(this.daemon.socket, request, new AbortController().signal)
  }

  #model(bytes = MODEL_BYTES) {
    const path = this.#path()
    writeWeights(join(path, FILE), layeredTensors(bytes, 2), path)
    return { path, bytes: readFileSync(join(path, FILE)) }
  }

  async #peer(options) {
    const quiet = { listen: ['127.0.0.1:0'], lanePort: 0, compress: 'off', onWarning: () => {} }
    const peer = await createPeer({ home: this.#path(), ...quiet, ...options })
    this.#peers.push(peer)
    this.#count('peer identities')
    return peer
  }

  #child(...args) {
    const child = new Child(this.bench.peerCommand([...args, '--home', this.#path()]))
    this.#children.push(child)
    this.#count('peer identities')
    return child
  }

  async #holding(order, use) {
    const held = await this.#ask({ command: 'add', order, newSecret: false })
    await use(held)
    assert.deepEqual(await this.#ask({ command: 'rm', root: held.root }), { paths: [held.path], left: [] })
    this.#count('models added and removed')
  }

  async #get(peer, text, bytes) {
    const [model, out] = [await peer.open(text), this.#path()]
    await model.save(out)
    await model.close()
    assertSame(readFileSync(join(out, FILE)), bytes)
    this.#count('fetches from the daemon')
  }

  #shared(member) {
    const { path, bytes } = this.#model()
    return this.#holding({ kind: 'share', path }, ({ root }) => this.#get(member, root, bytes))
  }

  async #fetched(origin, member) {
    const { path, bytes } = this.#model()
    const share = await origin.share(path)
    await this.#bridge(share.ticket)
    await this.#holding({ kind: 'fetch', model: share.ticket }, async (held) => {
      await share.close()
      assertSame(readFileSync(join(held.path, FILE)), bytes)
      await this.#get(member, held.ticket, bytes)
    })
  }

  /** It speaks as the Python client does, and goes away with the model open. */
  async #bridge(model) {
    const socket = connect(this.daemon.socket)
    const lines = createInterface({ input: socket })[Symbol.asyncIterator]()
    const call = async (message) => {
      socket.write(`${JSON.stringify(message)}\n`)
      for (;;) {
        const reply = JSON.parse((await lines.next()).value)
        assert.notEqual(reply.type, 'error', reply.message)
        if (reply.type === 'ready' || reply.type === 'result') return reply.result
      }
    }
    await call({ command: 'bridge', protocol: PROTOCOL })
    const { handle } = await call({ id: 1, call: 'weights.open', args: { model } })
    assert.equal((await call({ id: 2, call: 'weights.list', args: { handle } })).tensors.length, 8)
    await once(socket.end(), 'close')
    this.#count('bridge clients')
  }

  async #channel(follower) {
    let following
    for (let step = 0; step < 2; step++) {
      const { path, bytes } = this.#model()
      const { ticket, version } = await this.#ask({ command: 'publish', name: 'policy', path })
      following ??= follower.follow(ticket, { dir: this.#path() })
      const { value } = await following.next()
      assert.equal(value.version, version)
      assertSame(readFileSync(join(value.path, FILE)), bytes)
      this.#count('versions published and followed')
    }
    await following.close()
  }

  async #mirror() {
    const [repo, { bytes }] = [`churn/model-${this.number}`, this.#model()]
    const get = (name, headers) => fetch(`http://${this.daemon.hub}/${name}/resolve/main/${FILE}`, { headers })
    this.hub.repos.set(repo, bytes)
    await this.#holding({ kind: 'hub', name: `hf://${repo}` }, async () => {
      assertSame(await (await get(repo)).arrayBuffer(), bytes)
      assertSame(await (await get(repo, { range: `bytes=${MIB}-` })).arrayBuffer(), bytes.subarray(MIB))
      await (await get(repo)).body.cancel()
      this.#count('repos read through the mirror')
    })
    this.hub.repos.delete(repo)
  }

  #killedFetcher() {
    return this.#holding({ kind: 'share', path: this.#model(4 * MODEL_BYTES).path }, async ({ ticket }) => {
      const child = this.#child('get', ticket, '-o', this.#path(), '--max-download', '2MiB')
      await child.event('progress', ({ doneBytes }) => doneBytes > MIB)
      assert.equal((await child.kill()).status, 'SIGKILL')
      this.#count('fetchers killed in mid-transfer')
    })
  }

  #wrongSecret() {
    return this.#holding({ kind: 'share', path: this.#model().path }, async ({ ticket }) => {
      const wrong = encodeTicket({ ...parseTicket(ticket), secret: randomBytes(SECRET_BYTES) })
      await assert.rejects((await this.#peer({})).open(wrong), { code: 'REFUSED' })
      this.#count('wrong secrets refused')
    })
  }

  async #killedMember() {
    const team = ['--secret-file', this.secretFile, '--peer', this.daemon.addrs[0]]
    const { peerId, socket } = await this.#child('daemon', '--socket', this.#path(), ...team).event('ready')
    const { path, bytes } = this.#model()
    await this.#holding({ kind: 'share', path }, async ({ root }) => {
      const request = { command: 'add', order: { kind: 'fetch', model: root }, newSecret: false }
      const held = await askDaemon(socket, request, new AbortController().signal)
      assertSame(readFileSync(join(held.path, FILE)), bytes)
      assert.ok((await this.#ask({ command: 'peers' })).peers.some(({ id }) => id === peerId))
    })
    this.#count('team daemons that joined and were killed')
  }

  async #inspect() {
    const { models, channels } = await this.#ask({ command: 'status' })
    assert.deepEqual([models, channels.length], [[], 1])
    assert.ok((await this.#ask({ command: 'peers' })).hasTeam)
    assert.match(await (await fetch(`http://${this.daemon.http}/metrics`)).text(), /^tensorswap_/m)
    assert.equal(await (await fetch(`http://${this.daemon.http}/readyz`)).text(), 'ready\n')
  }
}
