import { BLOCK_BYTES } from '../dag/cut.js'
import type { MemoryBudget } from '../exchange/read-ahead.js'
import type { CodedKeeping } from './messages.js'

/** Most blocks are passed on before 36 more have arrived, and this holds that many of bf16. */
const MAX_CACHE_BYTES = 24 * BLOCK_BYTES
/** The rest of the memory budget stays free for read-ahead. */
const MAX_BUDGET_SHARE = 0.25
/** A smaller cache would overwrite its blocks before anyone had asked for them. */
const MIN_CACHE_BYTES = 4 * BLOCK_BYTES

/** The main thread's side of the cache of coded blocks. It takes memory only while some neighbour could be served from it. */
export class CodedKeeper {
  /** What the workers were last told. */
  keeping: CodedKeeping | undefined
  readonly #tell: (keeping: CodedKeeping | undefined) => void
  /** The sessions that are sent coded blocks and still lack some, with the id of each one's model. */
  readonly #recipients = new Map<object, number>()
  /** It is made once, because V8 is slow to collect shared memory. The workers free its pages instead. */
  #memory: SharedArrayBuffer | undefined

  constructor(tell: (keeping: CodedKeeping | undefined) => void) {
    this.#tell = tell
  }

  /** Says whether a session is a recipient now. `budget` must always be the same one. */
  update(session: object, modelId: number, isRecipient: boolean, budget: MemoryBudget): void {
    const hasChanged = isRecipient !== this.#recipients.has(session)
    if (isRecipient) this.#recipients.set(session, modelId)
    else this.#recipients.delete(session)
    const bytes = Math.min(MAX_CACHE_BYTES, Math.floor(budget.limitBytes * MAX_BUDGET_SHARE))
    const isNeeded = this.#recipients.size > 0
    if (this.keeping === undefined) {
      if (!isNeeded || bytes < MIN_CACHE_BYTES || bytes > budget.freeBytes) return
      budget.usedBytes += bytes
    } else if (!hasChanged) return
    else if (!isNeeded) budget.usedBytes -= bytes
    this.#memory ??= new SharedArrayBuffer(bytes)
    const recipients = new Map<number, number>()
    for (const id of this.#recipients.values()) recipients.set(id, (recipients.get(id) ?? 0) + 1)
    this.keeping = isNeeded ? { memory: this.#memory, recipients } : undefined
    this.#tell(this.keeping)
  }
}
