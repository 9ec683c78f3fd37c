import { stat } from 'node:fs/promises'
import { join } from 'node:path'
import { messageOf } from '../errors.js'
import type { Model } from '../model/api.js'
import { Listing } from '../model/listing.js'
import { isHubName } from '../origin/hub/name.js'
import { parseHeader } from '../safetensors/header.js'
import { isSafetensors } from '../safetensors/index-file.js'
import { type FolderState, readState } from '../store/fetched/folder-state.js'
import { readIfSame } from '../store/fetched/local-copy.js'
import { pickedFrom } from '../store/fetched/pick.js'
import { type ScanOptions, scanSource } from '../store/source/scan.js'
import type { HashedSource } from '../store/source/source.js'
import type { Output, Run } from './output.js'
import { type PeerFlags, peerOptionsOf } from './peer-flags.js'
import { checkIsModel, modelText, parseModel } from './tickets.js'
import { spelledSize } from './units.js'
import { withPeer } from './with-peer.js'

export interface LsFlags extends PeerFlags {
  tensors?: boolean
  followLinks?: boolean
}

interface Contents extends Pick<Model, 'root' | 'tensors'> {
  files: ReadonlyMap<string, { path: string; size: number; cid?: string }>
}

async function contentsOf({ manifest, layouts }: HashedSource): Promise<Contents> {
  const listing = new Listing(manifest, {})
  const paths = new Map(layouts.map(({ file }) => [file.name, file.path]))
  await listing.readConfigs((file) => readIfSame(manifest, file, paths.get(file.path) as string))
  return {
    root: manifest.root.toString(),
    files: listing.fileMetadata,
    get tensors() {
      return listing.tensorMetadata
    },
  }
}

/** What was fetched may be only part of the model. Its tensors keep the names and layers that they have in the whole. */
async function contentsOfFetched(dir: string, { manifest, files }: FolderState): Promise<Contents> {
  const held = new Map(files.map((file) => [file.prefix === undefined ? file.path : pickedFrom(file.path), file]))
  const listing = new Listing(manifest, {}, (path) => held.has(path))
  await listing.readConfigs((file) => readIfSame(manifest, file, join(dir, file.path)))
  return {
    root: manifest.root.toString(),
    files: new Map(files.map(({ path, size }) => [path, { path, size, cid: manifest.file(path)?.cid.toString() }])),
    get tensors() {
      const picks = new Map(
        files.map(({ path, prefix }) => [path, prefix && isSafetensors(path) ? parseHeader(prefix) : undefined]),
      )
      const tensors: Contents['tensors'] = new Map(
        listing.entries.flatMap(({ name, nameInFile, file }) => {
          const path = held.get(file)?.path
          const metadata = listing.tensorMetadata.get(name)
          if (path === undefined || metadata === undefined || picks.get(path)?.tensors.has(nameInFile) === false)
            return []
          return [[name, { ...metadata, file: path }]]
        }),
      )
      return tensors
    },
  }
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
async function warnOfUnlisted(dir: string, { files }: FolderState, options: ScanOptions): Promise<void> {
  const listed = new Set(files.map(({ path }) => path))
  try {
    const unlisted = (await scanSource(dir, options)).files.map(({ name }) => name).filter((name) => !listed.has(name))
    if (unlisted.length > 0)
      options.onWarning(
        `only the fetched model is listed; a share of ${dir} would also take ${unlisted.sort().join(', ')}`,
      )
  } catch (error) {
    options.onWarning(`only the fetched model is listed; a share of ${dir} would fail: ${messageOf(error)}`)
  }
}

export async function ls(argument: string, flags: LsFlags, run: Run): Promise<void> {
  const { output, signal } = run
  const isPath = (await stat(argument).catch(() => undefined)) !== undefined
  if (!isPath) checkIsModel(argument)
  await withPeer({ ...peerOptionsOf(flags), lanes: false }, run, async (peer) => {
    const show = (contents: Contents): void => print(contents, flags.tensors ?? false, output)
    if (!isPath) {
      const text = await modelText(argument, signal)
      parseModel(text)
      await peer.start({ signal: run.signal })
      if (!isHubName(text))
        return show(await (flags.tensors ? peer.open(text, { signal }) : peer.openFiles(text, { signal })))
      const meter = output.meter('fetching')
      return show(await peer.openRepo(text, { signal }, meter.update).finally(meter.stop))
    }
    const state = await readState(argument)
    if (state !== undefined) {
      show(await contentsOfFetched(argument, state))
      const options = { home: peer.settings.home, followLinks: flags.followLinks }
      return warnOfUnlisted(argument, state, { ...options, onWarning: (message) => output.warn(message) })
    }
    const meter = output.meter('hashing')
    const options = { signal, followLinks: flags.followLinks, onProgress: meter.update }
    show(await contentsOf(await peer.read(argument, options).finally(meter.stop)))
  })
}
