import { abortError, TensorSwapError } from '../errors.js'
import type { MemoryBudget } from '../exchange/read-ahead.js'
import type { Fetcher } from '../swarm/fetcher.js'
import type { CallOptions } from './api.js'
import type { Assembly } from './assembly.js'
import { BlockRead, piecesOf, type Urgency } from './block-read.js'
import { progressCounter } from './progress.js'

/** Dependencies that no caller has asked for yet may fill this share of the memory budget. The rest is for loops. */
const KEPT_SHARE = 0.5

/** A tensor, a slice of one or a file that is read into memory. */
export interface ReadTarget {
  name: string
  /** Its place in computation order. */
  order: number
  assembly(): Assembly
}

/** One call of `model.tensor` or `model.file`. */
export interface TensorCall extends CallOptions {
  target: ReadTarget
  /** Whether the target is a whole tensor. Only a whole one satisfies a dependency on its name. */
  isWhole: boolean
  priority: number
  deadline: number
  dependsOn: ReadTarget[]
  signal: AbortSignal
}

/** One tensor that a caller awaits, or that another such tensor depends on. */
class PendingTensor {
  readonly target: ReadTarget
  readonly assembly: Assembly
  readonly needs = new Set<PendingTensor>()
  readonly neededBy = new Set<PendingTensor>()
  caller: (TensorCall & { count(bytes: number): void; settle(error?: TensorSwapError): void }) | undefined
  read: BlockRead | undefined
  urgency: Urgency | undefined
  arrivedBytes = 0
  hasArrived = false

  constructor(target: ReadTarget) {
    this.target = target
    this.assembly = target.assembly()
  }

  /**
   * The highest priority, earliest deadline and earliest order of its own caller and of the tensors that depend on it.
   */
  inheritedUrgency(): Urgency {
    const { priority = Number.NEGATIVE_INFINITY, deadline = Number.POSITIVE_INFINITY } = this.caller ?? {}
    const urgency = { priority, deadline, order: this.target.order }
    for (const { urgency: above = urgency } of this.neededBy) {
      urgency.priority = Math.max(urgency.priority, above.priority)
      urgency.deadline = Math.min(urgency.deadline, above.deadline)
      urgency.order = Math.min(urgency.order, above.order)
    }
    return urgency
  }
}

/** The single tensors and files that one model's callers await, and the dependencies between them. */
export class TensorCalls {
  readonly #fetcher: Fetcher
  readonly #memory: MemoryBudget
  readonly #pending = new Map<string, PendingTensor>()
  /** Tensors that have been returned to a caller. A later dependency on one of them is already satisfied. */
  readonly #delivered = new Set<string>()
  /** Dependencies that have arrived before anyone asked for them, oldest first. */
  readonly #kept = new Map<string, Uint8Array<ArrayBuffer>>()
  #keptBytes = 0

  constructor(fetcher: Fetcher, memory: MemoryBudget) {
    this.#fetcher = fetcher
    this.#memory = memory
  }

