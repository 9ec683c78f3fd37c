import { resolve } from 'node:path'
import type { Multiaddr } from '@multiformats/multiaddr'
import { BLOCK_BYTES } from '../dag/cut.js'
import { guarded, TensorSwapError } from '../errors.js'
import { LEVELS } from '../exchange/rank.js'
import { DEFAULT_WATERMARKS, type Watermarks } from '../exchange/read-ahead.js'
import { isCost, isZoneName, type Place } from '../exchange/zones.js'
import { type Contact, contactAt, parseAddress } from '../net/address.js'
import { loggable } from '../printable.js'
import { defaultHome, Home } from '../store/home.js'
import type { Backpressure, PeerOptions, Priority } from './api.js'

const MAX_INT32 = 2 ** 31 - 1
const MIN_BYTES_PER_SECOND = 1000

/** `PeerOptions`, checked and with the defaults filled in. */
export interface Settings {
  home: Home
  listen: Multiaddr[] | undefined
  announce: Multiaddr[]
  peers: Contact[]
  via: Multiaddr[]
  mdns: boolean
  secretFile: string | undefined
  compress: 'auto' | 'on' | 'off'
  lanes: boolean
  lanePort: number | undefined
  timeoutMs: number
  waitMs: number
  maxMemoryBytes: number
  maxUploadBytesPerSecond: number | undefined
  maxDownloadBytesPerSecond: number | undefined
  place: Place
  maxStreams: number
  watermarks: Watermarks
  onWarning(message: string): void
}

/** JSON has no form for a bigint, nor for what is circular or nested too deep. */
function shown(value: unknown): string {
  try {
    return typeof value === 'number' || value === undefined ? String(value) : JSON.stringify(value)
  } catch {
    return `a value of type ${typeof value}`
  }
}

export function badArgument(name: string, expected: string, got: unknown): TensorSwapError {
  return new TensorSwapError('BAD_ARGUMENT', `${name} must be ${expected}, not ${shown(got)}`)
}

export function checkInteger(name: string, value: unknown, least: number, most = Number.MAX_SAFE_INTEGER): number {
  if (Number.isInteger(value) && (value as number) >= least && (value as number) <= most) return value as number
  const range = most === Number.MAX_SAFE_INTEGER ? `of at least ${least}` : `from ${least} to ${most}`
  throw badArgument(name, `an integer ${range}`, value)
}

export function checkDuration(name: string, value: unknown, least: number): number {
  if (typeof value === 'number' && value >= least && value <= MAX_INT32) return value
  throw badArgument(name, `from ${least} to ${MAX_INT32} milliseconds`, value)
}

export function checkStrings(name: string, value: unknown): string[] {
  if (Array.isArray(value) && value.every((item) => typeof item === 'string')) return value
  throw badArgument(name, 'an array of strings', value)
}

export function oneOf<Value extends string>(name: string, value: unknown, allowed: Value[]): Value {
  if (allowed.includes(value as Value)) return value as Value
  throw badArgument(name, `one of ${allowed.join(', ')}`, value)
}

/** A misspelt option would otherwise be a silent default. */
export function checkKeys(what: string, options: object, known: readonly string[]): void {
  if (typeof options !== 'object' || options === null) throw badArgument(`the options of ${what}`, 'an object', options)
  const unknown = Object.keys(options).find((key) => !known.includes(key))
  if (unknown === undefined) return
  throw new TensorSwapError('BAD_ARGUMENT', `${what} has no option '${unknown}'; it takes ${known.join(', ')}`)
}

export function priorityOf(priority: Priority = 'normal'): number {
  if (typeof priority === 'number') return checkInteger('priority', priority, -MAX_INT32, MAX_INT32)
  if (typeof priority === 'string' && Object.hasOwn(LEVELS, priority)) return LEVELS[priority]
  throw badArgument('priority', `an integer or one of ${Object.keys(LEVELS).join(', ')}`, priority)
}

export function watermarksOf(given: Backpressure = {}, defaults: Watermarks): Watermarks {
  checkKeys('backpressure', given, Object.keys(defaults))
  const highBlocks = checkInteger('backpressure.highBlocks', given.highBlocks ?? defaults.highBlocks, 1)
  const highBytes = checkInteger('backpressure.highBytes', given.highBytes ?? defaults.highBytes, 0)
  const low = given.lowBlocks ?? (given.highBlocks === undefined ? defaults.lowBlocks : Math.floor(highBlocks / 3))
  return { highBlocks, highBytes, lowBlocks: checkInteger('backpressure.lowBlocks', low, 0, highBlocks - 1) }
}

function placeOf({ zone, egressCostPerGb = 0 }: PeerOptions): Place {
  if (zone !== undefined && !isZoneName(zone))
    throw badArgument('zone', 'up to 63 letters, digits and marks out of . _ - / :', zone)
  if (!isCost(egressCostPerGb)) throw badArgument('egressCostPerGb', 'a number from 0 to 1,000,000', egressCostPerGb)
  return { zone, egressCostPerGb }
}

const PEER_OPTIONS = [
  'home',
  'listen',
  'announce',
  'peers',
  'via',
  'mdns',
  'secretFile',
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

export function settingsOf(options: PeerOptions): Settings {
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
    onWarning: guarded((message) => onWarning(loggable(message))),
  }
}
