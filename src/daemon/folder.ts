// Hosts may share a home, and each has a daemon with a folder of its own, which it must find again under a new name.
import { randomBytes } from 'node:crypto'
import { mkdir, readdir, stat } from 'node:fs/promises'
import { hostname } from 'node:os'
import { join } from 'node:path'
import { unescape as unescapeName } from 'node:querystring'
import { asTensorSwapError, isWrongContent } from '../errors.js'
import { ifPresent, onDisk } from '../store/disk-error.js'
import { removeIfEmpty } from '../store/empty-folder.js'
import type { FolderLock } from '../store/lock.js'
import { type MachineIdentity, machineOf } from '../store/machine/identity.js'
import { unlessWrong } from '../store/record.js'
import { RecordFile } from '../store/record-file.js'
import { lockForSoleUse } from '../store/sole-use.js'

const HOST_FILE = 'host.json'

interface FoundFolder {
  name: string
  /** The host name and the machine of the daemon that last ran in it. */
  host: string
  machine: string | undefined
  /** False for a folder with no `host.json`, whose name is all there is to go by. */
  isRecorded: boolean
  usedAtMs: number
}

async function describe(daemons: string, name: string): Promise<FoundFolder> {
  const usedAtMs = (await ifPresent(stat(join(daemons, name))))?.mtimeMs ?? 0
  const record = await new RecordFile(join(daemons, name, HOST_FILE)).read().catch((error) => {
    // Another host's damaged file, or one from a later release, must not keep this daemon from starting.
    if (isWrongContent(error) || asTensorSwapError(error).code === 'UNSUPPORTED_FORMAT') return undefined
    throw error
  })
  if (typeof record?.host !== 'string')
    return { name, host: unescapeName(name), machine: undefined, isRecorded: false, usedAtMs }
  const machine = typeof record.machine === 'string' ? record.machine : undefined
  return { name, host: record.host, machine, isRecorded: true, usedAtMs }
}

/** The one that was used last comes first. */
async function foldersIn(daemons: string): Promise<FoundFolder[]> {
  await mkdir(daemons, { recursive: true, mode: 0o700 })
  const found: FoundFolder[] = []
  for (const entry of await readdir(daemons, { withFileTypes: true }))
    if (entry.isDirectory() || entry.isSymbolicLink()) found.push(await describe(daemons, entry.name))
  return found.sort((a, b) => b.usedAtMs - a.usedAtMs)
}

/** The locked folder in the home that has a daemon's lists and models. */
export class DaemonFolder {
  readonly path: string
  /** The host name that the folder was made under. The daemon's identity follows from it. */
  readonly firstHost: string
  /** The host name that it was last used under, if that was another. */
  readonly formerHost: string | undefined
  readonly #lock: FolderLock
  readonly #record: { host: string; machine: string | undefined }

  private constructor(daemons: string, name: string, lock: FolderLock, machine: MachineIdentity, formerHost?: string) {
    this.path = join(daemons, name)
    this.firstHost = unescapeName(name)
    this.formerHost = formerHost
    this.#lock = lock
    this.#record = { host: hostname(), machine: machine.id }
  }

  /** Takes the folder of this host name; or else a free one that this machine used under another; or else a new one. */
  static async claim(home: string, signal: AbortSignal): Promise<DaemonFolder> {
    const daemons = join(home, 'daemons')
    const folders = await onDisk(`write to ${daemons}`, () => foldersIn(daemons))
    const machine = await machineOf(daemons)
    const busy = (holder: string): string => `a daemon of this home is already running here, as ${holder}`
    const take = async (name: string, formerHost?: string): Promise<DaemonFolder> =>
      new DaemonFolder(daemons, name, await lockForSoleUse(join(daemons, name), signal, busy), machine, formerHost)
    const isThisMachines = (folder: FoundFolder): boolean =>
      folder.isRecorded ? machine.id !== undefined && folder.machine === machine.id : machine.hasLocalHome

    const named = folders.filter(({ host }) => host === hostname())
    if (named.length > 0) return take((named.find(isThisMachines) ?? named[0]).name)
    for (const { name, host } of folders.filter(isThisMachines)) {
      try {
        return await take(name, host)
      } catch (error) {
        // Two containers of one machine may each have a daemon.
        if (asTensorSwapError(error).code !== 'FOLDER_BUSY') throw error
      }
    }
    const name = encodeURIComponent(hostname())
    return take(folders.some((folder) => folder.name === name) ? `${name}-${randomBytes(4).toString('hex')}` : name)
  }

  /** Records whose the folder is. Call it once the daemon has started, so that a start that fails takes nothing over. */
  async settle(): Promise<void> {
    const file = new RecordFile(join(this.path, HOST_FILE))
    await unlessWrong(file.read())
    await file.store(() => this.#record)
  }

  async release(): Promise<void> {
    await onDisk(`write to ${this.path}`, async () => {
      await this.#lock.release()
      // One that a failed start has made would hide the machine's real folder from the next start.
      await removeIfEmpty(this.path)
    })
  }
}
