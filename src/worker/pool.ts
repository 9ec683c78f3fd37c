import { randomBytes } from 'node:crypto'
import { availableParallelism } from 'node:os'
import type { EventLoopUtilization } from 'node:perf_hooks'
import type { Worker } from 'node:worker_threads'
import type { ElementChanges } from '../codec/delta-changes.js'
import { messageOf, TensorSwapError } from '../errors.js'
import { createPace, Pacer } from '../lane/pacer.js'
import { atOnce, inSlices, isSliceOver, type Sliced } from '../slices.js'
import { BATCH_BYTES } from '../store/blocks/block-io.js'
import type { PassJob, PassResult } from '../store/blocks/block-pass.js'
import type { BlockDelta, PatchJob } from '../store/blocks/block-patch.js'
import type { Hasher } from '../store/blocks/hasher.js'
import type { BlockChecks, Holding, ModelTable } from '../store/blocks/holding.js'
import type { Window } from '../store/blocks/window.js'
import { createWriteClock, isWriteSlow } from '../store/blocks/write-clock.js'
import type { HashingThread } from '../store/partial/hash-pass.js'
import { hasSpareRoom, startThread } from './address-space.js'
import { CodedKeeper } from './coded-keeper.js'
import type {
  Copied,
  Delivery,
  FromWorker,
  LaneCommand,
  LaneEvent,
  ReceivedLeaves,
  ToWorker,
  WorkerCalls,
  WorkerData,
} from './messages.js'

const MAX_THREADS = 8
const SAMPLE_LOAD_MS = 250
const LOAD = { busyOver: 0.9, freeUnder: 0.7 }

/** Finds a thread's entry file. The path works because this module lies two folders deep in dist/ and in the bundle. */
export function builtFile(path: string): URL {
  return new URL(`../../dist/${path}`, import.meta.url)
}

/** The main thread's handle on a lane. */
export interface LanePort {
  onEvent: (event: LaneEvent) => void
  post(command: LaneCommand): void
}

/** The buffer in a message that is transferred to the worker instead of being copied. */
function transferredBuffer(message: ToWorker): ArrayBufferLike | undefined {
  if (message.type === 'feed') return message.bytes.buffer
  if (message.type === 'recycle') return message.buffer
  if (message.type === 'call' && message.method === 'receiveLeaves') return (message.args[1] as Uint8Array[])[0]?.buffer
  return undefined
}

type CommonData = Omit<WorkerData, 'writeClock'>

/** The main thread's handle on one worker thread. */
class Thread {
  readonly lanes = new Map<number, LanePort>()
  readonly calls = new Map<number, { resolve(value: never): void; reject(error: Error): void }>()
  readonly writeClock = createWriteClock()
  readonly #worker: Worker
  /** Messages that wait for a later turn of the event loop. */
  readonly #backlog: FromWorker[] = []
  #lastCall = 0
  #sampled: EventLoopUtilization | undefined

