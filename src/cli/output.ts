import { errnoOf, type TensorSwapError } from '../errors.js'
import type { Progress } from '../index.js'
import { loggable, printable } from '../printable.js'
import { diskError } from '../store/disk-error.js'
import { counted, spelledSize, spelledTime } from './units.js'

const DRAW_EVERY_MS = 250
/** Where standard error is no terminal, progress is a line this often. */
const LINE_EVERY_MS = 10_000
const RATE_WINDOW_MS = 3000
const BAR_WIDTH = 24

export interface Meter {
  update(progress: Progress): void
  stop(): void
}

/** Results go to standard output, as text or as JSON events. Everything else goes to standard error. */
export class Output {
  readonly isJson: boolean
  /** Whether whoever read standard output has stopped, as `head` does. */
  hasLostReader = false
  /** Set once a result has been lost for any other reason, such as a full disk. */
  failure: TensorSwapError | undefined
  #hasBar = false

  constructor(isJson: boolean) {
    this.isJson = isJson
  }

  /** Keeps a stream that cannot be written from ending the process, which may be serving or fetching. */
  outliveStreams(): void {
    // There is nowhere left to tell of this.
    process.stderr.on('error', () => {})
    process.stdout.on('error', (error) => {
      if (errnoOf(error) === 'EPIPE') this.hasLostReader = true
      else if (this.failure === undefined) {
        this.failure = diskError(error, 'write to standard output')
        process.stderr.write(`warning: ${this.failure.message}\n`)
      }
    })
  }

  /** Prints the event under `--json`, and else the text, if there is any. */
  result(event: { event: string } & Record<string, unknown>, text?: string): void {
    this.#clearBar()
    if (this.isJson) process.stdout.write(`${printable(JSON.stringify(event))}\n`)
    else if (text !== undefined) process.stdout.write(`${printable(text)}\n`)
  }

  /** Prints further lines of a result. Under `--json` its event has said it all, so they are left out. */
  details(lines: string[]): void {
    this.#clearBar()
    if (!this.isJson) for (const line of lines) process.stdout.write(`${printable(line)}\n`)
  }

  note(text: string): void {
    this.#clearBar()
    if (!this.isJson) process.stderr.write(`${loggable(text)}\n`)
  }

  warn(text: string): void {
    const message = loggable(text)
    this.result({ event: 'warning', message })
    process.stderr.write(`warning: ${message}\n`)
  }

  fail({ code, message, retryable }: TensorSwapError): void {
    this.result({ event: 'error', code, message, retryable })
    process.stderr.write(`error: ${message} [${code}]\n`)
  }

  /** For a terminal. The line stays until anything else is printed. */
  showLine(line: string): void {
    process.stderr.write(`\r${printable(line).slice(0, (process.stderr.columns || 120) - 1)}\x1b[K`)
    this.#hasBar = true
  }

  /** Shows progress at a steady pace, so that a stall shows as one. */
  meter(phase: 'hashing' | 'fetching' | 'verifying', sessions?: () => number): Meter {
    let progress: Progress | undefined
    let samples: { at: number; bytes: number }[] = []
    let linedAt = performance.now()
    const draw = (): void => {
      if (progress === undefined) return
      const now = performance.now()
      samples = [...samples.filter(({ at }) => now - at < RATE_WINDOW_MS), { at: now, bytes: progress.doneBytes }]
      const bytesPerSecond = ((progress.doneBytes - samples[0].bytes) * 1000) / Math.max(now - samples[0].at, 1)
      const sources = sessions && countSources(progress, sessions())
      if (this.isJson) {
        this.result({
          event: 'progress',
          phase,
          ...progress,
          bytesPerSecond: Math.round(bytesPerSecond),
          sources,
        })
      } else if (process.stderr.isTTY) {
        const filled = Math.floor(BAR_WIDTH * shareOf(progress))
        const leastColumns = progress.originBytes === undefined ? 100 : 140
        const bar = process.stderr.columns < leastColumns ? '' : `[${'='.repeat(filled).padEnd(BAR_WIDTH)}] `
        const isNarrow = process.stderr.columns < 110 && progress.originBytes !== undefined
        const line = `${phase} ${bar}${describe(progress, bytesPerSecond, sources, isNarrow)}`
        this.showLine(line)
      } else if (now - linedAt >= LINE_EVERY_MS) {
        linedAt = now
        this.note(`${phase} ${describe(progress, bytesPerSecond, sources)}`)
      }
    }
    const timer = setInterval(draw, DRAW_EVERY_MS)
    return {
      update: (latest) => {
        // The share or save that follows a download counts the same bytes again.
        if (latest.originBytes === undefined && (progress?.originBytes || progress?.peerBytes)) return
        // The count starts again when a daemon retries.
        if (progress === undefined || latest.doneBytes < progress.doneBytes)
          samples = [{ at: performance.now(), bytes: latest.doneBytes }]
        progress = latest
      },
      stop: () => {
        clearInterval(timer)
        if (this.isJson && phase === 'fetching') draw()
        this.#clearBar()
      },
    }
  }

  #clearBar(): void {
    if (this.#hasBar) process.stderr.write('\r\x1b[K')
    this.#hasBar = false
  }
}

function shareOf({ doneBytes, totalBytes }: Progress): number {
  return totalBytes === 0 ? 1 : Math.min(1, doneBytes / totalBytes)
}

/** An origin is a source once it has sent something, and also while there is no other. */
function countSources({ originBytes }: Progress, sessions: number): number {
  return originBytes === undefined ? sessions : Math.max(1, sessions + Number(originBytes > 0))
}

/** Undefined unless the files come by a name at an origin. */
export function describeSources({ originBytes, peerBytes = 0 }: Partial<Progress>): string | undefined {
  if (originBytes === undefined) return undefined
  return `${spelledSize(originBytes)} from the origin, ${spelledSize(peerBytes)} from peers`
}

function describe(progress: Progress, bytesPerSecond: number, sources: number | undefined, isNarrow = false): string {
  const { totalBytes, doneBytes, originBytes = 0, peerBytes = 0 } = progress
  const leftBytes = totalBytes - doneBytes
  const rate = isNarrow ? '' : `${spelledSize(bytesPerSecond)}/s, `
  const pace = bytesPerSecond > 0 ? `${rate}${spelledTime(leftBytes / bytesPerSecond)} left` : 'stalled'
  const parts = [
    `${Math.floor(100 * shareOf(progress))}% of ${spelledSize(totalBytes)}`,
    leftBytes > 0 ? pace : 'finishing',
    isNarrow ? `origin ${spelledSize(originBytes)}, peers ${spelledSize(peerBytes)}` : describeSources(progress),
    sources === undefined || isNarrow ? undefined : counted(sources, 'source'),
  ]
  return parts.filter((part) => part !== undefined).join(', ')
}

/** What every command is given. */
export interface Run {
  output: Output
  /** Aborts on SIGINT and SIGTERM. */
  signal: AbortSignal
}
