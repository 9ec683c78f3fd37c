// The public types of an open model and of a share. Everything here is a promise to users.
/// <reference lib="esnext.disposable" preserve="true" />
import type { EinsumExpression, EinsumGraph } from '../einsum/index.js'
import type { Dtype } from '../safetensors/dtypes.js'

/** How far each loop reads ahead of its consumer. */
export interface Backpressure {
  /** The loop stops asking when this many blocks have arrived and are unread. Default: 48. */
  highBlocks?: number | undefined
  /** It asks again when the unread blocks are down to this many. Default: a third of `highBlocks`. */
  lowBlocks?: number | undefined
  /** The most bytes that are asked for or unread at once. Default: 64 MiB. */
  highBytes?: number | undefined
}

/** Higher priorities are fetched first. `low` is 0, `normal` 50, `high` 100, `urgent` 200 and `critical` 300. */
export type Priority = 'low' | 'normal' | 'high' | 'urgent' | 'critical' | number

/** What `onProgress` is given. */
export interface Progress {
  /** The bytes that the call has dealt with so far. */
  doneBytes: number
  /** The bytes that it deals with in all. */
  totalBytes: number
  /** While files are fetched for an `hf://` or `s3://` name: the bytes that have come from the origin. */
  originBytes?: number
  /** With `originBytes`: the bytes that have come from peers. The rest of `doneBytes` was found on this machine. */
  peerBytes?: number
}

/** The options of every call that moves or hashes bytes. */
export interface CallOptions {
  /** Aborts the call, which then fails with `ABORTED`. */
  signal?: AbortSignal | undefined
  /** Called as bytes come, about once a MiB, and at the end. */
  onProgress?: ((progress: Progress) => void) | undefined
}

/** The options of every call that fetches a model's bytes. */
export interface FetchOptions extends CallOptions {
  /** This call's priority among the others on the same model. Default: `normal`. */
  priority?: Priority | undefined
}

/** Selects some of a model's files. */
export interface FileFilter {
  /** Globs of paths, as `hf download` matches them. With none, every file is taken. */
  include?: readonly string[] | undefined
  /** Globs of paths to leave out, even if `include` matches them. */
  exclude?: readonly string[] | undefined
}

/** The options of `peer.share`. */
export interface ShareOptions extends CallOptions, FileFilter {
  /** Follow links that lead out of the source and its Hub cache. */
  followLinks?: boolean | undefined
  /** Replace the source's stored secret, so that earlier tickets do not admit to this share or later ones. */
  newSecret?: boolean | undefined
  /** Serve the model to anyone who knows its root, IPFS nodes included. */
  public?: boolean | undefined
  /** For an `hf://` or `s3://` name: ask the origin what it means now, whatever the team or the cache says. */
  refresh?: boolean | undefined
}

/** The options of `peer.open`. `onProgress` is told of a download from an origin. */
export interface OpenOptions extends CallOptions, FileFilter {
  /**
   * For an `hf://` or `s3://` name: read from the origin only what is asked for, and hand it over without waiting for the
   * hash of its whole file. The model has no root until all of it is held.
   */
  early?: boolean | undefined
  /** For an `hf://` or `s3://` name: ask the origin what it means now, whatever the team or the cache says. */
  refresh?: boolean | undefined
  /** Take one folder, such as `unet`, and name its tensors without the folder. */
  subfolder?: string | undefined
  /** Take the weights of one variant, such as `fp16`, wherever it exists. */
  variant?: string | undefined
}

/** Selects some of a model's tensors. With both options, a tensor that either names is taken. With neither, all are. */
export interface TensorPick {
  /** Globs of tensor names. */
  tensors?: readonly string[] | undefined
  /** Numbered layers, both ends included. */
  layers?: { first: number; last: number } | undefined
}

/** The options of `model.save`. */
export interface SaveOptions extends FetchOptions, TensorPick {
  /** The path of an older version, whose blocks are reused and which deltas are made against. It is left as it is. */
  base?: string | undefined
  /**
   * Replace files that TensorSwap did not write, and remove those that a loader would take instead of the model's.
   * Without it, such a file is a `WOULD_OVERWRITE` error before anything is written.
   */
  overwrite?: boolean | undefined
}

