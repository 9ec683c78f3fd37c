// `share` and `open` for an hf:// name.

import type { CallOptions, OpenOptions, Share, ShareOptions } from '../model/api.js'
import { subfolderOf } from '../model/listing.js'
import type { OpenModel } from '../model/model.js'
import type { LocalPeer } from '../peer/peer.js'
import { escapeGlob } from '../store/glob.js'
import { slipsIn } from '../store/glob-slips.js'
import { entryOf, type InCache, intoCache, locate } from './locate.js'

type Abortable = { signal: AbortSignal }

/** The repo is in the catalog for as long as it is shared, for the members that name this peer. */
export async function shareFromHub(peer: LocalPeer, text: string, options: ShareOptions & Abortable): Promise<Share> {
  const { dir, include, tree } = await intoCache(peer, text, options)
  const share = await peer.share(dir, { ...options, include, exclude: undefined })
  for (const warning of slipsIn(options, peer.pathsOf(share.root))) peer.settings.onWarning(warning)
  const unlist = tree && (await peer.catalog.list(await peer.catalog.sign(entryOf(peer, tree, share.root))))
  return { ...share, close: () => share.close().finally(unlist) }
}

async function openInCache(peer: LocalPeer, { dir, include }: InCache, options: OpenOptions): Promise<OpenModel> {
  const share = await peer.share(dir, { include, signal: options.signal })
  try {
    const model = await peer.open(share.ticket, options)
    const close = model.close.bind(model)
    model.close = () => close().finally(share.close)
    return model
  } catch (error) {
    await share.close()
    throw error
  }
}

/** From the team, this fetches the manifest alone. From the Hub it downloads the files, since a root needs their hashes. */
export async function openFromHub(
  peer: LocalPeer,
  text: string,
  options: OpenOptions & Abortable,
  onProgress?: CallOptions['onProgress'],
): Promise<OpenModel> {
  const subfolder = subfolderOf(options)
  const within = subfolder && `${escapeGlob(subfolder)}/`
  const found = await locate(peer, text, { ...options, within, onProgress }, options)
  return 'model' in found ? found.model : openInCache(peer, found, options)
}
