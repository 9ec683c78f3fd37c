import { stat } from 'node:fs/promises'
import type { Command } from 'commander'
import { messageOf } from '../../errors.js'
import type { FileFilter, Progress } from '../../index.js'
import type { Backend } from '../../peer/backend/backend.js'
import {
  type Contents,
  contentsOfHashed,
  listFetched,
  pathsToShare,
  type SharePreview,
} from '../../peer/backend/disk.js'
import { describeVersion, isOriginName, parseModel } from '../../peer/backend/inputs.js'
import { pathFilter } from '../../store/glob.js'
import { MODEL, type OriginFlags, warnOfOriginFlags, withEarly, withFilter, withRefresh } from '../model-flags.js'
import type { Output, Run } from '../output.js'
import { type PeerFlags, peerOptionsOf, withPeerFlags } from '../peer-flags.js'
import { checkIsModel, modelText } from '../tickets.js'
import { spelledSize } from '../units.js'
import { withPeer } from '../with-peer.js'

/** A smaller download is over before the advice could be taken. */
const ADVISE_EARLY_BYTES = 64 * 1024 * 1024

interface LsFlags extends PeerFlags, OriginFlags, FileFilter {
  tensors?: boolean
  followLinks?: boolean
}

/** `root` is undefined for a model that was opened early, and `version` for any that is not a channel's. */
function print(
  { root, version }: { root?: string; version?: number },
  contents: Contents,
  showTensors: boolean,
  output: Output,
): void {
  const { files } = contents
  const bytes = [...files.values()].reduce((sum, { size }) => sum + size, 0)
  const tensors = showTensors ? [...contents.tensors] : undefined
  output.result({ event: 'model', root, version, bytes, files: files.size }, root)
  if (tensors === undefined) {
    for (const file of files.values())
      output.result({ event: 'file', ...file }, `${spelledSize(file.size).padStart(10)}  ${file.path}`)
    return
  }
  const shapeWidth = tensors.reduce((widest, [, { shape }]) => Math.max(widest, shape.join(',').length + 2), 5)
  const row = (layer: string, dtype: string, shape: string, size: string, name: string): string =>
    `${layer.padStart(5)}  ${dtype.padEnd(7)}  ${shape.padEnd(shapeWidth)}  ${size.padStart(10)}  ${name}`
  output.note(row('layer', 'dtype', 'shape', 'size', 'name'))
  for (const [name, tensor] of tensors) {
    const { layer, dtype, shape, byteLength } = tensor
    const text = row(String(layer ?? '-'), dtype, `[${shape.join(',')}]`, spelledSize(byteLength), name)
    output.result({ event: 'tensor', name, ...tensor }, text)
  }
}

/** People list a folder to see what they are about to give away, so what a share would take besides is named in full. */
async function warnOfUnlisted(
  dir: string,
  { files }: Contents,
  filter: FileFilter,
  options: SharePreview,
): Promise<void> {
  try {
    const unlisted = (await pathsToShare(dir, options)).filter(pathFilter(filter)).filter((path) => !files.has(path))
    if (unlisted.length > 0)
      options.onWarning(
        `only the fetched model is listed; a share of ${dir} would also take ${unlisted.sort().join(', ')}`,
      )
  } catch (error) {
    options.onWarning(`only the fetched model is listed; a share of ${dir} would fail: ${messageOf(error)}`)
  }
}

async function listModel(text: string, flags: LsFlags, peer: Backend, { output, signal }: Run): Promise<void> {
  const { tensors = false, early, refresh, include, exclude } = flags
  await peer.start({ signal })
  const version = describeVersion(text) && (await peer.channels.resolve(text, signal))
  const named = version?.ticket ?? text
  const meter = output.meter('fetching')
  let hasAdvised = false
  const onProgress = (progress: Progress): void => {
    const leftBytes = progress.totalBytes - progress.doneBytes
    if (!hasAdvised && leftBytes >= ADVISE_EARLY_BYTES) {
      output.note(`downloading ${spelledSize(leftBytes)} to learn the root; with --early, ls reads only the headers`)
      hasAdvised = true
    }
    meter.update(progress)
  }
  const options = { signal, early, refresh, include, exclude, onProgress: early ? undefined : onProgress }
  const model = await (tensors ? peer.open(named, options) : peer.openFiles(named, options)).finally(meter.stop)
  if (version !== undefined) output.note(`version ${version.number}`)
  print({ root: model.knownRoot, version: version?.number }, model, tensors, output)
}

async function ls(argument: string, flags: LsFlags, run: Run): Promise<void> {
  const { output, signal } = run
  const isPath = (await stat(argument).catch(() => undefined)) !== undefined
  if (!isPath) checkIsModel(argument)
  const peerOptions = peerOptionsOf(flags)
  const text = isPath ? undefined : await modelText(argument, signal)
  if (text !== undefined) parseModel(text)
  if (!isOriginName(text)) warnOfOriginFlags(flags, output)
  // A manifest or a header is here before a lane could open, but a name may need all of its files from the team.
  const mayDownload = isOriginName(text) && !flags.early
  await withPeer(mayDownload ? peerOptions : { ...peerOptions, lanes: false }, run, async (peer) => {
    if (text !== undefined) return listModel(text, flags, peer, run)
    const show = (contents: Contents): void => print({ root: contents.root }, contents, flags.tensors ?? false, output)
    const { include, exclude, followLinks } = flags
    const onWarning = (message: string): void => output.warn(message)
    const fetched = await listFetched(argument, { include, exclude }, onWarning)
    if (fetched !== undefined) {
      show(fetched)
      return warnOfUnlisted(
        argument,
        fetched,
        { include, exclude },
        { home: peer.settings.home, followLinks, onWarning },
      )
    }
    const meter = output.meter('hashing')
    const options = { signal, include, exclude, followLinks, onProgress: meter.update }
    show(await contentsOfHashed(await peer.read(argument, options).finally(meter.stop)))
  })
}

export function define(command: Command, run: Run): void {
  command
    .argument('<model>', `${MODEL}, or a path`)
    .option('--tensors', 'list the tensors, in computation order')
    .option('--follow-links', 'for a path: as for share')
    .action((model, flags) => ls(model, flags, run))
  withPeerFlags(withRefresh(withEarly(withFilter(command))))
}
