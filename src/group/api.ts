/// <reference lib="esnext.disposable" preserve="true" />
// The public types of groups. Everything here is a promise to users.

/** The options of `peer.createGroup`. */
export interface CreateGroupOptions {
  /** Aborts the call. */
  signal?: AbortSignal | undefined
  /** No round runs with fewer workers than this. Default: 2. */
  minWorkers?: number | undefined
  /** When a worker is lost, `continue` has the survivors redo the round and `throw` fails it. Default: `continue`. */
  onFailure?: 'continue' | 'throw' | undefined
  /** The client URLs of an etcd cluster, which then coordinates in place of this peer. */
  etcd?: readonly string[] | undefined
  /** A key from `tensorswap keygen`, which gives the same group from any machine. */
  keyFile?: string | undefined
}

/** A group that this peer has made. The end of an `await using` block closes it. */
export interface CreatedGroup extends AsyncDisposable {
  /** What a worker gives to `joinGroup`. Whoever has it can join. */
  ticket: string
  /**
   * Stops coordinating. That ends the group, unless etcd coordinates it.
   *
   * @example
   * ```ts
   * const created = await peer.createGroup()
   * process.once('SIGTERM', () => created.close())
   * ```
   */
  close(): Promise<void>
}

/** The options of `peer.joinGroup`. */
export interface JoinGroupOptions {
  /** Aborts the call. */
  signal?: AbortSignal | undefined
  /** How long a worker or the coordinator may be silent. Default: the peer's. */
  timeoutMs?: number | undefined
  /** How long to wait for the coordinator, and for `minWorkers`. Default: the peer's, or else `timeoutMs`. */
  waitMs?: number | undefined
  /** How long a live but slow worker is awaited. Default: 600,000. */
  roundTimeoutMs?: number | undefined
  /** A `host:port` at which this worker serves `/metrics` for Prometheus, until it leaves. Default: none. */
  metrics?: string | undefined
}

/** A tensor as a group takes it. A typed array alone counts as a vector of its own element type. */
export type GroupTensor = ArrayBufferView | { dtype: string; shape: readonly number[]; data: ArrayBufferView }

/** Tensors by name, in an object or a Map. */
export type NamedTensors = Record<string, GroupTensor> | Map<string, GroupTensor>

/** What the calls take: `NamedTensors`, a `ReadonlyMap`, or an interface whose every property is a tensor. */
export type TensorsByName<Tensors> =
  ReadonlyMap<string, GroupTensor> | (object & { readonly [Name in keyof Tensors]: GroupTensor })

/** The options of every call that makes a round. `group.allGather` and `group.barrier` have no others. */
export interface RoundOptions {
  /** Aborting leaves the group, since the others cannot go on without this worker's answer. */
  signal?: AbortSignal | undefined
  /** The caller's own number for this call, such as its training step. If workers give different ones, all get an error. */
  step?: number | undefined
}

/** The options of `group.allReduce`. */
export interface AllReduceOptions<Tensors> extends RoundOptions {
  /** How the workers' tensors are combined. Integers have no `mean`. Default: `sum`. */
  op?: 'sum' | 'mean' | 'max' | 'min' | undefined
  /**
   * This worker's inputs are multiplied by it, and `mean` divides by the sum of all weights. With 0, this worker
   * contributes nothing. It must be whole for integers, and 0 or 1 for `max` and `min`. Default: 1.
   */
  weight?: number | undefined
  /**
   * How values travel. `bf16` halves the bytes of f32. `int8` quarters them, and adds what rounding lost to the next
   * round. Integers and F64 always travel exactly, and `max` and `min` take only `exact`. Default: `exact`.
   */
  wire?: 'exact' | 'bf16' | 'int8' | undefined
  /**
   * Arrays that receive the results, in place of new ones. They must not overlap the inputs. If the call fails, their
   * contents are undefined.
   */
  into?: Tensors | undefined
}

/** The options of `group.broadcast`. */
export interface BroadcastOptions<Tensors> extends RoundOptions {
  /** The `rank` of the worker whose tensors all get. If it has left since, the round fails for all. Default: 0. */
  src?: number | undefined
  /** Arrays that receive the results, as for `allReduce`. */
  into?: Tensors | undefined
}

/** The outcome of a round that has committed. */
export interface RoundResult {
  /** The peer ids of the workers that were counted, in rank order. */
  contributors: string[]
  /** Counts the group's committed rounds, from 1. */
  round: number
  /** What the round cost this worker, and who held it up. */
  metrics: RoundMetrics
}

/** What a round cost one worker. */
export interface RoundMetrics {
  /** To other workers, with framing and any attempt that was redone, and without the headers of TLS and TCP. */
  bytesSent: number
  /** From other workers, counted in the same way. */
  bytesReceived: number
  /** From the call to the commit, with the wait for others. */
  durationMs: number
  /** How many took part. A site counts as one. */
  members: number
  /** Undefined if no member was notably slower than the others. */
  slowest: Slowest | undefined
}

