import { setTimeout as sleep } from 'node:timers/promises'
import type { Command } from 'commander'
import type { FileFilter, SaveOptions, SaveResult } from '../../index.js'
import type { Backend } from '../../peer/backend/backend.js'
import { checkSaveDestination, storedManifest } from '../../peer/backend/disk.js'
import { parseModel } from '../../peer/backend/inputs.js'
import { MODEL, withFilter, withPick } from '../model-flags.js'
import type { Run } from '../output.js'
import { type PeerFlags, peerOptionsOf, withPeerFlags } from '../peer-flags.js'
import { modelText } from '../tickets.js'
import { badUsage, parseLayers, parseTime, spelledCost, spelledSize, spelledTime } from '../units.js'
import { withPeer } from '../with-peer.js'

const TELL_OF_LINGER_MS = 1000
const TRANSPORTS = { lane: 'lanes', stream: 'the libp2p stream', bitswap: 'Bitswap' }

interface GetFlags extends PeerFlags, FileFilter {
  output: string
  tensors?: string[]
  layers?: string
  base?: string
  overwrite?: boolean
  seedFor?: string
}

/** Starts the peer and fetches. `seconds` includes the start and the manifest. */
export async function fetchInto(
  dir: string,
  text: string,
  wanted: FileFilter & Pick<SaveOptions, 'tensors' | 'layers' | 'base' | 'overwrite'>,
  peer: Backend,
  { output, signal }: Run,
): Promise<SaveResult> {
  const { include, exclude, tensors, layers, base, overwrite } = wanted
  const startedAt = performance.now()
  const named = parseModel(text)
  await checkSaveDestination(dir)
  // With a manifest from an earlier run, a folder that is whole needs no peer. A damaged one is simply fetched again.
  const stored = 'root' in named ? storedManifest(dir, named.root).catch(() => undefined) : undefined
  const [known] = await Promise.all([stored, peer.start({ signal })])
  const meter = output.meter('fetching', () => peer.stats().sessions)
  const open = { include, exclude, signal }
  const opening = 'root' in named ? peer.openFiles(text, open, known) : peer.openRepo(text, open, meter.update)
  opening.catch(meter.stop)
  const model = await opening
  const result = await model
    .save(dir, { tensors, layers, base, overwrite, signal, onProgress: meter.update })
    .finally(meter.stop)
  return { ...result, seconds: (performance.now() - startedAt) / 1000 }
}

/** Waits, unless interrupted first. The fetch is done by now, so an interruption is no failure. */
function pause(ms: number, signal: AbortSignal): Promise<void> {
  return sleep(ms, undefined, { signal }).catch(() => {})
}

/** Stays, for the timeout at most, while another peer has no other source. */
async function linger(peer: Backend, { output, signal }: Run): Promise<void> {
  const { timeoutMs } = peer.settings
  const released = peer.askToLeave()
  const notice = `staying for up to ${spelledTime(timeoutMs / 1000)}, because another peer has no other source`
  const timer = setTimeout(() => output.note(notice), TELL_OF_LINGER_MS)
  await Promise.race([released, pause(timeoutMs, signal)])
  clearTimeout(timer)
}

export function summaryOf(result: SaveResult): string {
  const { bytes, wireBytes, reusedBytes, seconds, transport, crossZoneBytes, egressCost } = result
  const fetched = `${spelledSize(wireBytes)} fetched over ${TRANSPORTS[transport]}`
  const cost = egressCost > 0 ? `, at a cost of ${spelledCost(egressCost)}` : ''
  const parts = [
    ...(wireBytes > 0 ? [`${fetched} at ${spelledSize(wireBytes / seconds)}/s`] : []),
    ...(reusedBytes > 0 ? [`${spelledSize(reusedBytes)} found on this machine`] : []),
    ...(crossZoneBytes > 0 ? [`${spelledSize(crossZoneBytes)} from other zones${cost}`] : []),
  ]
  return [`${spelledSize(bytes)} verified and synced in ${spelledTime(seconds)}`, ...parts].join('; ')
}

async function get(model: string, flags: GetFlags, run: Run): Promise<void> {
  if (flags.output === '') throw badUsage('-o needs a folder, and got an empty word')
  const wanted = { ...flags, layers: flags.layers === undefined ? undefined : parseLayers(flags.layers) }
  const seedMs = flags.seedFor === undefined ? 0 : parseTime(flags.seedFor, '--seed-for')
  await withPeer(peerOptionsOf(flags), run, async (peer) => {
    const result = await fetchInto(flags.output, await modelText(model, run.signal), wanted, peer, run)
    run.output.note(summaryOf(result))
    run.output.result({ event: 'done', ...result }, flags.output)
    if (seedMs > 0) {
      run.output.note(`serving for ${spelledTime(seedMs / 1000)}`)
      await pause(seedMs, run.signal)
    }
    await linger(peer, run)
  })
}

export function define(command: Command, run: Run): void {
  command
    .argument('<model>', MODEL)
    .requiredOption('-o, --output <dir>', 'the folder')
    .option('--seed-for <time>', 'go on serving the model for this long afterwards')
    .action((model, flags) => get(model, flags, run))
  withPeerFlags(withFilter(withPick(command)))
}
