// The fetch that `get` and `demo` both make.
import type { FileFilter, Progress, SaveOptions, SaveResult } from '../index.js'
import type { Backend } from '../peer/backend/backend.js'
import { checkSaveDestination, storedManifest } from '../peer/backend/disk.js'
import { parseModel } from '../peer/backend/inputs.js'
import { type OriginFlags, warnOfOriginFlags } from './model-flags.js'
import type { Run } from './output.js'
import { optimiseOnlyHotCode } from './short-run.js'
import { modelText } from './tickets.js'
import { spelledCost, spelledSize, spelledTime } from './units.js'

const TRANSPORTS = { lane: 'lanes', stream: 'the libp2p stream', bitswap: 'Bitswap' }
/** A thread takes about 35 ms of a core to start. Cores are idle before the first block, and may all be busy after it. */
const EARLY_THREADS = 2

/** A part of a model that was read early has no root. Only a channel's model has a version. */
type Fetched = Omit<SaveResult, 'root'> & { root?: string; version?: number }

/** Starts the peer and fetches. `seconds` includes the start and the manifest. */
export async function fetchInto(
  dir: string,
  argument: string,
  wanted: FileFilter &
    OriginFlags &
    Pick<SaveOptions, 'tensors' | 'layers' | 'base' | 'overwrite'> & { seedFor?: string },
  peer: Backend,
  { output, signal }: Run,
): Promise<Fetched> {
  const { include, exclude, tensors, layers, base, overwrite, refresh } = wanted
  const text = await modelText(argument, signal)
  const startedAt = performance.now()
  const named = parseModel(text)
  const isWhole = tensors === undefined && layers === undefined
  if (!('repo' in named)) warnOfOriginFlags(wanted, output)
  else if (wanted.early && isWhole)
    output.warn('--early has no effect without --layers or --tensors, since a whole file always waits for its hash')
  const early = wanted.early && !isWhole
  await checkSaveDestination(dir)
  // With a manifest from an earlier run, a folder that is whole needs no peer. A damaged one is simply fetched again.
  const stored = 'root' in named ? storedManifest(dir, named.root).catch(() => undefined) : undefined
  const isForOrigins = 'repo' in named && wanted.seedFor === undefined
  const [known] = await Promise.all([stored, peer.start({ signal, threads: EARLY_THREADS, isForOrigins })])
  const version = 'channel' in named ? await peer.channels.resolve(text, signal) : undefined
  const meter = output.meter('fetching', () => peer.stats().sessions)
  const open = { include, exclude, early, refresh, signal, saveTo: isWhole ? { dir, overwrite } : undefined }
  const opening = peer.openFiles(
    version?.ticket ?? text,
    { ...open, onProgress: early ? undefined : meter.update },
    known,
  )
  opening.catch(meter.stop)
  const model = await opening
  // A download from an origin is over by now, and the change of flags would only slow what is left.
  if (model.knownRoot === undefined || peer.stats().bytes.origin === 0) optimiseOnlyHotCode()
  // Of an early model, it is the save that reads from the origin.
  const withSources = (progress: Progress): void => {
    const { origin, received } = peer.stats().bytes
    meter.update({ originBytes: origin, peerBytes: received, ...progress })
  }
  const onProgress = model.knownRoot === undefined ? withSources : meter.update
  const result = await model.save(dir, { tensors, layers, base, overwrite, signal, onProgress }).finally(meter.stop)
  await version?.release()
  const seconds = (performance.now() - startedAt) / 1000
  return { root: model.knownRoot, ...(result as Fetched), ...(version && { version: version.number }), seconds }
}

export function summaryOf(result: Fetched): string {
  const { root, bytes, originBytes, wireBytes, reusedBytes, seconds, transport, crossZoneBytes, egressCost } = result
  const fetched = `${spelledSize(wireBytes)} fetched from peers over ${TRANSPORTS[transport]}`
  const cost = egressCost > 0 ? `, at a cost of ${spelledCost(egressCost)}` : ''
  const parts = [
    ...(originBytes > 0
      ? [`${spelledSize(originBytes)} read from the origin at ${spelledSize(originBytes / seconds)}/s`]
      : []),
    ...(wireBytes > 0 ? [`${fetched} at ${spelledSize(wireBytes / seconds)}/s`] : []),
    ...(reusedBytes > 0 ? [`${spelledSize(reusedBytes)} found on this machine`] : []),
    ...(crossZoneBytes > 0 ? [`${spelledSize(crossZoneBytes)} from other zones${cost}`] : []),
  ]
  const outcome = root === undefined ? "synced, with no wait for whole files' hashes," : 'verified and synced'
  const version = result.version === undefined ? '' : `version ${result.version}: `
  return [`${version}${spelledSize(bytes)} ${outcome} in ${spelledTime(seconds)}`, ...parts].join('; ')
}
