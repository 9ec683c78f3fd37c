/// <reference lib="esnext.disposable" preserve="true" />
// The public types of groups. Everything here is a promise to users.

export interface CreateGroupOptions {
  signal?: AbortSignal | undefined
  /** No round runs with fewer. Default: 2. */
  minWorkers?: number | undefined
  /** When a worker is lost, `continue` has the survivors redo the round and `throw` fails it. Default: `continue`. */
  onFailure?: 'continue' | 'throw' | undefined
  /** The client URLs of an etcd cluster, which then coordinates in place of this peer. */
  etcd?: readonly string[] | undefined
  /** A key from `tensorswap keygen`, which gives the same group from any machine. */
  keyFile?: string | undefined
}

export interface CreatedGroup extends AsyncDisposable {
  ticket: string
  /** Stops coordinating, which ends the group unless etcd has it. The end of an `await using` block calls it. */
  close(): Promise<void>
}

export interface JoinGroupOptions {
  signal?: AbortSignal | undefined
  /** How long a worker or the coordinator may be silent. Default: the peer's. */
  timeoutMs?: number | undefined
  /** How long to wait for the coordinator, and for `minWorkers`. Default: the peer's, or else `timeoutMs`. */
  waitMs?: number | undefined
  /** How long a live but slow worker is awaited. Default: 600,000. */
  roundTimeoutMs?: number | undefined
}

/** A typed array alone is a vector of its own type. */
export type GroupTensor = ArrayBufferView | { dtype: string; shape: readonly number[]; data: ArrayBufferView }

export type NamedTensors = Record<string, GroupTensor> | Map<string, GroupTensor>

/** What the calls take: `NamedTensors`, a `ReadonlyMap`, or an interface whose every property is a tensor. */
export type TensorsByName<Tensors> =
  ReadonlyMap<string, GroupTensor> | (object & { readonly [Name in keyof Tensors]: GroupTensor })

export interface AllReduceOptions<Tensors> {
  /** Aborting leaves the group, since the others cannot go on without this worker's answer. */
  signal?: AbortSignal | undefined
  /** Default: `sum`. */
  op?: 'sum' | 'mean' | undefined
  /** This worker's inputs are multiplied by it, and `mean` divides by the sum of all. Default: 1. */
  weight?: number | undefined
  /** `bf16` halves the bytes of f32, and `int8` quarters them, with error feedback. Default: `exact`. */
  wire?: 'exact' | 'bf16' | 'int8' | undefined
  /** The caller's own number for this call, such as its training step. If workers give different ones, all get an error. */
  step?: number | undefined
  /** Arrays for the results, in place of new ones, apart from the inputs. If the call fails they hold anything. */
  into?: Tensors | undefined
}

export interface AllReduceResult<Tensors> {
  /** New arrays unless `into` was given, under the same names and in the same forms. Every worker has the same bits. */
  tensors: Tensors
  /** The peer ids of the workers that were counted. */
  contributors: string[]
  /** Counts the group's committed rounds, from 1. */
  round: number
}

export interface WorkerState<Tensors = NamedTensors, Metadata = unknown> {
  tensors: Tensors
  /** Anything that JSON can hold. Of founders with as many rounds, the one with the highest `step` here gives its state. */
  metadata?: Metadata | undefined
}

export interface SyncStateOptions {
  /** Aborting leaves the group. */
  signal?: AbortSignal | undefined
}

export interface SyncResult<Tensors, Metadata = unknown> {
  /** Set for a joiner, and for a member whose state differed. It is in the forms that the giver used, and replaces this worker's. */
  state: { tensors: Tensors; metadata: Metadata } | undefined
}

export interface Group extends AsyncDisposable {
  /**
   * The inputs are read where they lie, so leave them be until it settles. Several calls may be under way at once.
   * A call that is refused still takes its turn, and that round fails for all.
   */
  allReduce<Tensors extends TensorsByName<Tensors>>(
    tensors: Tensors,
    options?: AllReduceOptions<Tensors>,
  ): Promise<AllReduceResult<Tensors>>
  /** Every worker calls it between steps. `supply` runs only when workers compare their states, give one or take one. */
  syncState<Tensors extends TensorsByName<Tensors>, Metadata = unknown>(
    supply: () => WorkerState<Tensors, Metadata> | Promise<WorkerState<Tensors, Metadata>>,
    options?: SyncStateOptions,
  ): Promise<SyncResult<Tensors, Metadata>>
  /** Lets calls that are under way finish first, and is no failure for the others. The end of an `await using` block calls it. */
  leave(): Promise<void>
}
