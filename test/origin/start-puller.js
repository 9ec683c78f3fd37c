import { createHash } from 'node:crypto'
import { lstatSync, readdirSync } from 'node:fs'
import { join } from 'node:path'
import { expect, onTestFinished } from 'vitest'
import { Daemon } from '../../dist/daemon/daemon.js'
import { DEFAULT_POLICY } from '../../dist/daemon/policy.js'
import { eventually } from '../daemon/start-daemon.js'
import { startLocalPeer } from '../support/peers.js'
import { scratch } from '../support/scratch.js'
import { NAME, REPO } from './stand-in.js'

export const digestOf = (bytes) => createHash('sha256').update(bytes).digest('hex')

/** The size of all the files under a folder. */
export function bytesUnder(dir) {
  const all = readdirSync(dir, { recursive: true }).map((path) => lstatSync(join(dir, path)))
  return all.reduce((sum, stats) => sum + (stats.isFile() ? stats.size : 0), 0)
}

/** A daemon in this process, with `--hub-pull`. `get` reads a file as its mirror would, and gives the file's digest. */
export async function startPuller({ policy, folder = scratch(), ...options } = {}) {
  const warnings = []
  const peer = await startLocalPeer({ ...options, onWarning: (text) => warnings.push(text) }, { isDaemon: true })
  const log = (level, text) => level === 'warning' && warnings.push(text)
  const daemon = new Daemon(peer, folder, log, { ...DEFAULT_POLICY, hubPull: true, ...policy })
  onTestFinished(() => daemon.stop())
  await daemon.restore()
  if (options.peers) await eventually(() => expect(peer.parts.catalog.team.members).not.toHaveLength(0))
  const signal = () => new AbortController().signal
  const lookUp = (repo = REPO, revision = 'main') => daemon.pulls.lookUp(repo, revision, signal())
  async function open(path, ...name) {
    const opened = await daemon.pulls.open(await lookUp(...name), path, signal())
    const read = async () => {
      const hash = createHash('sha256')
      const { size } = opened.model.files.get(opened.path)
      if (size > 0) for await (const { data } of opened.model.range(opened.path, 0, size)) hash.update(data)
      await opened.checked
      return hash.digest('hex')
    }
    return { ...opened, read: () => read().finally(opened.release) }
  }
  const pulled = () => daemon.status().models.filter(({ isPulled }) => isPulled)
  return {
    ...{ peer, daemon, folder, warnings, lookUp, open, pulled },
    get: async (...file) => (await open(...file)).read(),
    settled: () => eventually(() => expect(pulled().filter(({ state }) => state !== 'held')).toEqual([])),
    add: (more) => daemon.add({ kind: 'hub', name: NAME, ...more }, false, () => {}),
    stop: () => daemon.stop().then(() => peer.stop()),
  }
}
