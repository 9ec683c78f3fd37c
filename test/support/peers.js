import { randomBytes } from 'node:crypto'
import { join } from 'node:path'
import { onTestFinished } from 'vitest'
import { createPeer } from '../../dist/index.js'
import { LocalPeer } from '../../dist/peer/peer.js'
import { Child, TENSORSWAP } from './child.js'
import { folderOf } from './folders.js'
import { scratch } from './scratch.js'

/** A peer on loopback that stops with the test. Its `warnings` are collected. */
export async function startPeer(options = {}) {
  const warnings = []
  const onWarning = (message) => warnings.push(message)
  const peer = await createPeer({ home: scratch(), listen: ['127.0.0.1:0'], lanePort: 0, onWarning, ...options })
  onTestFinished(() => peer.stop())
  return Object.assign(peer, { warnings })
}

/** The same, with the internals in reach. `role` is what `LocalPeer.start` takes. */
export async function startLocalPeer(options = {}, role = {}) {
  const peer = new LocalPeer({ home: scratch(), listen: ['127.0.0.1:0'], lanePort: 0, onWarning: () => {}, ...options })
  onTestFinished(() => peer.stop())
  await peer.start(role)
  return peer
}

export function teamKey() {
  return join(folderOf({ key: `tskey1${randomBytes(32).toString('hex')}\n` }), 'key')
}

/** One peer that shares the files, and another that has opened them. */
export async function openShared(files, { peer: peerOptions, open } = {}) {
  const source = folderOf(files)
  const [sharer, peer] = await Promise.all([startPeer(), startPeer(peerOptions)])
  const share = await sharer.share(source)
  return { source, sharer, share, peer, model: await peer.open(share.ticket, open) }
}

/** Runs the command line, on loopback unless told otherwise, and kills it with the test. */
export function cli(args, { prefix = [], env, ...options } = {}) {
  const defaults = { TENSORSWAP_HOME: scratch(), TENSORSWAP_LISTEN: '127.0.0.1:0', TENSORSWAP_LANE_PORT: '0' }
  const child = new Child([...prefix, ...TENSORSWAP, ...args], { env: { ...defaults, ...env }, ...options })
  onTestFinished(() => child.kill())
  return child
}

export async function cliShare(path, flags = [], options = {}) {
  const child = cli(['share', path, '--json', ...flags], options)
  return { child, ...(await child.event('sharing')) }
}

/** Resolves to the `done` event. */
export async function cliGet(ticket, dir, flags = [], options = {}) {
  const child = await cli(['get', ticket, '-o', dir, '--json', ...flags], options).succeeded()
  return { ...(await child.event('done')), stderr: child.stderr }
}

export async function collect(iterable) {
  const items = []
  for await (const item of iterable) items.push(item)
  return items
}
