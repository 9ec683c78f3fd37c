import { constants } from 'node:fs'
import { copyFile, mkdir, open } from 'node:fs/promises'
import { dirname, join } from 'node:path'
import { BLOCK_BYTES } from '../../dag/cut.js'
import { throwIfAborted } from '../../errors.js'
import type { CallOptions } from '../../model/api.js'
import { progressCounter } from '../../model/progress.js'
import { onDisk } from '../../store/disk-error.js'
import { pMapDrained } from '../../store/file-batches.js'
import { readFileHeads } from '../../store/source/file-heads.js'
import type { SourceFile } from '../../store/source/source-file.js'
import type { SpareFiles } from '../../store/spare-files.js'
import type { VersionPass } from './version-pass.js'

export interface DraftFile {
  name: string
  size: number
}

/** The folder of a version that is being made, and the two ways in which its files go through the pass. */
export class Draft {
  readonly dir: string
  readonly signal: AbortSignal
  readonly #pass: VersionPass
  readonly #spares: SpareFiles
  readonly #onProgress: CallOptions['onProgress']

  constructor(dir: string, pass: VersionPass, spares: SpareFiles, options: CallOptions & { signal: AbortSignal }) {
    this.dir = dir
    this.signal = options.signal
    this.#pass = pass
    this.#spares = spares
    this.#onProgress = options.onProgress
  }

  /** Copies files in. One that the disk can clone is cloned, and then only read. */
  async copy(files: SourceFile[]): Promise<void> {
    const heads = await readFileHeads(files)
    const isCloned = await pMapDrained(heads, (head) =>
      head.size > BLOCK_BYTES ? this.#clone(head) : Promise.resolve(false),
    )
    await this.create(heads.filter((_, index) => !isCloned[index]))
    const onPassed = await this.#begin(heads)
    for (const [index, head] of heads.entries()) {
      const path = join(this.dir, head.name)
      if (isCloned[index]) await this.#pass.add({ ...head, path }, { onPassed })
      else await this.#pass.add(head, { copyTo: path, onPassed })
    }
    await this.#pass.finish()
  }

  /** Makes files of these sizes, out of a retired version's where it can. Every byte of them must then be written. */
  async create(files: DraftFile[]): Promise<void> {
    await pMapDrained(files, ({ name, size }) => {
      const path = join(this.dir, name)
      return onDisk(`write ${path}`, async () => {
        throwIfAborted(this.signal)
        await mkdir(dirname(path), { recursive: true })
        const file = await open(path, (await this.#spares.take({ name, size }, path)) ? 'r+' : 'w')
        await file.truncate(size).finally(() => file.close())
      })
    })
    // Those that this version has no use for would only take its room.
    await this.#spares.clear()
  }

  /** Reads the created files right behind another process that writes them. A file's header is written in one piece. */
  async readBehind(files: DraftFile[], whenWritten: (name: string, end: number) => Promise<void>): Promise<void> {
    const onPassed = await this.#begin(files)
    for (const { name, size } of files) {
      await whenWritten(name, Math.min(size, 1))
      const [head] = await readFileHeads([{ name, path: join(this.dir, name) }])
      await this.#pass.add(head, { whenWritten: (end) => whenWritten(name, end), onPassed })
    }
  }

  /** Gives the function that counts the progress. */
  async #begin(files: DraftFile[]): Promise<(bytes: number) => void> {
    await this.#pass.begin(files)
    const totalBytes = files.reduce((sum, { size }) => sum + size, 0)
    return progressCounter(totalBytes, this.#onProgress)
  }

  /** A failure is not reported, because the ordinary copy that follows meets any real error too. */
  async #clone({ name, path }: SourceFile): Promise<boolean> {
    const to = join(this.dir, name)
    await onDisk(`write ${to}`, () => mkdir(dirname(to), { recursive: true }))
    return copyFile(path, to, constants.COPYFILE_FICLONE_FORCE).then(
      () => true,
      () => false,
    )
  }
}
