import { resolve } from 'node:path'
import type { Multiaddr } from '@multiformats/multiaddr'
import { badArgument, checkDuration, checkInteger, checkKeys, checkStrings, oneOf } from '../arguments.js'
import { BLOCK_BYTES } from '../dag/cut.js'
import { guarded, TensorSwapError } from '../errors.js'
import { DEFAULT_WATERMARKS } from '../exchange/read-ahead.js'
import { isCost, isZoneName, type Place } from '../exchange/zones.js'
import { contactAt, parseAddress } from '../host/address.js'
import { watermarksOf } from '../model/options.js'
import { loggable } from '../printable.js'
import { defaultHome, Home } from '../store/home/home.js'
import type { PeerOptions } from './api.js'

const MIN_BYTES_PER_SECOND = 1000

/** `PeerOptions`, checked and with the defaults filled in. */
export type Settings = ReturnType<typeof settingsOf>

function placeOf({ zone, egressCostPerGb = 0 }: PeerOptions): Place {
  if (zone !== undefined && !isZoneName(zone))
    throw badArgument('zone', 'up to 63 letters, digits and marks out of . _ - / :', zone)
  if (!isCost(egressCostPerGb)) throw badArgument('egressCostPerGb', 'a number from 0 to 1,000,000', egressCostPerGb)
  return { zone, egressCostPerGb }
}

/** The error does not show the value, which may be a key. */
function pathOf(options: PeerOptions, name: `etcd${'Ca' | 'Cert' | 'Key'}`): string | undefined {
  const path = options[name]
  if (path === undefined) return undefined
  if (typeof path === 'string' && path !== '') return resolve(path)
  throw new TensorSwapError('BAD_ARGUMENT', `${name} must be the path of a PEM file`)
}

const PEER_OPTIONS = [
  'home',
  'listen',
  'announce',
  'peers',
  'via',
  'mdns',
  'secretFile',
  'etcdCa',
  'etcdCert',
  'etcdKey',
  'compress',
  'lanes',
  'lanePort',
  'timeoutMs',
  'waitMs',
  'maxMemoryBytes',
  'maxUploadBytesPerSecond',
  'maxDownloadBytesPerSecond',
  'zone',
  'egressCostPerGb',
  'maxStreams',
  'backpressure',
  'onWarning',
] satisfies (keyof PeerOptions)[]

export function settingsOf(options: PeerOptions) {
  checkKeys('createPeer', options, PEER_OPTIONS)
  const addresses = (name: string, texts: readonly string[] = []): Multiaddr[] =>
    checkStrings(name, texts).map((text) => parseAddress(text, name))
  const rate = (name: `max${'Up' | 'Down'}loadBytesPerSecond`): number | undefined =>
    options[name] === undefined ? undefined : checkInteger(name, options[name], MIN_BYTES_PER_SECOND)
  const timeoutMs = checkDuration('timeoutMs', options.timeoutMs ?? 30_000, 1)
  const onWarning = options.onWarning ?? ((message) => process.emitWarning(message, 'TensorSwapWarning'))
  return {
    home: new Home(resolve(options.home ?? defaultHome())),
    listen: options.listen && addresses('listen', options.listen),
    announce: addresses('announce', options.announce),
    peers: addresses('peer', options.peers).map(contactAt),
    via: addresses('via', options.via),
    mdns: options.mdns ?? false,
    secretFile: options.secretFile,
    etcdCredentials: {
      ca: pathOf(options, 'etcdCa'),
      cert: pathOf(options, 'etcdCert'),
      key: pathOf(options, 'etcdKey'),
    },
    compress: oneOf('compress', options.compress ?? 'auto', ['auto', 'on', 'off']),
    lanes: options.lanes ?? true,
    lanePort: options.lanePort === undefined ? undefined : checkInteger('lanePort', options.lanePort, 0, 65_535),
    timeoutMs,
    waitMs: checkDuration('waitMs', options.waitMs ?? timeoutMs, 1),
    maxMemoryBytes: checkInteger('maxMemoryBytes', options.maxMemoryBytes ?? 256 * BLOCK_BYTES, BLOCK_BYTES),
    maxUploadBytesPerSecond: rate('maxUploadBytesPerSecond'),
    maxDownloadBytesPerSecond: rate('maxDownloadBytesPerSecond'),
    place: placeOf(options),
    maxStreams: checkInteger('maxStreams', options.maxStreams ?? 16, 1),
    watermarks: watermarksOf(options.backpressure, DEFAULT_WATERMARKS),
    onWarning: guarded((message: string) => onWarning(loggable(message))),
  }
}
