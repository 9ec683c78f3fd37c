import { LRUCache } from 'lru-cache'
import { type ErrorCode, TensorSwapError } from '../errors.js'

/** When several things have gone wrong, the error takes the code that comes first here. */
const CODES_BY_RANK: ErrorCode[] = [
  'BAD_BLOCK',
  'BAD_MANIFEST',
  'UNSUPPORTED_FORMAT',
  'LIMIT_EXCEEDED',
  'SOURCE_CHANGED',
  'TIMEOUT',
  'REFUSED',
]
const MAX_KEPT = 64
const MAX_SHOWN = 6
const MAX_TEXT_LENGTH = 400

interface Note {
  code: ErrorCode
  peer: string
  text: string
}

/** What has gone wrong with which peer, kept so that an error can name the cause and not just the wait. */
export class PeerErrors {
  readonly #notes = new LRUCache<string, Note>({ max: MAX_KEPT })
  readonly #onNote: (code: ErrorCode, peer: string, isError: boolean) => void

  constructor(onNote: (code: ErrorCode, peer: string, isError: boolean) => void = () => {}) {
    this.#onNote = onNote
  }

  /** `isError` is false for what only matters if something else fails, such as a peer that has left. */
  note(peer: string, code: ErrorCode, problem: string, isError = code !== 'REFUSED'): void {
    this.#onNote(code, peer, isError)
    this.#notes.set(`${code} ${peer}`, { code, peer, text: `${peer}: ${problem}`.slice(0, MAX_TEXT_LENGTH) })
  }

  /** Blocks are coming, so earlier trouble in reaching peers explains nothing that follows. */
  forgetPassing(): void {
    for (const [key, { code }] of [...this.#notes]) {
      if (code === 'UNREACHABLE' || code === 'TIMEOUT' || code === 'REFUSED') this.#notes.delete(key)
    }
  }

  /** Forgets the errors of a peer that has been reached, or is no longer wanted. */
  forget(id: string): void {
    for (const [key, { peer }] of [...this.#notes]) if (peer.endsWith(`(${id})`)) this.#notes.delete(key)
  }

  /** An error that says `what`, and then the most important notes. Its code is the first note's, or `otherwise`. */
  explain(what: string, otherwise: ErrorCode): TensorSwapError {
    const rank = (code: ErrorCode): number =>
      CODES_BY_RANK.includes(code) ? CODES_BY_RANK.indexOf(code) : CODES_BY_RANK.length
    // A peer that has refused us did answer in the end, so a note that it was unreachable is out of date.
    const isStale = ({ code, peer }: Note): boolean =>
      code === 'UNREACHABLE' &&
      ['REFUSED', 'UNSUPPORTED_FORMAT'].some((refusal) => this.#notes.has(`${refusal} ${peer}`))
    const oldestFirst = [...this.#notes.values()].reverse()
    const notes = oldestFirst.filter((note) => !isStale(note)).sort((a, b) => rank(a.code) - rank(b.code))
    const code = notes.length > 0 && rank(notes[0].code) < rank(otherwise) ? notes[0].code : otherwise
    return new TensorSwapError(code, [what, ...notes.slice(0, MAX_SHOWN).map(({ text }) => text)].join('; '))
  }
}

export function spelledDuration(ms: number): string {
  return `${Number((ms / 1000).toPrecision(3))} s`
}

/** A peer as messages name it. */
export function peerName(address: string, id: string | undefined): string {
  return id === undefined ? address : `${address} (${id})`
}
