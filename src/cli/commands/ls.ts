import { stat } from 'node:fs/promises'
import type { Command } from 'commander'
import { messageOf } from '../../errors.js'
import {
  type Contents,
  contentsOfHashed,
  listFetched,
  pathsToShare,
  type SharePreview,
} from '../../peer/backend/disk.js'
import { isHubName, parseModel } from '../../peer/backend/inputs.js'
import { MODEL } from '../model-flags.js'
import type { Output, Run } from '../output.js'
import { type PeerFlags, peerOptionsOf, withPeerFlags } from '../peer-flags.js'
import { checkIsModel, modelText } from '../tickets.js'
import { spelledSize } from '../units.js'
import { withPeer } from '../with-peer.js'

interface LsFlags extends PeerFlags {
  tensors?: boolean
  followLinks?: boolean
}

function print(contents: Contents, showTensors: boolean, output: Output): void {
  const { root, files } = contents
  const bytes = [...files.values()].reduce((sum, { size }) => sum + size, 0)
  const tensors = showTensors ? [...contents.tensors] : undefined
  output.result({ event: 'model', root, bytes, files: files.size }, root)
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
async function warnOfUnlisted(dir: string, { files }: Contents, options: SharePreview): Promise<void> {
  try {
    const unlisted = (await pathsToShare(dir, options)).filter((path) => !files.has(path))
    if (unlisted.length > 0)
      options.onWarning(
        `only the fetched model is listed; a share of ${dir} would also take ${unlisted.sort().join(', ')}`,
      )
  } catch (error) {
    options.onWarning(`only the fetched model is listed; a share of ${dir} would fail: ${messageOf(error)}`)
  }
}

async function ls(argument: string, flags: LsFlags, run: Run): Promise<void> {
  const { output, signal } = run
  const isPath = (await stat(argument).catch(() => undefined)) !== undefined
  if (!isPath) checkIsModel(argument)
  await withPeer({ ...peerOptionsOf(flags), lanes: false }, run, async (peer) => {
    const show = (contents: Contents): void => print(contents, flags.tensors ?? false, output)
    if (!isPath) {
      const text = await modelText(argument, signal)
      parseModel(text)
      await peer.start({ signal: signal })
      if (!isHubName(text))
        return show(await (flags.tensors ? peer.open(text, { signal }) : peer.openFiles(text, { signal })))
      const meter = output.meter('fetching')
      return show(await peer.open(text, { signal, onProgress: meter.update }).finally(meter.stop))
    }
    const fetched = await listFetched(argument)
    if (fetched !== undefined) {
      show(fetched)
      const options = { home: peer.settings.home, followLinks: flags.followLinks }
      return warnOfUnlisted(argument, fetched, { ...options, onWarning: (message) => output.warn(message) })
    }
    const meter = output.meter('hashing')
    const options = { signal, followLinks: flags.followLinks, onProgress: meter.update }
    show(await contentsOfHashed(await peer.read(argument, options).finally(meter.stop)))
  })
}

export function define(command: Command, run: Run): void {
  command
    .argument('<model>', `${MODEL}, or a path`)
    .option('--tensors', 'list the tensors, in computation order')
    .option('--follow-links', 'for a path: as for share')
    .action((model, flags) => ls(model, flags, run))
  withPeerFlags(command)
}