/** The options of `model.tensor`. */
export interface TensorOptions extends FetchOptions {
  /**
   * When the tensor is needed, counted from the call. The priority rises as that nears, and a late tensor still comes.
   */
  deadlineMs?: number | undefined
  /** Take only the indices from `start` up to, but not including, `end` along the dimension `dim`. */
  slice?: { dim: number; start: number; end: number } | undefined
  /** Tensors that must be here first. They inherit the priority and the deadline. */
  dependsOn?: readonly string[] | undefined
}

/** The options of `model.chunks` and `model.steps`. */
export interface LoopOptions extends FetchOptions {
  /** How far this loop reads ahead. Default: the peer's setting. */
  backpressure?: Backpressure | undefined
}

/** The options of `model.stream` and `model.layers`. */
export interface StreamOptions extends LoopOptions, TensorPick {
  /** Tensors to take first, in this order. The rest follow in computation order. */
  order?: readonly string[] | undefined
}

/** What the manifest says of a tensor. */
export interface TensorMetadata {
  /** The element type, as safetensors names it. */
  dtype: Dtype
  /** The size of each dimension. */
  shape: number[]
  /** The size of its data. */
  byteLength: number
  /**
   * The CID of its data, which is the same in any model or shard. Undefined if the model's blocks were not cut at
   * tensor boundaries.
   */
  cid: string | undefined
  /** The path of the file that holds it. */
  file: string
  /** The number of its layer, from 0. Undefined for embeddings, heads and unknown names. */
  layer: number | undefined
}

/** What the manifest says of a file. */
export interface FileMetadata {
  /** Its path within the model. */
  path: string
  /** Its size in bytes. */
  size: number
  /** The CID of its contents. */
  cid: string
}

/** A tensor that has been fetched and verified. */
export interface Tensor {
  /** Its name in the model. */
  name: string
  /** The element type, as safetensors names it. */
  dtype: Dtype
  /** The size of each dimension, after any slice. */
  shape: number[]
  /** Its bytes. The array spans the whole of its own buffer, and the caller may keep and change it. */
  data: Uint8Array<ArrayBuffer>
  /** By how much the deadline was missed, if it was. */
  lateMs?: number
}

/** A numbered layer, or another module such as the embeddings. */
export interface Layer {
  /** The start that its tensors' names share, such as `model.layers.0`. */
  name: string
  /** Its tensors, by their full names. */
  tensors: Map<string, Tensor>
}

/** A run of a tensor's bytes. */
export interface Chunk {
  /** Where the run begins, counted from the tensor's first byte. */
  offset: number
  /** At most 1 MiB. */
  data: Uint8Array<ArrayBuffer>
}

/** A step of an einsum graph, with the weights that it needs. */
export interface Step {
  /** The name of its result. */
  output: string
  /** The operation. */
  expression: EinsumExpression
  /** The names of the operands, in order. */
  inputs: string[]
  /** The operands that belong to the model, by name. The caller supplies the others. */
  tensors: Map<string, Tensor>
}

/** What `model.save` did. */
export interface SaveResult {
  /** The model's root. */
  root: string
  /** The size of the files saved. */
  bytes: number
  /** The block bytes that came from peers meanwhile, counted after compression. */
  wireBytes: number
  /** The bytes that were read from the Hub or S3, in this call or when the model was opened. */
  originBytes: number
  /** The bytes that were found on this machine and not fetched. */
  reusedBytes: number
  /** How long it took. */
  seconds: number
  /** The transport that carried the most bytes. */
  transport: 'lane' | 'stream' | 'bitswap'
  /** The part of `wireBytes` that came from other zones. */
  crossZoneBytes: number
  /** What the senders of those bytes say that they cost. */
  egressCost: number
}

/**
 * An open model, from `peer.open`. Bytes are fetched when a call needs them. The end of an `await using` block closes
 * it.
 */