  /** Resolves once the target and all that it depends on are here. */
  fetch(call: TensorCall): Promise<Uint8Array<ArrayBuffer>> {
    const { target, isWhole, signal } = call
    const known = isWhole ? this.#pending.get(target.name) : undefined
    const node = known !== undefined && known.caller === undefined ? known : new PendingTensor(target)
    const needs = call.dependsOn
      .filter(({ name }) => name === target.name || !(this.#delivered.has(name) || this.#kept.has(name)))
      .map((need) => (need.name === target.name ? node : (this.#pending.get(need.name) ?? new PendingTensor(need))))
    if (needs.includes(node) || (node.neededBy.size > 0 && reaches(needs, node))) {
      throw new TensorSwapError('BAD_GRAPH', `${target.name} depends on itself, through dependsOn`)
    }

    const kept = isWhole ? this.#takeKept(target.name) : undefined
    const count = progressCounter(node.assembly.byteLength, call.onProgress)
    if (kept !== undefined) node.hasArrived = true
    if (kept !== undefined || node.arrivedBytes > 0) count(kept?.length ?? node.arrivedBytes)
    return new Promise((resolve, reject) => {
      const settle = (error?: TensorSwapError): void => {
        if (node.caller?.settle !== settle) return
        node.caller = undefined
        if (error === undefined) resolve(kept ?? node.assembly.data)
        else reject(error)
      }
      node.caller = { ...call, count, settle }
      signal.addEventListener('abort', () => {
        if (node.caller?.settle !== settle) return
        settle(abortError(signal))
        this.#update([node])
      })
      for (const need of needs) {
        node.needs.add(need)
        need.neededBy.add(node)
      }
      for (const added of isWhole ? [...needs, node] : needs) {
        if (!this.#pending.has(added.target.name)) this.#pending.set(added.target.name, added)
      }
      // Dependencies are asked for first, so that they also win a tie.
      node.urgency = node.inheritedUrgency()
      this.#update(needs)
      node.urgency = undefined
      this.#update([node])
      this.#complete(node)
    })
  }

  close(): void {
    for (const name of this.#kept.keys()) this.#takeKept(name)
  }

  /** Passes changes of urgency down the dependencies, and drops what nobody needs any more. */
  #update(changed: PendingTensor[]): void {
    const stack = changed.toReversed()
    for (let node = stack.pop(); node !== undefined; node = stack.pop()) {
      if (node.caller === undefined && node.neededBy.size === 0) {
        stack.push(...node.needs)
        this.#remove(node)
        continue
      }
      const [old, urgency] = [node.urgency, node.inheritedUrgency()]
      if (old?.priority === urgency.priority && old.deadline === urgency.deadline) continue
      node.urgency = urgency
      if (node.read !== undefined) node.read.rerank(urgency)
      else if (!node.hasArrived) node.read = this.#read(node, urgency)
      stack.push(...node.needs)
    }
  }

  #read(node: PendingTensor, urgency: Urgency): BlockRead {
    return new BlockRead(this.#fetcher, piecesOf(node.assembly), urgency, {
      arrived: (_, bytes) => {
        node.arrivedBytes += bytes
        node.caller?.count(bytes)
      },
      done: () => {
        node.hasArrived = true
        this.#complete(node)
      },
      fail: (error) => this.#fail(node, error),
    })
  }

  #complete(first: PendingTensor): void {
    const stack = [first]
    for (let node = stack.pop(); node !== undefined; node = stack.pop()) {
      if (!node.hasArrived || node.needs.size > 0 || (node.caller === undefined && node.neededBy.size === 0)) continue
      if (node.caller === undefined) this.#keep(node.target.name, node.assembly.data)
      else if (node.caller.isWhole) this.#delivered.add(node.target.name)
      node.caller?.settle()
      stack.push(...node.neededBy)
      this.#remove(node)
    }
  }

  #fail(first: PendingTensor, error: TensorSwapError): void {
    const failed = new Set([first])
    for (const node of failed) for (const dependent of node.neededBy) failed.add(dependent)
    const needs = [...failed].flatMap((node) => [...node.needs])
    for (const node of failed) {
      node.caller?.settle(error)
      this.#remove(node)
    }
    this.#update(needs)
  }

  #remove(node: PendingTensor): void {
    node.read?.cancel()
    if (this.#pending.get(node.target.name) === node) this.#pending.delete(node.target.name)
    for (const need of node.needs) need.neededBy.delete(node)
    for (const dependent of node.neededBy) dependent.needs.delete(node)
    node.needs.clear()
    node.neededBy.clear()
  }

  #keep(name: string, data: Uint8Array<ArrayBuffer>): void {
    this.#takeKept(name)
    const limitBytes = this.#memory.limitBytes * KEPT_SHARE
    if (data.length > limitBytes) return
    const fits = (): boolean => this.#keptBytes + data.length <= limitBytes && data.length <= this.#memory.freeBytes
    for (const oldest of this.#kept.keys()) if (!fits()) this.#takeKept(oldest)
    if (!fits()) return
    this.#kept.set(name, data)
    this.#keptBytes += data.length
    this.#memory.usedBytes += data.length
  }

  #takeKept(name: string): Uint8Array<ArrayBuffer> | undefined {
    const data = this.#kept.get(name)
    this.#kept.delete(name)
    this.#keptBytes -= data?.length ?? 0
    this.#memory.usedBytes -= data?.length ?? 0
    return data
  }
}

function reaches(from: PendingTensor[], to: PendingTensor): boolean {
  const seen = new Set(from)
  for (const node of seen) for (const need of node.needs) seen.add(need)
  return seen.has(to)
}
