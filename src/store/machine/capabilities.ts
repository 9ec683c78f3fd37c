import { availableParallelism, totalmem } from 'node:os'
import { dirname, resolve } from 'node:path'
import { addon } from '../../kernels/addon.js'
import { freeSpace } from '../file-system.js'
import { type Cgroups, cpuQuota, findCgroups, memoryLimit } from './cgroup.js'
import { type Gpu, GpuProbe } from './gpus.js'
import { availableMemoryBytes } from './memory.js'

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
function freeDiskBytes(folder: string): Promise<number> {
  return freeSpace(folder).then(
    (space) => space?.availableBytes ?? 0,
    () => (dirname(folder) === folder ? 0 : freeDiskBytes(dirname(folder))),
  )
}

/** Measures the machine whose /proc and /sys lie under `root`. Limits are read each time, since a container can be resized. */
export class MachineProbe {
  readonly #cgroups: Promise<Cgroups>
  readonly #gpus: GpuProbe

  constructor(root: string, gpus = new GpuProbe(root)) {
    this.#cgroups = findCgroups(root)
    this.#gpus = gpus
  }

  async measure(folder: string): Promise<Capabilities> {
    const cgroups = await this.#cgroups
    const [quota, memory, available, disk, gpus] = await Promise.all([
      cpuQuota(cgroups),
      memoryLimit(cgroups),
      availableMemoryBytes(),
      freeDiskBytes(resolve(folder)),
      this.#gpus.list(),
    ])
    return {
      cores: Math.min(availableParallelism(), Math.ceil(quota)),
      memoryBytes: Math.min(totalmem(), memory.limitBytes),
      freeMemoryBytes: Math.min(available, memory.freeBytes),
      freeDiskBytes: disk,
      fastPaths: addon === undefined ? [] : ['addon', ...addon.instructionSets],
      gpus,
    }
  }
}

let thisMachine: MachineProbe | undefined

/** Never rejects: what cannot be read is taken to be absent. */
export function measureCapabilities(folder: string): Promise<Capabilities> {
  thisMachine ??= new MachineProbe('/')
  return thisMachine.measure(folder)
}
