// What etcd's JSON gateway answers, checked before it is used. The gateway spells 64-bit numbers as strings and bytes as
// base64, and leaves out what is zero or empty.

const MAX_REASON_CHARACTERS = 300

/** etcd itself has declined a request, and the message is its reason. */
export class EtcdError extends Error {
  constructor(reason: string) {
    super(reason.slice(0, MAX_REASON_CHARACTERS))
  }
}

/** A key and its value. */
export interface Pair {
  key: string
  value: string
  /** The revision of its last change. */
  revision: number
  /** How many times it has been written. */
  writes: number
}

export interface RangeAnswer {
  clusterId: string
  revision: number
  pairs: Pair[]
}

export interface Changes {
  /** The watch has ended, because etcd no longer has the revision that it was to start from. */
  isCompacted: boolean
  events: { pair: Pair; isDeleted: boolean }[]
}

type Fields = Record<string, unknown>

const malformed = (name: string): Error => new Error(`an answer that is not etcd's, since its ${name} is malformed`)

export function isFields(value: unknown): value is Fields {
  return typeof value === 'object' && value !== null && !Array.isArray(value)
}

function fieldsOf(value: unknown, name: string): Fields {
  if (isFields(value)) return value
  throw malformed(name)
}

function listOf(value: unknown = [], name: string): Fields[] {
  if (Array.isArray(value)) return value.map((item) => fieldsOf(item, name))
  throw malformed(name)
}

function textOf(value: unknown, pattern: RegExp, name: string): string {
  if (typeof value === 'string' && pattern.test(value)) return value
  throw malformed(name)
}

const countOf = (value: unknown, name: string): number => Number(textOf(value, /^\d{1,15}$/, name))
const decoded = (value: unknown, name: string): string =>
  Buffer.from(textOf(value, /^[A-Za-z0-9+/]*={0,2}$/, name), 'base64').toString()

function pairOf({ key, value = '', mod_revision, version = '0' }: Fields): Pair {
  return {
    key: decoded(key, 'key'),
    value: decoded(value, 'value'),
    revision: countOf(mod_revision, 'mod_revision'),
    writes: countOf(version, 'version'),
  }
}

/** For a write, of whose answer nothing is needed but that it is etcd's. */
export function readHeader({ header }: Fields): Omit<RangeAnswer, 'pairs'> {
  const { cluster_id = '0', revision } = fieldsOf(header, 'header')
  return { clusterId: textOf(cluster_id, /^\d{1,20}$/, 'cluster_id'), revision: countOf(revision, 'revision') }
}

export function readRange(answer: Fields): RangeAnswer {
  const header = readHeader(answer)
  const pairs = listOf(answer.kvs, 'kvs').map(pairOf)
  if (pairs.some(({ revision }) => revision > header.revision)) throw malformed('revision')
  return { ...header, pairs }
}

export function readChanges({ compact_revision = '0', canceled, cancel_reason, events }: Fields): Changes {
  const isCompacted = countOf(compact_revision, 'compact_revision') > 0
  if (canceled && !isCompacted) {
    throw new EtcdError(`the watch was cancelled: ${typeof cancel_reason === 'string' ? cancel_reason : 'no reason'}`)
  }
  const eventOf = ({ type = 'PUT', kv }: Fields) => ({
    pair: pairOf(fieldsOf(kv, 'kv')),
    isDeleted: textOf(type, /^(PUT|DELETE)$/, 'type') === 'DELETE',
  })
  return { isCompacted, events: listOf(events, 'events').map(eventOf) }
}

/** It goes into a header, which takes only visible ASCII. */
export const readToken = ({ token }: Fields): string => textOf(token, /^[!-~]+$/, 'token')
/** An id has 64 bits, so it stays a string. */
export const readLeaseId = ({ ID }: Fields): string => textOf(ID, /^-?[1-9]\d{0,18}$/, 'ID')
/** In seconds. It is not above 0 once the lease has lapsed. */
export const readTimeToLive = ({ TTL = '0' }: Fields): number => Number(textOf(TTL, /^-?\d{1,15}$/, 'TTL'))
