/** A file that a download is about to write. */
export interface NeededFile {
  /** The partial file, which may be there already. */
  path: string
  /** What it is renamed to once it is whole. */
  keptPath?: string
  /** Its size once it is whole. */
  bytes: number
}

/** The room that a download asks a daemon's disk cap for, before it fetches anything. */
export interface DiskNeed {
  /** What messages call the model. */
  name: string
  files: NeededFile[]
  signal?: AbortSignal
  /** The pull that the files are for. It is never evicted to make room for them. */
  id?: string
  /** If false, only room that is free now is taken. */
  mayEvict?: boolean
  /** If false, it does not wait for the readers of what would have to be evicted. */
  mayWait?: boolean
}

/** Resolves to what must be called when the writing has ended, however it ends. It may throw `OVER_DISK_CAP`. */
export type Reserve = (need: DiskNeed) => Promise<() => void>
