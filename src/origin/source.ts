import { Origins, type OriginsOptions } from './origins.js'

export type OldPeer = Omit<OriginsOptions, 'models'> & OriginsOptions['models']
export const originsOf = (peer: OldPeer) =>
  new Origins({ settings: peer.settings, catalog: peer.catalog, models: peer })
export const shareFromHub = (peer: OldPeer, ...args: Parameters<Origins['share']>) => originsOf(peer).share(...args)
export const openFromHub = (peer: OldPeer, ...args: Parameters<Origins['open']>) => originsOf(peer).open(...args)
