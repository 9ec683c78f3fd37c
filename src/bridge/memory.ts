import { constants } from 'node:fs'
import { type FileHandle, open, readlink, rm } from 'node:fs/promises'
import { join } from 'node:path'
import { badArgument, checkInteger } from '../arguments.js'
import { messageOf, TensorSwapError } from '../errors.js'
import type { FlowingModel, OpenWindow } from '../peer/backend/flows.js'
import { onDisk } from '../store/disk-error.js'
import type { CallHandlers } from './client.js'

/** Memory that a client has made and shares with this process. */
export class SharedMemory {
  readonly byteLength: number
  readonly #file: FileHandle
  readonly #isMemfd: boolean
  #window: OpenWindow | undefined

  constructor(file: FileHandle, byteLength: number, isMemfd: boolean) {
    this.#isMemfd = isMemfd
    this.#file = file
    this.byteLength = byteLength
  }

  /** Open for reading and writing until `close`. */
  get fd(): number {
    return this.#file.fd
  }

  async write(bytes: Uint8Array, offset: number): Promise<void> {
    checkInteger(`the offset of ${bytes.length} bytes in shared memory`, offset, 0, this.byteLength - bytes.length)
    await onDisk('write to shared memory', async () => {
      for (let done = 0; done < bytes.length; ) {
        done += (await this.#file.write(bytes, done, Math.min(bytes.length - done, 2 ** 30), offset + done))
          .bytesWritten
      }
    })
  }

  /** The memory as a window for flows. It stays one until it is closed, so that each flow need not map it again. */
  window(model: FlowingModel): OpenWindow {
    this.#window ??= model.openWindow({ descriptor: this.fd, byteLength: this.byteLength, isMappable: this.#isMemfd })
    return this.#window
  }

  async close(): Promise<void> {
    await this.#window?.close()
    await this.#file.close()
  }
}

/** The pid may belong to another namespace and the descriptor may have been reused, so the memfd's name is checked. */
async function openMemfd(path: string, name: string): Promise<FileHandle> {
  const isNamed = async (link: string): Promise<boolean> => (await readlink(link)).includes(`memfd:${name}`)
  if (await isNamed(path)) {
    const file = await open(path, 'r+')
    if (await isNamed(`/proc/self/fd/${file.fd}`).catch(() => false)) return file
    await file.close()
  }
  throw new Error(`${path} is something else`)
}

async function openFile(path: string): Promise<FileHandle> {
  const file = await open(path, constants.O_RDWR | constants.O_NOFOLLOW)
  await rm(path, { force: true })
  return file
}

export const calls: CallHandlers = {
  async attach({ name, pid, fd }: { name: string; pid?: number; fd?: number }, client) {
    if (typeof name !== 'string' || !/^tensorswap-[0-9a-f]{32}$/.test(name))
      throw badArgument('the name of shared memory', 'tensorswap- and 32 hex digits', name)
    const opening =
      pid === undefined
        ? openFile(join(client.host.sharedFolder, name))
        : openMemfd(`/proc/${checkInteger('pid', pid, 1)}/fd/${checkInteger('fd', fd, 0)}`, name)
    const file = await opening.catch((error) => {
      throw new TensorSwapError('NOT_FOUND', `cannot open the client's shared memory: ${messageOf(error)}`)
    })
    return { handle: client.keep(new SharedMemory(file, (await file.stat()).size, pid !== undefined)) }
  },
}
