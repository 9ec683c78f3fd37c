import { createHash } from 'node:crypto'
import { onTestFinished } from 'vitest'
import { MirrorCounts } from '../../dist/daemon/mirror-counts.js'
import { serveMirror } from '../../dist/mirror/mirror.js'
import { NotServed } from '../../dist/peer/backend/catalog.js'
import { parseListenAddress } from '../../dist/peer/backend/inputs.js'
import { folderOf, sha256 } from '../support/folders.js'
import { startLocalPeer } from '../support/peers.js'
import { scratch } from '../support/scratch.js'
import { ScriptedPeer } from '../support/scripted-peer.js'

export const REPO = 'acme/tiny'
export const COMMIT = 'c0ffee'.padEnd(40, '1')

const notServed = (why) => new NotServed(why, why)

export function gitOid(contents) {
  return createHash('sha1')
    .update(`blob ${Buffer.byteLength(contents)}\0`)
    .update(contents)
    .digest('hex')
}

/**
 * A mirror of one commit, in front of a real peer. Each of `picks` is the paths of one model, which another peer
 * shares. With `script`, those peers are scripted.
 */
export async function startMirror(files, { picks = [Object.keys(files)], script, peerOptions, ...timing } = {}) {
  const [peer, sharer] = await Promise.all([startLocalPeer(peerOptions), script ? undefined : startLocalPeer()])
  const sources = []
  for (const paths of picks) {
    const picked = Object.fromEntries(paths.map((path) => [path, files[path]]))
    sources.push(await (script ? ScriptedPeer.start(picked, script) : sharer.share(folderOf(picked))))
  }
  const listing = Object.entries(files).map(([path, contents]) => ({
    path,
    size: Buffer.byteLength(contents),
    gitOid: gitOid(contents),
    lfsSha256: /\.(bin|safetensors)$/.test(path) ? sha256(contents) : undefined,
  }))
  const held = new Map()
  async function fetchAndKeep(source) {
    const model = await peer.open(source.ticket)
    const dir = scratch()
    const saved = model.save(dir)
    saved.catch(() => {})
    return { model, dir, saved }
  }
  const pulls = {
    isTeamAway: false,
    async lookUp(repo, revision) {
      if (repo !== REPO) throw notServed(this.isTeamAway ? 'team-away' : 'no-repo')
      if (![COMMIT, 'main', 'refs/pr/1'].includes(revision)) throw notServed('no-revision')
      return { repo, commit: COMMIT, files: listing, resolvedAt: 1_700_000_000_000 }
    },
    refs: async () => undefined,
    async admit(_, path) {
      if (!picks.flat().includes(path)) throw notServed('left-out')
    },
    async open(found, path) {
      await this.admit(found, path)
      const source = sources[picks.findIndex((paths) => paths.includes(path))]
      const { model } = await (held.get(source) ?? held.set(source, fetchAndKeep(source)).get(source))
      return { source: 'team', model, path, checked: Promise.resolve(), release() {} }
    },
  }
  const warnings = []
  const log = (level, message, fields) => level === 'warning' && warnings.push(JSON.stringify({ message, ...fields }))
  const daemon = { pulls, policy: { hubPull: false }, mirrorCounts: new MirrorCounts() }
  const options = { peer, folder: scratch(), log, ...timing }
  const server = await serveMirror(parseListenAddress('127.0.0.1:0', 'hub'), daemon, options)
  onTestFinished(async () => {
    server.close()
    await peer.stop()
  })
  const hubUrl = `http://${server.address}`
  const get = (path, init) => fetch(`${hubUrl}${path}`, init)
  const resolve = (path, init) => get(`/${REPO}/resolve/main/${path}`, init)
  return { hubUrl, get, resolve, peer, pulls, listing, sources, held, warnings }
}
