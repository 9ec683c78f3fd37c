// The public types of groups. Everything here is a promise to users.

export interface CreateGroupOptions {
  signal?: AbortSignal
  /** No round runs with fewer. Default: 2. */
  minWorkers?: number
  /** When a worker is lost, `continue` has the survivors redo the round and `throw` fails it. Default: `continue`. */
  onFailure?: 'continue' | 'throw'
  /** The client URLs of an etcd cluster, which then coordinates in place of this peer. */
  etcd?: string[]
  /** A key from `tensorswap keygen`, which gives the same group from any machine. */
  keyFile?: string
}

export interface CreatedGroup {
  ticket: string
  /** Stops coordinating, which ends the group unless etcd has it. */
  close(): Promise<void>
}

export interface JoinGroupOptions {
  signal?: AbortSignal
  /** How long a worker or the coordinator may be silent. Default: the peer's. */
  timeoutMs?: number
  /** How long to wait for the coordinator, and for `minWorkers`. Default: the peer's, or else `timeoutMs`. */
  waitMs?: number
  /** How long a live but slow worker is awaited. Default: 600,000. */
  roundTimeoutMs?: number
}

/** A typed array alone is a vector of its own type. */
export type GroupTensor = ArrayBufferView | { dtype: string; shape: number[]; data: ArrayBufferView }

export type NamedTensors = Record<string, GroupTensor> | Map<string, GroupTensor>

export interface AllReduceOptions<Tensors> {
  /** Aborting leaves the group, since the others cannot go on without this worker's answer. */
  signal?: AbortSignal
  /** Default: `sum`. */
  op?: 'sum' | 'mean'
  /** This worker's inputs are multiplied by it, and `mean` divides by the sum of all. Default: 1. */
  weight?: number
  /** `bf16` halves the bytes of f32, and `int8` quarters them, with error feedback. Default: `exact`. */
  wire?: 'exact' | 'bf16' | 'int8'
  /** Arrays for the results, in place of new ones, apart from the inputs. If the call fails they hold anything. */
  into?: Tensors
}

export interface AllReduceResult<Tensors> {
  /** New arrays unless `into` was given, under the same names and in the same forms. Every worker has the same bits. */
  tensors: Tensors
  /** The peer ids of the workers that were counted. */
  contributors: string[]
  /** Counts the group's committed rounds, from 1. */
  round: number
}

export interface WorkerState<Tensors = NamedTensors> {
  tensors: Tensors
  /** Anything that JSON can hold. */
  metadata?: unknown
}

export interface SyncResult<Tensors> {
  /** Set for a joiner alone, in the forms that the running worker gave. */
  state: WorkerState<Tensors> | undefined
}

export interface Group {
  /** The inputs are read where they lie, so leave them be until it settles. Several calls may be under way at once. */
  allReduce<Tensors extends NamedTensors>(
    tensors: Tensors,
    options?: AllReduceOptions<Tensors>,
  ): Promise<AllReduceResult<Tensors>>
  /** Every worker calls it between steps. `supply` runs only when a joiner needs this worker's state. */
  syncState<Tensors extends NamedTensors>(
    supply: () => WorkerState<Tensors> | Promise<WorkerState<Tensors>>,
    options?: { signal?: AbortSignal },
  ): Promise<SyncResult<Tensors>>
  /** Lets calls that are under way finish first. The others go on without counting it as a failure. */
  leave(): Promise<void>
}