  constructor(common: CommonData, onDeath: () => void) {
    const workerData: WorkerData = { ...common, writeClock: this.writeClock }
    // Little is allocated on a worker's heap, and a small nursery frees the buffers of received records sooner.
    const resourceLimits = { maxYoungGenerationSizeMb: 6 }
    this.#worker = startThread(builtFile('worker/thread.cjs'), { workerData, resourceLimits })
    this.#worker.on('message', (message: FromWorker) => this.#take(message))
    let cause: unknown
    this.#worker.on('error', (error) => {
      cause = error
    })
    // A thread can also end with no error, and whoever waits on it must not wait for ever.
    this.#worker.on('exit', (status) => {
      atOnce(this.#receiveBacklog())
      onDeath()
      const why = cause === undefined ? `it ended with status ${status}` : messageOf(cause)
      this.#fail(new TensorSwapError('INTERNAL', `a worker thread failed: ${why}`, { cause }))
    })
  }

  /** The share of the time since the last call that the thread spent working. */
  sampleLoad(): number {
    const { performance } = this.#worker
    const [before, now] = [this.#sampled, performance.eventLoopUtilization()]
    this.#sampled = now
    return before === undefined ? 0 : performance.eventLoopUtilization(now, before).utilization || 0
  }

  post(message: ToWorker): void {
    const moved = transferredBuffer(message)
    this.#worker.postMessage(message, moved ? [moved as ArrayBuffer] : [])
  }

  call<Method extends keyof WorkerCalls>(
    method: Method,
    ...args: Parameters<WorkerCalls[Method]>
  ): Promise<ReturnType<WorkerCalls[Method]>> {
    return new Promise((resolve, reject) => {
      this.calls.set(++this.#lastCall, { resolve, reject })
      this.post({ type: 'call', id: this.#lastCall, method, args })
    })
  }

  recycle(delivery: Delivery | undefined): void {
    const buffer = delivery?.data?.buffer as ArrayBuffer | undefined
    if (buffer?.byteLength === BATCH_BYTES) this.post({ type: 'recycle', buffer })
  }

  async stop(): Promise<void> {
    this.#fail(stopped())
    await this.#worker.terminate()
  }

  /** Node hands over up to 1,000 messages in one turn, and each may tell of a frame full of tiny blocks. */
  #take(message: FromWorker): void {
    if (this.#backlog.length === 0 && !isSliceOver()) this.#receive(message)
    else if (this.#backlog.push(message) === 1) void inSlices(this.#receiveBacklog())
  }

  *#receiveBacklog(): Sliced<void> {
    for (let message = this.#backlog.shift(); message !== undefined; message = this.#backlog.shift()) {
      this.#receive(message)
      yield
    }
  }

  #receive(message: FromWorker): void {
    if (message.type === 'result') {
      const call = this.calls.get(message.id)
      this.calls.delete(message.id)
      if (message.error === undefined) call?.resolve(message.value as never)
      else call?.reject(new TensorSwapError(message.error.code, message.error.message))
      return
    }
    const lane = this.lanes.get(message.lane)
    if (message.type === 'closed') this.lanes.delete(message.lane)
    lane?.onEvent(message)
    if (message.type === 'heard') this.recycle(message.delivery)
  }

  #fail(error: TensorSwapError): void {
    for (const call of this.calls.values()) call.reject(error)
    for (const lane of this.lanes.values()) lane.onEvent({ type: 'closed', reason: error.message })
    this.calls.clear()
    this.lanes.clear()
  }
}

function stopped(): TensorSwapError {
  return new TensorSwapError('CLOSED', 'the peer has been stopped')
}

/** The threads that hash, read, write and run lanes. They start as they are needed, at most one a core. */
export class WorkerPool implements Hasher {
  readonly maxThreads = Math.min(availableParallelism(), MAX_THREADS)
  readonly laneSeed: Uint8Array = randomBytes(32)
  /** Holds the main thread's own uploads to the rate limit. It is undefined if there is no limit. */
  readonly uploadPacer: Pacer | undefined
  readonly codedKeeper = new CodedKeeper((keeping) => {
    for (const thread of this.#threads) thread.post({ type: 'call', id: 0, method: 'keepCoded', args: [keeping] })
  })
  readonly #workerData: CommonData
  readonly #threads = new Set<Thread>()
  readonly #models = new Map<number, ModelTable>()
  readonly #holdings = new Map<number, Holding>()
  readonly #windows = new Map<number, Window>()
  /** It drops below `maxThreads` once the address space has no room for another thread. */
  #threadLimit = this.maxThreads
  #lastLane = 0
  #load = { isBusy: false, sampledAt: 0 }
  #isStopped = false

  constructor(maxUploadBytesPerSecond?: number) {
    const uploadPace = maxUploadBytesPerSecond === undefined ? undefined : createPace(maxUploadBytesPerSecond)
    this.uploadPacer = uploadPace && new Pacer(uploadPace)
    this.#workerData = { laneSeed: this.laneSeed, uploadPace }
  }

  /** Whether some thread has lately had no time to spare, for the processor or the disk. */
  get isBusy(): boolean {
    const now = performance.now()
    if (now - this.#load.sampledAt >= SAMPLE_LOAD_MS) {
      const load = Math.max(0, ...[...this.#threads].map((thread) => thread.sampleLoad()))
      this.#load = { isBusy: load > (this.#load.isBusy ? LOAD.freeUnder : LOAD.busyOver), sampledAt: now }
    }
    return this.#load.isBusy
  }

  /** Whether some thread is in a long write, to a slow disk or of a block with many places, and so reads no lane. */
  get isHeldUp(): boolean {
    return [...this.#threads].some(({ writeClock }) => isWriteSlow(writeClock))
  }

  /** Starts threads ahead of need, until there are this many or there is no room for more. */
  warmUp(count = 1): void {
    if (this.#threads.size === 0) this.#start()
    while (this.#threads.size < Math.min(count, this.#threadLimit) && hasSpareRoom(this.#threads.size)) this.#start()
  }

  hashFile(path: string, offset: number, lengths: Uint32Array): Promise<Uint8Array> {
    return this.#leastBusy('calls').call('hashFile', path, offset, lengths)
  }

  checkFile(path: string, offset: number, checks: BlockChecks, isUncached: boolean): Promise<Uint8Array> {
    return this.#leastBusy('calls').call('checkFile', path, offset, checks, isUncached)
  }

  async passBlocks(job: PassJob): Promise<PassResult> {
    return this.#leastBusy('calls').call('passBlocks', job)
  }

  async patchBlocks(job: PatchJob): Promise<Uint8Array> {
    return this.#leastBusy('calls').call('patchBlocks', job)
  }

  async listChanges(spool: number, blocks: BlockDelta[]): Promise<ElementChanges> {
    return this.#leastBusy('calls').call('listChanges', spool, blocks)
  }

  /** The payload is at most a block's worth of bytes, in shared memory. */
  async hashBatch(lengths: Uint32Array, payload: Uint8Array): Promise<Uint8Array> {
    return this.#leastBusy('calls').call('hashBatch', lengths, payload)
  }

  async deliverBatch(modelId: number, blocks: number[], payload: Uint8Array): Promise<Delivery | undefined> {
    return this.#leastBusy('calls').call('deliverBatch', modelId, blocks, payload)
  }

  hashingThread(): HashingThread {
    const thread = this.#leastBusy('calls')
    return {
      step: async (step) => {
        if (!this.#threads.has(thread)) throw stopped()
        return thread.call('stepHash', step)
      },
      drop: (id) => thread.post({ type: 'call', id: 0, method: 'dropHash', args: [id] }),
    }
  }

  /** The leaves must lie in one buffer, which is transferred to a worker and comes back in the result. */
  async receiveLeaves(modelIds: number[], leaves: Uint8Array[]): Promise<ReceivedLeaves> {
    return this.#leastBusy('calls').call('receiveLeaves', modelIds, leaves)
  }

  async readLeaves(holding: Holding, blocks: number[]): Promise<ReturnType<WorkerCalls['readLeaves']>> {
    return this.#leastBusy('calls').call('readLeaves', holding.id, blocks)
  }

  /** The deliveries' bytes are valid only while `use` runs. */
  async copy(holding: Holding, blocks: number[], use: (copied: Copied) => void): Promise<void> {
    const thread = this.#leastBusy('calls')
    const copied = await thread.call('copy', holding.id, blocks)
    use(copied)
    for (const delivery of copied.deliveries) thread.recycle(delivery)
  }

  /** This and the next five methods resolve once every thread has made the change. */
  async addModel(model: ModelTable): Promise<void> {
    this.#models.set(model.id, model)
    await this.#callAll('addModel', model)
  }

  async dropModel(id: number): Promise<void> {
    this.#models.delete(id)
    await this.#callAll('dropModel', id)
  }

  async addHolding(holding: Holding): Promise<void> {
    this.#holdings.set(holding.id, holding)
    await this.#callAll('addHolding', holding)
  }

  async dropHolding(id: number): Promise<void> {
    this.#holdings.delete(id)
    await this.#callAll('dropHolding', id)
  }

  async addWindow(window: Window): Promise<void> {
    this.#windows.set(window.id, window)
    await this.#callAll('addWindow', window)
  }

  /** A thread that fails has stopped writing too, and the others are still waited for. */
  async dropWindow(id: number): Promise<void> {
    this.#windows.delete(id)
    await Promise.allSettled([...this.#threads].map((thread) => thread.call('dropWindow', id)))
  }

  /** Has every thread close the holding's files, which is when a network file system reports failed writes. */
  async flush(holding: Holding): Promise<void> {
    await this.#callAll('closeFiles', holding.id)
  }

  /** Resolves once every thread has finished what it was doing. */
  async catchUp(): Promise<void> {
    await this.#callAll('catchUp')
  }

  /** The bytes of a `heard` event's delivery are valid only while `onEvent` runs. */
  openLane(first: LaneCommand, onEvent: LanePort['onEvent']): LanePort {
    const thread = this.#leastBusy('lanes')
    const lane = ++this.#lastLane
    const port: LanePort = { onEvent, post: (command) => thread.post({ ...command, lane }) }
    thread.lanes.set(lane, port)
    port.post(first)
    return port
  }

  async stop(): Promise<void> {
    this.#isStopped = true
    const threads = [...this.#threads]
    this.#threads.clear()
    await Promise.all(threads.map((thread) => thread.stop()))
  }

  async #callAll<Method extends keyof WorkerCalls>(
    method: Method,
    ...args: Parameters<WorkerCalls[Method]>
  ): Promise<void> {
    await Promise.all([...this.#threads].map((thread) => thread.call(method, ...args)))
  }

  /** The thread with the fewest calls or lanes. A new one is started if all have some and there is room. */
  #leastBusy(kind: 'calls' | 'lanes'): Thread {
    const load = (thread: Thread): number => thread[kind].size
    const [least] = [...this.#threads].sort((a, b) => load(a) - load(b))
    if (least === undefined) return this.#start()
    if (load(least) === 0 || this.#threads.size >= this.#threadLimit) return least
    if (hasSpareRoom(this.#threads.size)) return this.#start()
    this.#threadLimit = this.#threads.size
    return least
  }

  #start(): Thread {
    if (this.#isStopped) throw stopped()
    const thread = new Thread(this.#workerData, () => this.#threads.delete(thread))
    this.#threads.add(thread)
    // These need no answer: whatever the thread is asked next comes after them.
    for (const model of this.#models.values()) thread.post({ type: 'call', id: 0, method: 'addModel', args: [model] })
    for (const held of this.#holdings.values()) thread.post({ type: 'call', id: 0, method: 'addHolding', args: [held] })
    for (const each of this.#windows.values()) thread.post({ type: 'call', id: 0, method: 'addWindow', args: [each] })
    thread.post({ type: 'call', id: 0, method: 'keepCoded', args: [this.codedKeeper.keeping] })
    return thread
  }
}
