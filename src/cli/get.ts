import { parseTicket } from '../net/ticket.js'
import type { FileFilter, PeerOptions, SaveResult, TensorPick } from '../peer/api.js'
import { checkDestination } from '../store/destination.js'
import { readManifest } from '../store/folder-state.js'
import type { Run } from './output.js'
import { type PeerFlags, peerOptionsOf } from './peer-flags.js'
import { badUsage, parseLayers, spelledSize, spelledTime } from './units.js'
import { modelText, withPeer } from './with-peer.js'

export interface GetFlags extends PeerFlags, FileFilter {
  output: string
  tensors?: string[]
  layers?: string
}

/** `seconds` counts from this call, so it includes starting the peer and fetching the manifest. */
export async function fetchInto(
  dir: string,
  text: string,
  wanted: FileFilter & TensorPick,
  options: PeerOptions,
  run: Run,
): Promise<SaveResult> {
  const { output, signal } = run
  const { include, exclude, tensors, layers } = wanted
  const startedAt = performance.now()
  const { root } = parseTicket(text)
  await checkDestination(dir)
  return withPeer(options, run, async (peer) => {
    // With a manifest from an earlier run, a folder that is whole needs no peer. A damaged one is simply fetched again.
    const [known] = await Promise.all([readManifest(dir, root.toString()).catch(() => undefined), peer.start()])
    const model = await peer.open(text, { include, exclude, signal }, known)
    const meter = output.meter('fetching', () => peer.stats().sessions)
    const result = await model.save(dir, { tensors, layers, signal, onProgress: meter.update }).finally(meter.stop)
    return { ...result, seconds: (performance.now() - startedAt) / 1000 }
  })
}

export function summaryOf({ bytes, wireBytes, reusedBytes, seconds, transport }: SaveResult): string {
  const fetched = `${spelledSize(wireBytes)} fetched over ${transport === 'lane' ? 'lanes' : 'the libp2p stream'}`
  const parts = [
    ...(wireBytes > 0 ? [`${fetched} at ${spelledSize(wireBytes / seconds)}/s`] : []),
    ...(reusedBytes > 0 ? [`${spelledSize(reusedBytes)} already here`] : []),
  ]
  return [`${spelledSize(bytes)} verified and synced in ${spelledTime(seconds)}`, ...parts].join('; ')
}

export async function get(model: string, flags: GetFlags, run: Run): Promise<void> {
  if (flags.output === '') throw badUsage('-o needs a folder, and got an empty word')
  const wanted = { ...flags, layers: flags.layers === undefined ? undefined : parseLayers(flags.layers) }
  const result = await fetchInto(flags.output, await modelText(model, run.signal), wanted, peerOptionsOf(flags), run)
  run.output.note(summaryOf(result))
  run.output.result({ event: 'done', ...result }, flags.output)
}
