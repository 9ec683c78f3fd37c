import { loggable } from './printable.js'

/**
 * Every error code and its kind: `input` is the caller's mistake, `transient` may pass if the same call is made
 * again, and `failure` needs someone to act first.
 */
const KINDS = {
  BAD_ARGUMENT: 'input',
  BAD_TICKET: 'input',
  BAD_SAFETENSORS: 'input',
  BAD_INDEX: 'input',
  BAD_PATH: 'input',
  BAD_EXPRESSION: 'input',
  BAD_GRAPH: 'input',
  SHAPE_MISMATCH: 'input',
  NOT_FOUND: 'input',
  NO_MATCH: 'input',
  NO_ROOT: 'input',
  TOO_LARGE: 'input',
  AMBIGUOUS_NAME: 'input',
  WOULD_OVERWRITE: 'input',
  BAD_MANIFEST: 'failure',
  LIMIT_EXCEEDED: 'failure',
  UNSUPPORTED_FORMAT: 'failure',
  DAMAGED: 'failure',
  REFUSED: 'failure',
  PROTOCOL_ERROR: 'failure',
  DISK_FULL: 'failure',
  OVER_DISK_CAP: 'failure',
  PERMISSION_DENIED: 'failure',
  IO_ERROR: 'failure',
  ADDRESS_UNAVAILABLE: 'failure',
  BAD_CHUNK: 'failure',
  BAD_CHECKSUM: 'failure',
  DUPLICATE_CHUNK: 'failure',
  MISSING_CHUNK: 'failure',
  END_OF_STREAM: 'failure',
  CLOSED: 'failure',
  ROUND_OUTCOME_UNKNOWN: 'failure',
  DROPPED: 'failure',
  COORDINATOR_LOST: 'failure',
  INTERNAL: 'failure',
  ABORTED: 'transient',
  UNREACHABLE: 'transient',
  TIMEOUT: 'transient',
  BAD_BLOCK: 'transient',
  SOURCE_CHANGED: 'transient',
  FOLDER_BUSY: 'transient',
  QUEUE_FULL: 'transient',
  WORKER_LOST: 'transient',
  NO_QUORUM: 'transient',
} as const

/** What went wrong. The command line's JSON events and the Python package have the same codes. */
export type ErrorCode = keyof typeof KINDS

export const ERROR_CODES = Object.keys(KINDS) as ErrorCode[]

/**
 * The error that every call throws or rejects with.
 *
 * @example
 * ```ts
 * import { TensorSwapError } from 'tensorswap'
 *
 * try {
 *   await peer.open(ticket)
 * } catch (error) {
 *   if (!(error instanceof TensorSwapError && error.retryable)) throw error
 *   console.error(`${error.code}: try again later`)
 * }
 * ```
 */
export class TensorSwapError extends Error {
  /** The same for every code. */
  override readonly name = 'TensorSwapError'
  /** What went wrong. It is stable across releases, unlike the message. */
  readonly code: ErrorCode
  /** Whether the same call may succeed later with nothing changed on this side. */
  readonly retryable: boolean

  /**
   * Makes an error, with any ticket or token in its message hidden. `retryable` defaults to what is usual for the code.
   *
   * @example
   * ```ts
   * import { TensorSwapError } from 'tensorswap'
   *
   * const cancel = new AbortController()
   * const saving = model.save('/models/smollm2', { signal: cancel.signal })
   * cancel.abort(new TensorSwapError('TIMEOUT', 'the rollout is over')) // the call fails with this very error
   * await saving.catch((error) => console.error(error.code))
   * ```
   */
  constructor(code: ErrorCode, message: string, options?: { cause?: unknown; retryable?: boolean | undefined }) {
    // A cause is printed with its error, and a system error repeats the path that it was given.
    const said = options?.cause === undefined ? '' : messageOf(options.cause)
    super(loggable(message), said === loggable(said) ? options : undefined)
    this.code = code
    this.retryable = options?.retryable ?? KINDS[code] === 'transient'
  }
}

export function isBadInput(error: TensorSwapError): boolean {
  return KINDS[error.code] === 'input'
}

/** The codes that are raised only after bytes have been read and found wrong, or a file has been seen to change. */
const WRONG_CONTENT: ReadonlySet<ErrorCode> = new Set([
  'BAD_SAFETENSORS',
  'BAD_INDEX',
  'BAD_MANIFEST',
  'BAD_BLOCK',
  'DAMAGED',
  'SOURCE_CHANGED',
])

/**
 * Whether the error proves that stored content is wrong. Only such an error may discard or withdraw anything. Every
 * other, such as a lack of descriptors, a permission or a missing mount, may pass, and is retried.
 */
export function isWrongContent(error: unknown): boolean {
  return error instanceof TensorSwapError && WRONG_CONTENT.has(error.code)
}

export function messageOf(error: unknown): string {
  return error instanceof Error ? error.message : String(error)
}

/** The `code` of a system error, such as `ENOENT`. */
export function errnoOf(error: unknown): string | undefined {
  return (error as NodeJS.ErrnoException | undefined)?.code
}

/** How V8 and Node say that the system would give no more memory. */
const OUT_OF_MEMORY = /allocation failed|out of memory|failed to allocate/i

export function asTensorSwapError(error: unknown): TensorSwapError {
  if (error instanceof TensorSwapError) return error
  if (error instanceof RangeError && OUT_OF_MEMORY.test(error.message)) {
    const advice = 'free some or read less at once, and if `ulimit -v` caps the address space, raise it'
    return new TensorSwapError('LIMIT_EXCEEDED', `out of memory (${error.message}); ${advice}`, { cause: error })
  }
  return new TensorSwapError('INTERNAL', messageOf(error), { cause: error })
}

/** A count as error messages spell it: `1,048,576`. */
export function grouped(count: number | bigint): string {
  return String(count).replace(/\B(?=(\d{3})+$)/g, ',')
}

export function spelledSize(bytes: number): string {
  const power = Math.min(4, Math.floor(Math.log2(Math.max(bytes, 1)) / 10))
  return power === 0 ? `${Math.round(bytes)} B` : `${(bytes / 1024 ** power).toFixed(1)} ${'KMGT'[power - 1]}iB`
}

/** The error for an aborted signal: its reason, if that is one of ours. Otherwise the caller gave up, and wants no retry. */
export function abortError(signal: AbortSignal): TensorSwapError {
  if (signal.reason instanceof TensorSwapError) return signal.reason
  return new TensorSwapError('ABORTED', `aborted: ${messageOf(signal.reason)}`, {
    cause: signal.reason,
    retryable: false,
  })
}

export function throwIfAborted(signal: AbortSignal | undefined): void {
  if (signal?.aborted) throw abortError(signal)
}

/** Wraps a user's callback, so that what it throws is never taken for a failure of the disk or of a peer. */
export function guarded<Value>(callback: (value: Value) => void): (value: Value) => void {
  return (value) => {
    try {
      callback(value)
    } catch (error) {
      throw asTensorSwapError(error)
    }
  }
}
