// The fetch that `get` and `demo` both make.
import type { FileFilter, SaveOptions, SaveResult } from '../index.js'
import type { Backend } from '../peer/backend/backend.js'
import { checkSaveDestination, storedManifest } from '../peer/backend/disk.js'
import { parseModel } from '../peer/backend/inputs.js'
import type { Run } from './output.js'
import { optimiseOnlyHotCode } from './short-run.js'
import { modelText } from './tickets.js'
import { spelledCost, spelledSize, spelledTime } from './units.js'

const TRANSPORTS = { lane: 'lanes', stream: 'the libp2p stream', bitswap: 'Bitswap' }
/** A thread takes about 35 ms of a core to start. Cores are idle before the first block, and may all be busy after it. */
const EARLY_THREADS = 2

/** Starts the peer and fetches. `seconds` includes the start and the manifest. */
export async function fetchInto(
  dir: string,
  argument: string,
  wanted: FileFilter & Pick<SaveOptions, 'tensors' | 'layers' | 'base' | 'overwrite'>,
  peer: Backend,
  { output, signal }: Run,
): Promise<SaveResult> {
  const { include, exclude, tensors, layers, base, overwrite } = wanted
  const text = await modelText(argument, signal)
  const startedAt = performance.now()
  const named = parseModel(text)
  await checkSaveDestination(dir)
  // With a manifest from an earlier run, a folder that is whole needs no peer. A damaged one is simply fetched again.
  const stored = 'root' in named ? storedManifest(dir, named.root).catch(() => undefined) : undefined
  const [known] = await Promise.all([stored, peer.start({ signal, threads: EARLY_THREADS })])
  const meter = output.meter('fetching', () => peer.stats().sessions)
  const open = { include, exclude, signal }
  const opening = peer.openFiles(text, { ...open, onProgress: meter.update }, known)
  opening.catch(meter.stop)
  const model = await opening
  optimiseOnlyHotCode()
  const result = await model
    .save(dir, { tensors, layers, base, overwrite, signal, onProgress: meter.update })
    .finally(meter.stop)
  return { ...result, seconds: (performance.now() - startedAt) / 1000 }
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
