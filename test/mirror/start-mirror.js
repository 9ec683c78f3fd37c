import { createHash } from 'node:crypto'
import { onTestFinished } from 'vitest'
import { serveMirror } from '../../dist/mirror/mirror.js'
import { parseListenAddress } from '../../dist/peer/backend/inputs.js'
import { folderOf, sha256 } from '../support/folders.js'
import { startLocalPeer } from '../support/peers.js'
import { scratch } from '../support/scratch.js'
import { ScriptedPeer } from '../support/scripted-peer.js'

export const REPO = 'acme/tiny'
export const COMMIT = 'c0ffee'.padEnd(40, '1')

export function gitOid(contents) {
  return createHash('sha1')
    .update(`blob ${Buffer.byteLength(contents)}\0`)
    .update(contents)
    .digest('hex')
}

/**
 * A mirror of one commit, in front of a real peer. Each of `picks` is the paths of one entry, which another peer
 * shares. With `script`, those peers are scripted.
 */
export async function startMirror(files, { picks = [Object.keys(files)], script, peerOptions, patienceMs } = {}) {
  const [peer, sharer] = await Promise.all([startLocalPeer(peerOptions), script ? undefined : startLocalPeer()])
  const sources = []
  for (const paths of picks) {
    const picked = Object.fromEntries(paths.map((path) => [path, files[path]]))
    sources.push(await (script ? ScriptedPeer.start(picked, script) : sharer.share(folderOf(picked))))
  }
  const entries = picks.map((paths, index) => ({
    repo: REPO,
    commit: COMMIT,
    refs: ['main', 'refs/pr/1'],
    resolvedAt: 1_700_000_000_000,
    root: `${sources[index].root}`,
    files: Object.entries(files).map(([path, contents]) => ({
      path,
      size: Buffer.byteLength(contents),
      gitOid: gitOid(contents),
      lfsSha256: /\.(bin|safetensors)$/.test(path) ? sha256(contents) : undefined,
      held: paths.includes(path),
    })),
  }))
  const held = new Map()
  async function fetchAndKeep(entry) {
    const model = await peer.open(sources[entries.indexOf(entry)].ticket)
    const dir = scratch()
    const saved = model.save(dir)
    saved.catch(() => {})
    return { model, dir, saved }
  }
  const team = {
    isTeamAway: false,
    async lookUp(repo, revision) {
      const isFound = repo === REPO && [COMMIT, ...entries[0].refs].includes(revision)
      return { entries: isFound ? entries : [], isRepoKnown: repo === REPO, isTeamAway: this.isTeamAway }
    },
    hold: (entry) => held.get(entry) ?? held.set(entry, fetchAndKeep(entry)).get(entry),
  }
  const warnings = []
  const onWarning = (message) => warnings.push(message)
  const options = { peer: { repos: team, writeRange: peer.writeRange.bind(peer) }, onWarning, patienceMs }
  const server = await serveMirror(parseListenAddress('127.0.0.1:0', 'hub'), team, options)
  onTestFinished(async () => {
    server.close()
    await peer.stop()
  })
  const hubUrl = `http://${server.address}`
  const get = (path, init) => fetch(`${hubUrl}${path}`, init)
  const resolve = (path, init) => get(`/${REPO}/resolve/main/${path}`, init)
  return { hubUrl, get, resolve, peer, team, entries, sources, held, warnings }
}
