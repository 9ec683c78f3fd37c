import { stat, statfs } from 'node:fs/promises'
import { resolve } from 'node:path'
import { promisify } from 'node:util'

/** Linux's numbers for ext4, XFS, Btrfs, ZFS, F2FS, tmpfs and overlayfs. */
const LOCAL_TYPES = new Set([0xef53, 0x58465342, 0x9123683e, 0x2fc12fc1, 0xf2f52010, 0x01021994, 0x794c7630])
const DF_TIMEOUT_MS = 5000

export interface FreeSpace {
  /** What any user may still write. */
  availableBytes: number
  /** The same, with the reserve that only root may use. */
  freeBytes: number
}

/** Each device's fragment size is kept, because finding it takes a run of `df`. */
const fragmentSizes = new Map<number, Promise<number | undefined>>()

function isLocalType(type: number): boolean {
  return process.platform === 'linux' && LOCAL_TYPES.has(type)
}

/** Whether the folder is known to be on a Linux disk that no other host writes to. */
export async function isOnLocalDisk(folder: string): Promise<boolean> {
  return isLocalType((await statfs(folder)).type)
}

/** Undefined where `df` cannot be run, as in an image with no shell tools. */
async function fragmentSizeByDf(folder: string, blocks: number): Promise<number | undefined> {
  const { execFile } = await import('node:child_process')
  const output = await promisify(execFile)('df', ['-Pk', resolve(folder)], { timeout: DF_TIMEOUT_MS }).then(
    ({ stdout }) => stdout,
    () => '',
  )
  const totalKib = Number(/ (\d+) +\d+ +\d+ +\d+% /.exec(output)?.[1])
  // The size of some file systems moves between two looks, and a fragment is a power of two.
  return totalKib > 0 ? 2 ** Math.round(Math.log2((totalKib * 1024) / blocks)) : undefined
}

/**
 * Undefined where the file system reports no size, as some network ones do. `statfs` counts in units of `frsize`, which
 * Node does not give. On a local disk that equals `bsize`, but on Docker Desktop's virtiofs `bsize` is 256 times more.
 */
export async function freeSpace(folder: string): Promise<FreeSpace | undefined> {
  const { type, bsize, blocks, bavail, bfree } = await statfs(folder)
  if (blocks === 0) return undefined
  let unitBytes: number | undefined
  if (!isLocalType(type)) {
    const { dev } = await stat(folder)
    if (!fragmentSizes.has(dev)) fragmentSizes.set(dev, fragmentSizeByDf(folder, blocks))
    unitBytes = await fragmentSizes.get(dev)
    if (unitBytes === undefined) fragmentSizes.delete(dev)
  }
  const bytesIn = (count: number): number => Math.min(count * (unitBytes ?? bsize), Number.MAX_SAFE_INTEGER)
  return { availableBytes: bytesIn(bavail), freeBytes: bytesIn(bfree) }
}