/** The member that held a round up most. Every worker is told the same. */
export interface Slowest {
  /** As in `contributors`, so a site has the id of its rank 0. */
  peerId: string
  /** Its rank in the group. */
  rank: number
  /** Which rank of that site was slow. It is 0 for a worker that is no site. */
  siteRank: number
  /** `late` if it made the call after the others, and `link` if its data took longer to travel than theirs. */
  cause: 'late' | 'link'
  /** By how much. */
  delayMs: number
}

/** The outcome of a round that gives tensors. */
export interface AllReduceResult<Tensors> extends RoundResult {
  /** The results, under the same names and in the same forms as the inputs. Every worker gets the same bits. */
  tensors: Tensors
}

/** What a worker needs in order to train in step with the others. */
export interface WorkerState<Tensors = NamedTensors, Metadata = unknown> {
  /** Tensors of any dtype, such as the weights and the optimizer's moments. */
  tensors: Tensors
  /**
   * Anything that JSON can hold. Among founders that have been through equally many rounds, its `step` helps to choose
   * whose state the others take.
   */
  metadata?: Metadata | undefined
}

/** The options of `group.syncState`. */
export interface SyncStateOptions {
  /** Aborting leaves the group. */
  signal?: AbortSignal | undefined
}

/** The outcome of `group.syncState`. */
export interface SyncResult<Tensors, Metadata = unknown> {
  /**
   * The state that this worker must use in place of its own, in the forms that the sender used. It is set for a worker
   * that has just joined, and for one whose state differed.
   */
  state: { tensors: Tensors; metadata: Metadata } | undefined
}

/**
 * One worker's membership of a group, from `peer.joinGroup`. Every worker must make the same calls in the same order.
 * The end of an `await using` block leaves the group.
 */
export interface Group extends AsyncDisposable {
  /**
   * This worker's place among the members of the last round or sync that succeeded, from 0. Before the first, it counts
   * those that had joined when `joinGroup` returned, and a joiner that has not synced comes last.
   */
  readonly rank: number
  /** How many workers `rank` counts. */
  readonly size: number
  /**
   * Combines tensors of F32, F16, BF16, F64, I32 or I64 over all workers, in one round. The inputs are not copied, so do
   * not change them until the call settles. Several calls may be under way at once. A call with a bad argument fails that
   * round for all workers, and so does a sum of integers that overflows.
   *
   * @example
   * ```ts
   * const gradients = { weight: Float32Array.of(0.5, -1), bias: Float32Array.of(2) }
   * const { tensors, contributors } = await group.allReduce(gradients, { op: 'mean', weight: 32 })
   * console.log(tensors.bias[0], `from ${contributors.length} workers`)
   * ```
   */
  allReduce<Tensors extends TensorsByName<Tensors>>(
    tensors: Tensors,
    options?: AllReduceOptions<Tensors>,
  ): Promise<AllReduceResult<Tensors>>
  /**
   * Gives every worker the tensors of the one whose rank is `src`, byte for byte. They may be of any dtype. The other
   * workers pass tensors of the same names, dtypes and shapes, whose values are ignored.
   *
   * @example
   * ```ts
   * const seed = Uint32Array.of(group.rank === 0 ? 1234 : 0)
   * const { tensors } = await group.broadcast({ seed }, { src: 0 })
   * console.log(tensors.seed[0])
   * ```
   */
  broadcast<Tensors extends TensorsByName<Tensors>>(
    tensors: Tensors,
    options?: BroadcastOptions<Tensors>,
  ): Promise<AllReduceResult<Tensors>>
  /**
   * Gives every worker the tensors of each contributor, in rank order and byte for byte. They may be of any dtype, and
   * must have the same names, dtypes and shapes on all workers.
   *
   * @example
   * ```ts
   * const { tensors } = await group.allGather({ loss: Float32Array.of(0.25) })
   * console.log(tensors.map(({ loss }) => loss[0]))
   * ```
   */
  allGather<Tensors extends TensorsByName<Tensors>>(
    tensors: Tensors,
    options?: RoundOptions,
  ): Promise<AllReduceResult<Tensors[]>>
  /**
   * Resolves once every worker has called it. It is a round with no tensors.
   *
   * @example
   * ```ts
   * await group.barrier()
   * console.log(`worker ${group.rank} of ${group.size}`)
   * ```
   */
  barrier(options?: RoundOptions): Promise<RoundResult>
  /**
   * Makes the founders' states equal, and lets waiting workers in. Every worker calls it between steps. `supply` runs
   * only when workers compare their states, or this worker sends or receives one.
   *
   * @example
   * ```ts
   * let [weights, step] = [{ bias: new Float32Array(2) }, 0]
   * const { state } = await group.syncState(() => ({ tensors: weights, metadata: { step } }))
   * if (state) [weights, step] = [state.tensors, state.metadata.step]
   * ```
   */
  syncState<Tensors extends TensorsByName<Tensors>, Metadata = unknown>(
    supply: () => WorkerState<Tensors, Metadata> | Promise<WorkerState<Tensors, Metadata>>,
    options?: SyncStateOptions,
  ): Promise<SyncResult<Tensors, Metadata>>
  /**
   * Leaves the group, once the calls that are under way have finished. The others do not count it as a failure.
   *
   * @example
   * ```ts
   * await group.leave()
   * await peer.stop()
   * ```
   */
  leave(): Promise<void>
}
