// The public types of an open model and of a share. Everything here is a promise to users.
/// <reference lib="esnext.disposable" preserve="true" />
import type { EinsumExpression, EinsumGraph } from '../einsum/index.js'
import type { Dtype } from '../safetensors/dtypes.js'

/** How far each loop reads ahead of its consumer. */
export interface Backpressure {
  /** Pause when this many blocks have arrived unread. Default: 48. */
  highBlocks?: number | undefined
  /** Resume when they are down to this many. Default: a third of `highBlocks`. */
  lowBlocks?: number | undefined
  /** The most that is asked for or unread at once. Default: 64 MiB. */
  highBytes?: number | undefined
}

/** `low` is 0, `normal` 50, `high` 100, `urgent` 200 and `critical` 300. */
export type Priority = 'low' | 'normal' | 'high' | 'urgent' | 'critical' | number

export interface Progress {
  doneBytes: number
  totalBytes: number
}

export interface CallOptions {
  signal?: AbortSignal | undefined
  /** Called as bytes come, about once a MiB, and at the end. */
  onProgress?: ((progress: Progress) => void) | undefined
}

export interface FetchOptions extends CallOptions {
  /** Default: `normal`. */
  priority?: Priority | undefined
}

export interface FileFilter {
  /** Globs of paths, as `hf download` matches them. With none, every file is taken. */
  include?: readonly string[] | undefined
  /** Wins over `include`. */
  exclude?: readonly string[] | undefined
}

export interface ShareOptions extends CallOptions, FileFilter {
  /** Follow links that lead out of the source and its Hub cache. */
  followLinks?: boolean | undefined
  /** Replace the source's stored secret, so that earlier tickets do not admit to this share or later ones. */
  newSecret?: boolean | undefined
  /** Serve it to anyone who knows the root, over Bitswap too. */
  public?: boolean | undefined
}

export interface OpenOptions extends FileFilter {
  signal?: AbortSignal | undefined
  /** Take one folder, such as `unet`, and name its tensors without the folder. */
  subfolder?: string | undefined
  /** Take the weights of one variant, such as `fp16`, wherever it exists. */
  variant?: string | undefined
}

/** With both, a tensor that either names is picked. With neither, all are. */
export interface TensorPick {
  /** Globs of tensor names. */
  tensors?: readonly string[] | undefined
  /** Numbered layers, both ends included. */
  layers?: { first: number; last: number } | undefined
}

export interface SaveOptions extends FetchOptions, TensorPick {
  /** The path of an older version, whose blocks are reused and which deltas are made against. It is left as it is. */
  base?: string | undefined
  /**
   * Replace files that TensorSwap did not write, and remove those that a loader would take instead of the model's.
   * Without it, such a file is a `WOULD_OVERWRITE` error before anything is written.
   */
  overwrite?: boolean | undefined
}

export interface TensorOptions extends FetchOptions {
  /** Counted from the call. It lifts the priority as it nears; a late tensor still comes. */
  deadlineMs?: number | undefined
  /** Half-open, along any one dimension. */
  slice?: { dim: number; start: number; end: number } | undefined
  /** Tensors that must be here first. They inherit the priority and the deadline. */
  dependsOn?: readonly string[] | undefined
}

export interface LoopOptions extends FetchOptions {
  /** Overrides the peer's, for this loop. */
  backpressure?: Backpressure | undefined
}

export interface StreamOptions extends LoopOptions, TensorPick {
  /** Tensors to take first, in this order. The rest follow in computation order. */
  order?: readonly string[] | undefined
}

export interface TensorMetadata {
  dtype: Dtype
  shape: number[]
  byteLength: number
  /** The same in any model, shard or offset. Undefined if the model was not cut at tensor edges. */
  cid: string | undefined
  file: string
  /** Its place among the numbered layers. Undefined for embeddings, heads and unknown names. */
  layer: number | undefined
}

export interface FileMetadata {
  path: string
  size: number
  cid: string
}

export interface Tensor {
  name: string
  dtype: Dtype
  shape: number[]
  /** Spans the whole of its own buffer, and is the caller's to keep. */
  data: Uint8Array<ArrayBuffer>
  /** By how much the deadline was missed, if it was. */
  lateMs?: number
}

export interface Layer {
  name: string
  tensors: Map<string, Tensor>
}

export interface Chunk {
  /** From the tensor's first byte. */
  offset: number
  data: Uint8Array<ArrayBuffer>
}

export interface Step {
  output: string
  expression: EinsumExpression
  /** The names of the operands, in order. */
  inputs: string[]
  /** Those of the operands that are the model's. */
  tensors: Map<string, Tensor>
}

export interface SaveResult {
  root: string
  /** The size of the files saved. */
  bytes: number
  /** Block bytes that came from peers meanwhile, as coded. */
  wireBytes: number
  /** Bytes that were found on this machine. */
  reusedBytes: number
  seconds: number
  /** Whichever carried most. */
  transport: 'lane' | 'stream' | 'bitswap'
  /** Those of `wireBytes` that came from other zones, and what their senders say that they cost. */
  crossZoneBytes: number
  egressCost: number
}

/** `await using` closes it. */
export interface Model extends AsyncDisposable {
  readonly root: string
  /** By path. */
  readonly files: ReadonlyMap<string, FileMetadata>
  /** By name, in computation order. */
  readonly tensors: ReadonlyMap<string, TensorMetadata>
  file(path: string, options?: FetchOptions): Promise<Uint8Array<ArrayBuffer>>
  tensor(nameOrCid: string, options?: TensorOptions): Promise<Tensor>
  stream(options?: StreamOptions): AsyncGenerator<Tensor, void>
  layers(options?: StreamOptions): AsyncGenerator<Layer, void>
  /** One tensor in order, a block at a time. */
  chunks(nameOrCid: string, options?: LoopOptions): AsyncGenerator<Chunk, void>
  /** Each step in topological order, once its weights are here. */
  steps(graph: EinsumGraph, options?: LoopOptions): AsyncGenerator<Step, void>
  /** Resolves once the files are verified, synced and in place. It resumes, repairs or upgrades what is there. */
  save(dir: string, options?: SaveOptions): Promise<SaveResult>
  close(): Promise<void>
}

/** `await using` closes it. */
export interface Share extends AsyncDisposable {
  ticket: string
  root: string
  bytes: number
  close(): Promise<void>
}