export interface Model extends AsyncDisposable {
  /** The CID that names the model's contents. */
  readonly root: string
  /** Its files, by path. */
  readonly files: ReadonlyMap<string, FileMetadata>
  /** The tensors of its weight files, by name and in computation order. */
  readonly tensors: ReadonlyMap<string, TensorMetadata>
  /**
   * Fetches one file into memory.
   *
   * @example
   * ```ts
   * const config = JSON.parse(new TextDecoder().decode(await model.file('config.json')))
   * console.log(config.architectures)
   * ```
   */
  file(path: string, options?: FetchOptions): Promise<Uint8Array<ArrayBuffer>>
  /**
   * Fetches one tensor. For a slice, it fetches only the blocks that hold part of the slice.
   *
   * @example
   * ```ts
   * const slice = { dim: 0, start: 0, end: 16 }
   * const rows = await model.tensor('model.embed_tokens.weight', { slice, priority: 'urgent' })
   * console.log(rows.shape)
   * ```
   */
  tensor(nameOrCid: string, options?: TensorOptions): Promise<Tensor>
  /**
   * Yields tensors in computation order, while later ones arrive. Leaving the loop cancels the rest.
   *
   * @example
   * ```ts
   * for await (const { name, data } of model.stream({ layers: { first: 0, last: 14 } })) {
   *   console.log(name, data.length)
   * }
   * ```
   */
  stream(options?: StreamOptions): AsyncGenerator<Tensor, void>
  /**
   * Yields the same tensors as `stream`, a whole layer at a time.
   *
   * @example
   * ```ts
   * for await (const { name, tensors } of model.layers()) console.log(name, [...tensors.keys()])
   * ```
   */
  layers(options?: StreamOptions): AsyncGenerator<Layer, void>
  /**
   * Yields one tensor's bytes in order, a block at a time, for a tensor that is too large to hold.
   *
   * @example
   * ```ts
   * import { createHash } from 'node:crypto'
   *
   * const hash = createHash('sha256')
   * for await (const { data } of model.chunks('model.embed_tokens.weight')) hash.update(data)
   * console.log(hash.digest('hex'))
   * ```
   */
  chunks(nameOrCid: string, options?: LoopOptions): AsyncGenerator<Chunk, void>
  /**
   * Checks a graph's shapes against the model, and then yields each step in topological order, once its weights are
   * here.
   *
   * @example
   * ```ts
   * import { EinsumGraph } from 'tensorswap/einsum'
   *
   * const graph = new EinsumGraph()
   * graph.add('h', 'bi,oi->bo', ['x', 'model.layers.0.mlp.up_proj.weight'])
   * graph.add('y', 'bi,oi->bo', ['h', 'model.layers.0.mlp.down_proj.weight'])
   * for await (const { output, tensors } of model.steps(graph)) console.log(output, [...tensors.keys()])
   * ```
   */
  steps(graph: EinsumGraph, options?: LoopOptions): AsyncGenerator<Step, void>
  /**
   * Fetches the model into a folder, as `tensorswap get` does, and resolves once the files are verified, synced and in
   * place. It resumes, repairs or upgrades what is there. The peer serves the folder until the model is closed.
   *
   * @example
   * ```ts
   * const { bytes, seconds } = await model.save('/models/smollm2', {
   *   onProgress: ({ doneBytes, totalBytes }) => console.log(`${doneBytes} of ${totalBytes}`),
   * })
   * console.log(`${bytes} bytes in ${seconds} s`)
   * ```
   */
  save(dir: string, options?: SaveOptions): Promise<SaveResult>
  /**
   * Ends the model's running calls with `CLOSED`, and its sessions unless another model or share uses them.
   *
   * @example
   * ```ts
   * const model = await peer.open(ticket)
   * console.log([...model.files.keys()])
   * await model.close()
   * ```
   */
  close(): Promise<void>
}

/** A model that this peer serves, from `peer.share`. The end of an `await using` block closes it. */
export interface Share extends AsyncDisposable {
  /** The model's root and secret, and this peer's addresses. Whoever has it can fetch the model. */
  ticket: string
  /** The CID that names the model's contents. */
  root: string
  /** The size of its files. */
  bytes: number
  /**
   * Stops serving the model.
   *
   * @example
   * ```ts
   * const share = await peer.share('./smollm2')
   * setTimeout(() => share.close(), 3_600_000) // serves it for an hour
   * ```
   */
  close(): Promise<void>
}
