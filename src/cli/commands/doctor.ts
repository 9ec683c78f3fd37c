import type { Command } from 'commander'
import { asTensorSwapError, messageOf, TensorSwapError } from '../../errors.js'
import { addon, whyNoAddon } from '../../kernels/addon.js'
import { describeHashing } from '../../kernels/sha256.js'
import type { Backend } from '../../peer/backend/backend.js'
import { checkDestination, homeCopies } from '../../peer/backend/disk.js'
import { describeTicket, describeVersion, isOriginName, isS3Name, parseOriginName } from '../../peer/backend/inputs.js'
import { MODEL, type OriginFlags, warnOfOriginFlags, withRefresh } from '../model-flags.js'
import type { Run } from '../output.js'
import { type PeerFlags, peerOptionsOf, withPeerFlags } from '../peer-flags.js'
import { modelText } from '../tickets.js'
import { counted, spelledSize } from '../units.js'
import { withPeer } from '../with-peer.js'
import { copyLine } from './status.js'

const DEFAULT_WAIT_MS = 5000

type ReportCheck = (name: string, status: 'ok' | 'warning' | 'failed', detail: string) => void

async function checkMachine(peer: Backend, report: ReportCheck, signal: AbortSignal): Promise<void> {
  const { home, lanes } = peer.settings
  const threads = counted(peer.pool.maxThreads, 'worker thread')
  report('node', 'ok', `${process.version} on ${process.platform} ${process.arch}, up to ${threads}`)
  report('addon', addon ? 'ok' : 'warning', addon ? 'loaded' : `not in use: ${whyNoAddon}`)
  report('TLS', 'ok', addon?.Lane ? `OpenSSL ${process.versions.openssl}, called by the addon` : 'node:tls')
  report('instruction sets', 'ok', addon?.instructionSets.join(', ') || "none of the addon's")
  report('SHA-256', 'ok', describeHashing(peer.pool.maxThreads))
  await checkDestination(home.path).then(
    () => report('home', 'ok', home.path),
    (error) => report('home', 'warning', `${messageOf(error)}; tickets and hashes will not outlive a share`),
  )
  await homeCopies(home).then(
    (copies) => {
      for (const copy of copies) report('copies', 'ok', copyLine(copy))
    },
    (error) => report('copies', 'warning', messageOf(error)),
  )
  await peer.start({ signal })
  for (const address of peer.addrs) report('listening', 'ok', address)
  const why = peer.takenLanePort === undefined ? '' : `, because ${peer.takenLanePort} is taken`
  report('lane port', 'ok', lanes ? `${peer.lanePort}${why}` : 'lanes are off')
}

async function checkModel(peer: Backend, text: string, report: ReportCheck, signal: AbortSignal): Promise<void> {
  const { root, addresses } = describeTicket(text)
  if (addresses !== undefined) report('ticket', 'ok', `${root} at ${addresses.join(', ')}`)
  const model = await peer.open(text, { signal })
  const bytes = [...model.files.values()].reduce((sum, { size }) => sum + size, 0)
  const counts = `${counted(model.files.size, 'file')}, ${counted(model.tensors.size, 'tensor')}`
  report('manifest', 'ok', `${counts}, ${spelledSize(bytes)}`)

  const { peers, bitswapPeers, incompletePath } = await peer.sourcesOf(model, signal)
  for (const { name, roundTripMs, heldBlocks, totalBlocks, laneProblem } of peers) {
    report('peer', 'ok', `${name}, ${roundTripMs.toFixed(1)} ms away, has ${heldBlocks} of ${totalBlocks} blocks`)
    if (laneProblem === undefined) report('lane', 'ok', 'open')
    else if (peer.settings.lanes)
      report('lane', 'warning', `none (${laneProblem}); the slower libp2p stream will be used`)
  }
  // An IPFS node can be asked for one block at a time, so what it lacks shows only in a fetch.
  if (bitswapPeers > 0) return report('peer', 'ok', `${counted(bitswapPeers, 'IPFS node')}, over Bitswap`)
  if (incompletePath !== undefined)
    throw new TensorSwapError('UNREACHABLE', `no peer that can be reached has all of ${incompletePath}`)
}

/** Finds the repo in the team or at its origin, and downloads none of its files. */
async function checkRepo(
  peer: Backend,
  text: string,
  refresh: boolean,
  report: ReportCheck,
  signal: AbortSignal,
): Promise<void> {
  const name = parseOriginName(text)
  const [origin, version] = isS3Name(text) ? ['s3', 'version'] : ['hub', 'commit']
  const { entries, isTeamAway, pinned, isTeamOnly } = await peer.repos.lookUp(name.repo, name.revision, signal)
  const listed = entries.length > 0 ? `the team has ${version} ${entries[0].commit}` : 'no entry'
  report('catalog', isTeamAway ? 'warning' : 'ok', `${listed}${isTeamAway ? '; some peer could not be asked' : ''}`)
  if (pinned !== undefined)
    report('pin', isTeamOnly && entries.length === 0 ? 'warning' : 'ok', `the team has the name mean commit ${pinned}`)
  let entry = entries.at(0)
  if (!isTeamOnly && (entry === undefined || refresh)) {
    const { endpoint, commit } = await peer.repos.askHub(pinned ? `hf://${name.repo}@${pinned}` : text, signal)
    report(origin, 'ok', `${endpoint} has ${version} ${commit}`)
    entry = entries.find((each) => each.commit === commit)
  }
  if (entry !== undefined) await checkModel(peer, peer.repos.ticketFor(entry.root), report, signal)
}

async function doctor(model: string | undefined, flags: PeerFlags & OriginFlags, run: Run): Promise<void> {
  const report: ReportCheck = (name, status, detail) =>
    run.output.result({ event: 'check', name, status, detail }, `${status.padEnd(7)}  ${name.padEnd(16)}  ${detail}`)
  const options = peerOptionsOf(flags)
  await withPeer({ ...options, waitMs: options.waitMs ?? options.timeoutMs ?? DEFAULT_WAIT_MS }, run, async (peer) => {
    await checkMachine(peer, report, run.signal)
    if (model === undefined) return
    try {
      const text = await modelText(model, run.signal)
      if (isOriginName(text)) return await checkRepo(peer, text, flags.refresh ?? false, report, run.signal)
      warnOfOriginFlags(flags, run.output)
      const version = describeVersion(text) && (await peer.channels.resolve(text, run.signal))
      if (version !== undefined) report('channel', 'ok', `version ${version.number}, signed by the publisher`)
      await checkModel(peer, version?.ticket ?? text, report, run.signal)
    } catch (error) {
      report('model', 'failed', asTensorSwapError(error).code)
      throw error
    }
  })
}

export function define(command: Command, run: Run): void {
  withPeerFlags(withRefresh(command.argument('[model]', MODEL))).action((model, flags) => doctor(model, flags, run))
}
