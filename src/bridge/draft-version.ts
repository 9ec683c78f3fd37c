import { badArgument, checkInteger } from '../arguments.js'
import { checkPath } from '../dag/names.js'
import { TensorSwapError, throwIfAborted } from '../errors.js'
import type { Published, PublishOptions } from '../index.js'
import type { ChannelDraft, ChannelPublisher, DraftFile } from '../peer/backend/backend.js'

function checkFiles(files: DraftFile[]): void {
  if (!Array.isArray(files)) throw badArgument('files', 'a list of names and sizes', files)
  for (const file of files) {
    if (typeof file?.name !== 'string') throw badArgument("a file's name", 'a string', file?.name)
    checkPath(file.name)
    checkInteger(`the size of ${file.name}`, file.size, 0)
  }
  if (new Set(files.map(({ name }) => name)).size < files.length)
    throw new TensorSwapError('BAD_ARGUMENT', 'two files of the version have the same name')
}

/** A version that the client writes straight into the publisher's folder, and that is hashed right behind it. */
export class DraftVersion {
  /** Resolves once the files are there, to be written in place. */
  readonly path: Promise<string>
  readonly #files: DraftFile[]
  /** How much of each file has been written, from its start. */
  readonly #written = new Map<string, number>()
  readonly #announced = Promise.withResolvers<Published>()
  readonly #synced: Promise<unknown>
  readonly #dropped = new AbortController()
  #failure: unknown
  #isCommitted = false
  #wake = (): void => {}

  constructor(publisher: ChannelPublisher, files: DraftFile[], options: PublishOptions) {
    checkFiles(files)
    this.#files = files
    const path = Promise.withResolvers<string>()
    const write = async (draft: ChannelDraft): Promise<void> => {
      const { signal } = draft
      const wake = (): void => this.#wake()
      const until = async (isSo: () => boolean): Promise<void> => {
        while (!isSo() && !signal.aborted)
          await new Promise<void>((resolve) => {
            this.#wake = resolve
          })
        throwIfAborted(signal)
      }
      await draft.create(files)
      path.resolve(draft.dir)
      signal.addEventListener('abort', wake)
      try {
        await draft.readBehind(files, (name, end) => until(() => this.#hasWritten(name, end)))
        await until(() => this.#isCommitted)
      } finally {
        signal.removeEventListener('abort', wake)
      }
    }
    this.path = path.promise
    // The trainer need not wait for the disk: a power cut would lose the weights in its own memory too.
    this.#synced = publisher
      .publishWritten(write, { ...options, signal: this.#dropped.signal }, this.#announced.resolve)
      .catch(this.#announced.reject)
    this.#announced.promise.catch((error) => {
      this.#failure = error
      path.reject(error)
    })
  }

  wrote(name: string, bytes: number): void {
    if (this.#failure !== undefined) throw this.#failure
    this.#written.set(name, checkInteger('bytes', bytes, 0))
    this.#wake()
  }

  commit(): Promise<Published> {
    // What has not been written may be the bytes of a retired version.
    const unfinished = this.#files.find(({ name, size }) => !this.#hasWritten(name, size))
    if (unfinished) throw new TensorSwapError('BAD_ARGUMENT', `${unfinished.name} has not been wholly written`)
    this.#isCommitted = true
    this.#wake()
    return this.#announced.promise
  }

  async close(): Promise<void> {
    this.#dropped.abort('the version was not finished')
    await this.#synced
  }

  #hasWritten(name: string, end: number): boolean {
    return (this.#written.get(name) ?? 0) >= end
  }
}
