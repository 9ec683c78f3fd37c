import { setTimeout as sleep } from 'node:timers/promises'
import { storedCopies } from '../channel/stored.js'
import { asTensorSwapError, messageOf, TensorSwapError, throwIfAborted } from '../errors.js'
import { nameOf } from '../host/address.js'
import { DEFAULT_LANE_PORT } from '../host/names.js'
import { addon, whyNoAddon } from '../kernels/addon.js'
import { isHubName, parseHubName } from '../origin/hub/name.js'
import type { LocalPeer } from '../peer/peer.js'
import { parseTicket } from '../session/ticket.js'
import { checkDestination } from '../store/fetched/destination.js'
import type { ModelSession } from '../swarm/model-session.js'
import { copyLine } from './control.js'
import type { Run } from './output.js'
import { type PeerFlags, peerOptionsOf } from './peer-flags.js'
import { modelText } from './tickets.js'
import { counted, spelledSize } from './units.js'
import { withPeer } from './with-peer.js'

const DEFAULT_WAIT_MS = 5000
/** Long enough for a lane to be tried in both directions. */
const LANE_WAIT_MS = 6000
const POLL_MS = 25

type Report = (name: string, status: 'ok' | 'warning' | 'failed', detail: string) => void

async function checkMachine(peer: LocalPeer, report: Report, signal: AbortSignal): Promise<void> {
  const { home, lanes, lanePort } = peer.settings
  report(
    'node',
    'ok',
    `${process.version} on ${process.platform} ${process.arch}, up to ${counted(peer.pool.maxThreads, 'worker thread')}`,
  )
  report('addon', addon ? 'ok' : 'warning', addon ? 'loaded' : `not in use: ${whyNoAddon}`)
  report('TLS', 'ok', addon?.TlsEngine ? `OpenSSL ${process.versions.openssl}, called by the addon` : 'node:tls')
  report('instruction sets', 'ok', addon?.instructionSets.join(', ') || "none of the addon's; OpenSSL does the hashing")
  await checkDestination(home.path).then(
    () => report('home', 'ok', home.path),
    (error) => report('home', 'warning', `${messageOf(error)}; tickets and hashes will not outlive a share`),
  )
  await storedCopies(home).then(
    (copies) => {
      for (const copy of copies) report('copies', 'ok', copyLine(copy))
    },
    (error) => report('copies', 'warning', messageOf(error)),
  )
  await peer.start({ signal })
  for (const address of peer.addrs) report('listening', 'ok', address)
  const isMoved = lanePort === undefined && peer.lanePort !== DEFAULT_LANE_PORT
  report(
    'lane port',
    'ok',
    lanes ? `${peer.lanePort}${isMoved ? `, because ${DEFAULT_LANE_PORT} is taken` : ''}` : 'lanes are off',
  )
}

async function checkModel(peer: LocalPeer, text: string, report: Report, signal: AbortSignal): Promise<void> {
  const { root, secret, peers } = parseTicket(text)
  const where = peers.flatMap(({ addresses }) => addresses.map(nameOf)).join(', ')
  if (secret !== undefined) report('ticket', 'ok', `${root} at ${where}`)
  const model = await peer.open(text, { signal })
  const bytes = [...model.files.values()].reduce((sum, { size }) => sum + size, 0)
  report(
    'manifest',
    'ok',
    `${counted(model.files.size, 'file')}, ${counted(model.tensors.size, 'tensor')}, ${spelledSize(bytes)}`,
  )

  const { swarm } = model
  const isSettled = ({ lanes }: ModelSession): boolean => lanes.isSettled
  for (let waited = 0; waited < LANE_WAIT_MS && ![...swarm.neighbours].every(isSettled); waited += POLL_MS) {
    throwIfAborted(signal)
    await sleep(POLL_MS)
  }
  for (const { name, lanes, source } of swarm.neighbours) {
    report(
      'peer',
      'ok',
      `${name}, ${source?.roundTripMs.toFixed(1)} ms away, has ${source?.count} of ${source?.has.length} blocks`,
    )
    if (lanes.count > 0) report('lane', 'ok', 'open')
    else if (peer.settings.lanes)
      report('lane', 'warning', `none (${lanes.failure ?? 'no answer'}); the slower libp2p stream will be used`)
  }
  // Such a node can be asked for one block at a time, so what it lacks shows only in a fetch.
  if (swarm.bitswapPeers.size > 0)
    return report('peer', 'ok', `${counted(swarm.bitswapPeers.size, 'IPFS node')}, over Bitswap`)
  const isOffered = (block: number): boolean => [...swarm.neighbours].some(({ source }) => source?.has[block])
  const lacking = swarm.content?.manifest.files.find(({ blocks }) => !blocks.every(isOffered))
  if (lacking !== undefined)
    throw new TensorSwapError('UNREACHABLE', `no peer that can be reached has all of ${lacking.path}`)
}

/** Downloads nothing. */
async function checkRepo(peer: LocalPeer, text: string, report: Report, signal: AbortSignal): Promise<void> {
  const [{ hubEnvironment }, { commitOf }] = await Promise.all([
    import('../origin/hub/environment.js'),
    import('../origin/hub/repo.js'),
  ])
  const name = parseHubName(text)
  const { entries, isTeamAway } = await peer.catalog.lookUp(name.repo, name.revision, signal)
  const listed = entries.length > 0 ? `the team has commit ${entries[0].commit}` : 'no entry'
  report('catalog', isTeamAway ? 'warning' : 'ok', `${listed}${isTeamAway ? '; some peer could not be asked' : ''}`)
  if (entries.length > 0) return checkModel(peer, peer.catalog.ticketFor(entries[0].root), report, signal)
  const { waitMs: timeoutMs, onWarning } = peer.settings
  const environment = hubEnvironment()
  const commit = await commitOf({ ...name, environment, signal, timeoutMs, onWarning, tries: 1 })
  report('hub', 'ok', `${environment.endpoint} has commit ${commit}`)
}

export async function doctor(model: string | undefined, flags: PeerFlags, run: Run): Promise<void> {
  const report: Report = (name, status, detail) =>
    run.output.result({ event: 'check', name, status, detail }, `${status.padEnd(7)}  ${name.padEnd(16)}  ${detail}`)
  const options = peerOptionsOf(flags)
  await withPeer({ ...options, waitMs: options.waitMs ?? options.timeoutMs ?? DEFAULT_WAIT_MS }, run, async (peer) => {
    await checkMachine(peer, report, run.signal)
    if (model === undefined) return
    try {
      const text = await modelText(model, run.signal)
      await (isHubName(text) ? checkRepo : checkModel)(peer, text, report, run.signal)
    } catch (error) {
      report('model', 'failed', asTensorSwapError(error).code)
      throw error
    }
  })
}
