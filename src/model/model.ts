import { join, resolve } from 'node:path'
import { badArgument, checkDuration, checkFolder, checkKeys, checkStrings } from '../arguments.js'
import type { Manifest, ManifestFile } from '../dag/manifest.js'
import type { EinsumGraph } from '../einsum/index.js'
import { type TensorSwapError, throwIfAborted } from '../errors.js'
import type { MemoryBudget, Watermarks } from '../exchange/read-ahead.js'
import type { Contact } from '../host/address.js'
import { INSPECT } from '../printable.js'
import { borrowedLayouts } from '../store/blocks/borrow.js'
import type { FileLayout } from '../store/blocks/holding.js'
import type { Window } from '../store/blocks/window.js'
import { readIfSame } from '../store/fetched/local-copy.js'
import type { PlannedFile } from '../store/fetched/planned-file.js'
import { NOTHING_ARRIVED } from '../swarm/arrived.js'
import type { Content } from '../swarm/content.js'
import type { Swarm } from '../swarm/swarm.js'
import type * as api from './api.js'
import { Assembly, contiguous, sliced } from './assembly.js'
import { abortOnReturn } from './disposable.js'
import { Flow } from './flow.js'
import { type FlowRequest, flowItems } from './flow-items.js'
import { fillKept } from './kept-model.js'
import { Lifetime } from './lifetime.js'
import type { Listing, OrderedTensor } from './listing.js'
import { type Located, locate } from './locate.js'
import { type LoopPlan, runLoop } from './loop.js'
import type { LoopLimiter } from './loop-limiter.js'
import { assemblyOf, planChunks, planLayers, planRange, planSteps, planStream } from './loop-plans.js'
import { OpenWindow } from './open-window.js'
import { priorityOf, watermarksOf } from './options.js'
import {
  type ModelPick,
  planTaken,
  type SavedFolder,
  type SaveResources,
  save,
  takenByEarlier,
  takenFrom,
} from './save.js'
import { type ReadTarget, TensorCalls } from './tensor-calls.js'

const FETCH_OPTIONS = ['signal', 'onProgress', 'priority']
const LOOP_OPTIONS = [...FETCH_OPTIONS, 'backpressure']
const STREAM_OPTIONS = [...LOOP_OPTIONS, 'order', 'tensors', 'layers']

/** What all the open models of one peer share. */
export interface ModelResources extends SaveResources {
  memory: MemoryBudget
  loops: LoopLimiter
  settings: SaveResources['settings'] & { watermarks: Watermarks; onWarning(message: string): void }
}

/** An open model's use of its swarm. */
export interface SwarmLease {
  /** The peers that the ticket names. */
  peers: Contact[]
  /** Where other models on this machine hold blocks that this one may copy. */
  borrow(): FileLayout[]
  release(): Promise<void>
}

/** A model that a caller has opened. */
export class OpenModel implements api.Model {
  readonly swarm: Swarm
  /** What came over the network before the model was opened. Its next save reports that too. */
  arrived = NOTHING_ARRIVED
  readonly #root: string
  readonly #content: Content
  readonly #listing: Listing
  readonly #lease: SwarmLease
  readonly #resources: ModelResources
  readonly #lifetime = new Lifetime()
  readonly #calls: TensorCalls
  /** The folders saved to, which are served until the model closes. */
  readonly #saved = new Map<string, SavedFolder>()
  #files: Map<string, api.FileMetadata> | undefined
  #closing: Promise<void> | undefined

  constructor(swarm: Swarm, content: Content, listing: Listing, lease: SwarmLease, resources: ModelResources) {
    this.#root = swarm.root.toString()
    this.swarm = swarm
    this.#content = content
    this.#listing = listing
    this.#lease = lease
    this.#resources = resources
    this.#calls = new TensorCalls(content.fetcher, resources.memory)
  }

  /** Logging a model must not print its swarm, which holds the secret. */
  [INSPECT](): object {
    return { root: this.root }
  }

  get root(): string {
    return this.#root
  }

  /** `root`, but undefined where that would throw. */
  get knownRoot(): string | undefined {
    return this.root
  }

  get manifest(): Manifest {
    return this.#content.manifest
  }

  get peers(): Contact[] {
    return this.#lease.peers
  }

