import { statfs } from 'node:fs/promises'
import { availableParallelism, freemem, totalmem } from 'node:os'
import { dirname, resolve } from 'node:path'
import { addon } from '../kernels/addon.js'
import { type Cgroups, cpuQuota, findCgroups, memoryLimit } from './capabilities-cgroup.js'
import { GpuSurvey } from './capabilities-gpus.js'

export interface Gpu {
  vendor: string
  model: string
  /** 0 if unknown. */
  memoryBytes: number
}

export interface Capabilities {
  /** A whole number: a CPU quota is rounded up. */
  cores: number
  memoryBytes: number
  freeMemoryBytes: number
  freeDiskBytes: number
  fastPaths: string[]
  gpus: Gpu[]
}

/** What a user other than root may still write, on the file system where `folder` is or would be made. */
async function freeDiskBytes(folder: string): Promise<number> {
  const found = await statfs(folder).catch(() => undefined)
  if (found !== undefined) return Math.min(found.bavail * found.bsize, Number.MAX_SAFE_INTEGER)
  return dirname(folder) === folder ? 0 : freeDiskBytes(dirname(folder))
}

/** The machine whose /proc and /sys lie under `root`. Limits are read each time, since a container can be resized. */
export class Machine {
  readonly #cgroups: Promise<Cgroups>
  readonly #gpus: GpuSurvey

  constructor(root: string, gpus = new GpuSurvey(root)) {
    this.#cgroups = findCgroups(root)
    this.#gpus = gpus
  }

  async measure(folder: string): Promise<Capabilities> {
    const cgroups = await this.#cgroups
    const [quota, memory, disk, gpus] = await Promise.all([
      cpuQuota(cgroups),
      memoryLimit(cgroups),
      freeDiskBytes(resolve(folder)),
      this.#gpus.list(),
    ])
    return {
      cores: Math.min(availableParallelism(), Math.ceil(quota)),
      memoryBytes: Math.min(totalmem(), memory.limitBytes),
      freeMemoryBytes: Math.min(freemem(), memory.freeBytes),
      freeDiskBytes: disk,
      fastPaths: addon === undefined ? [] : ['addon', ...addon.instructionSets],
      gpus,
    }
  }
}

let here: Machine | undefined

/** Never rejects: what cannot be read is taken to be absent. */
export function measureCapabilities(folder: string): Promise<Capabilities> {
  here ??= new Machine('/')
  return here.measure(folder)
}