  get savedLayouts(): FileLayout[] {
    return [...this.#saved.values()].flatMap(({ holding }) => borrowedLayouts(holding, (block) => block))
  }

  get savedPaths(): string[] {
    return this.savedLayouts.map(({ file }) => file.name)
  }

  get files(): ReadonlyMap<string, api.FileMetadata> {
    this.#files ??= this.#listing.fileMetadata
    return this.#files
  }

  get tensors(): ReadonlyMap<string, api.TensorMetadata> {
    return this.#listing.tensorMetadata
  }

  /** `tensors`, for a process that must go on answering others meanwhile. */
  describeTensors(): Promise<ReadonlyMap<string, api.TensorMetadata>> {
    return this.#listing.describeTensors()
  }

  async file(path: string, options: api.FetchOptions = {}): Promise<Uint8Array<ArrayBuffer>> {
    checkKeys('file', options, FETCH_OPTIONS)
    return this.#fetchFile(this.#listing.file(path), options)
  }

  /**
   * Must be called before any question about tensors. It fetches a config only if the model has several sets of
   * weights, and closes the model if it fails.
   */
  async chooseWeights({ signal, variant }: api.OpenOptions): Promise<void> {
    try {
      await this.#listing.readConfigs((file) => this.#fetchFile(file, { signal, priority: 'high' }))
      await this.#listing.prepare()
      // The variant decides which files the model has, so one that it lacks is refused here.
      if (variant !== undefined) void this.files
    } catch (error) {
      await this.close()
      throw error
    }
  }

  async #fetchFile(file: ManifestFile, options: api.FetchOptions): Promise<Uint8Array<ArrayBuffer>> {
    const target = {
      name: file.path,
      order: 0,
      assembly: () => new Assembly(file.path, file, contiguous(0, file.size)),
    }
    const call = { ...options, target, isWhole: false, priority: priorityOf(options.priority), dependsOn: [] }
    return this.#lifetime.run(options.signal, (signal) =>
      this.#calls.fetch({ ...call, deadline: Number.POSITIVE_INFINITY, signal }),
    )
  }

  async tensor(nameOrCid: string, options: api.TensorOptions = {}): Promise<api.Tensor> {
    checkKeys('tensor', options, [...FETCH_OPTIONS, 'deadlineMs', 'slice', 'dependsOn'])
    const { deadlineMs, slice, dependsOn = [], onProgress } = options
    const deadline =
      deadlineMs === undefined
        ? Number.POSITIVE_INFINITY
        : performance.now() + checkDuration('deadlineMs', deadlineMs, -(2 ** 31))
    const entry = this.#listing.tensor(nameOrCid)
    const part = slice === undefined ? undefined : sliced(entry, slice)
    const target = this.#targetOf(entry)
    if (part !== undefined) target.assembly = () => new Assembly(entry.name, this.#listing.fileOf(entry), part.region)
    const needs = new Set(checkStrings('dependsOn', dependsOn).map((name) => this.#listing.tensor(name)))
    const call = { target, isWhole: part === undefined, priority: priorityOf(options.priority), deadline, onProgress }
    const data = await this.#lifetime.run(options.signal, (signal) =>
      this.#calls.fetch({ ...call, dependsOn: [...needs].map((need) => this.#targetOf(need)), signal }),
    )
    const lateMs = performance.now() - deadline
    const tensor = { name: entry.name, dtype: entry.dtype, shape: part?.shape ?? [...entry.shape], data }
    return lateMs > 0 ? { ...tensor, lateMs } : tensor
  }

  stream(options: api.StreamOptions = {}): AsyncGenerator<api.Tensor, void> {
    return this.#loop('stream', options, STREAM_OPTIONS, () => planStream(this.#listing, options))
  }

  layers(options: api.StreamOptions = {}): AsyncGenerator<api.Layer, void> {
    return this.#loop('layers', options, STREAM_OPTIONS, () => planLayers(this.#listing, options))
  }

  chunks(nameOrCid: string, options: api.LoopOptions = {}): AsyncGenerator<api.Chunk, void> {
    return this.#loop('chunks', options, LOOP_OPTIONS, () => planChunks(this.#listing, nameOrCid))
  }

  /** A half-open range of a file in order, a block at a time. It is not part of the public API. */
  range(path: string, start: number, end: number, options: api.LoopOptions = {}): AsyncGenerator<api.Chunk, void> {
    return this.#loop('range', options, LOOP_OPTIONS, () => planRange(this.#listing, path, start, end))
  }

  steps(graph: EinsumGraph, options: api.LoopOptions = {}): AsyncGenerator<api.Step, void> {
    return this.#loop('steps', options, LOOP_OPTIONS, () => {
      const plan = planSteps(this.#listing, graph)
      if (plan.totalBytes === 0)
        this.#resources.settings.onWarning("no input of the graph is one of the model's tensors")
      return plan
    })
  }

  /** This and the next three methods read for another process. They are not part of the public API. */
  openWindow(memory: Omit<Window, 'id'>): OpenWindow {
    return new OpenWindow(this.#resources.pool, memory)
  }

  /** A stream first waits for its turn among the loops, which `given` can abort. */
  async flow(request: FlowRequest, window: OpenWindow, given: AbortSignal): Promise<Flow> {
    const { memory, loops } = this.#resources
    const limiter = request.kind === 'stream' ? loops : undefined
    const priority = priorityOf(request.kind === 'file' ? 'high' : 'normal')
    await window.ready
    const { signal, release } = this.#lifetime.link(given)
    try {
      await limiter?.enter(priority, signal)
    } catch (error) {
      release()
      throw error
    }
    const closed = (): void => {
      release()
      limiter?.leave()
    }
    try {
      throwIfAborted(signal)
      const progressed = (): void => limiter?.noteProgress()
      const options = { content: this.#content, memory, window, priority, signal, progressed, closed }
      return new Flow(flowItems(this.#listing, request), options)
    } catch (error) {
      closed()
      throw error
    }
  }

  locate(request: FlowRequest): Promise<Located | undefined> {
    return locate(() => flowItems(this.#listing, request), this.#content.localBlocks, this.#resources.pool)
  }

  /** Fetches the blocks of every tensor behind any read, if they are being kept on disk. */
  fetchAhead(given: AbortSignal): Promise<void> {
    const blocks = (): number[] =>
      [...flowItems(this.#listing, { kind: 'stream' })].flatMap(({ cover }) =>
        cover.leaves.map((leaf) => cover.file.blocks[leaf]),
      )
    return this.run(given, (signal) => fillKept(this.swarm, blocks, signal))
  }

  /** `onWarning` is told of files that are removed or moved aside. What the picks in `also` take is saved too. */
  async save(
    dir: string,
    options: api.SaveOptions = {},
    onWarning = this.#resources.settings.onWarning,
    also: ModelPick[] = [],
  ): Promise<api.SaveResult> {
    const files = await this.planSave(dir, options, also)
    const { base } = options
    const request = {
      dir,
      base: base !== undefined && resolve(base) === resolve(dir) ? undefined : base,
      files,
      arrived: this.arrived,
      overwrite: options.overwrite === true,
      priority: priorityOf(options.priority),
      onProgress: options.onProgress,
      borrow: this.#lease.borrow,
      onWarning,
    }
    return this.#lifetime.run(options.signal, async (signal) => {
      await this.#forgetSaved(dir)
      const [result, saved] = await save(this.swarm, this.#content, { ...request, signal }, this.#resources)
      this.arrived = NOTHING_ARRIVED
      const forgetting = this.#forgetSaved(dir)
      this.#saved.set(resolve(dir), saved)
      await forgetting
      return result
    })
  }

  close(): Promise<void> {
    this.#closing ??= (async () => {
      await this.endCalls()
      this.#calls.close()
      await Promise.all([...this.#saved.keys()].map((dir) => this.#forgetSaved(dir)))
      await this.#lease.release()
    })()
    return this.#closing
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.close()
  }

  async #forgetSaved(dir: string): Promise<void> {
    const saved = this.#saved.get(resolve(dir))
    this.#saved.delete(resolve(dir))
    await saved?.close()
  }

  /** Runs a call that closing the model aborts, and waits for. */
  protected run<Result>(
    signal: AbortSignal | undefined,
    call: (signal: AbortSignal) => Promise<Result>,
  ): Promise<Result> {
    return this.#lifetime.run(signal, call)
  }

  protected abortCalls(error: TensorSwapError): void {
    this.#lifetime.abort(error)
  }

  protected endCalls(): Promise<void> {
    return this.#lifetime.end('the model has been closed')
  }

  /** Checks the arguments of a save, and gives the files that it is to write. */
  protected async planSave(dir: string, options: api.SaveOptions, also: ModelPick[] = []): Promise<PlannedFile[]> {
    checkKeys('save', options, [...FETCH_OPTIONS, 'tensors', 'layers', 'base', 'overwrite'])
    const { base, signal } = options
    if (base !== undefined && (typeof base !== 'string' || base === '')) throw badArgument('base', 'a path', base)
    checkFolder('the folder to save to', dir)
    const read = async (file: ManifestFile): Promise<Uint8Array> =>
      (await readIfSame(this.manifest, file, join(dir, file.path))) ?? this.#fetchFile(file, { signal })
    const own = await takenFrom(this.#listing, options, read)
    return planTaken(this.manifest, [own, ...(await takenByEarlier(this.manifest, also, read))])
  }

  #targetOf(entry: OrderedTensor): ReadTarget {
    return { name: entry.name, order: entry.order, assembly: () => assemblyOf(this.#listing, entry) }
  }

  #loop<Value>(
    name: string,
    options: api.LoopOptions,
    known: string[],
    plan: () => LoopPlan<Value>,
  ): AsyncGenerator<Value, void> {
    return abortOnReturn((left) => this.#runLoop(name, options, known, plan, left))
  }

  async *#runLoop<Value>(
    name: string,
    options: api.LoopOptions,
    known: string[],
    plan: () => LoopPlan<Value>,
    left: AbortSignal,
  ): AsyncGenerator<Value, void> {
    checkKeys(name, options, known)
    const { memory, loops, settings } = this.#resources
    const priority = priorityOf(options.priority)
    const watermarks = watermarksOf(options.backpressure, settings.watermarks)
    const { signal, release } = this.#lifetime.link(options.signal, left)
    try {
      const { fetcher } = this.#content
      yield* runLoop(plan(), { memory, loops, fetcher, priority, watermarks, signal, onProgress: options.onProgress })
    } finally {
      release()
    }
  }
}
