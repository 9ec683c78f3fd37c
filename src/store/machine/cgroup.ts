// Reads the limits of this process's control groups. Node's own calls give wrong answers here: `constrainedMemory`
// misses a limit on a parent group, such as a Slurm job's or a systemd slice's; `availableMemory` counts the page cache
// as used; and on Node 20 `availableParallelism` ignores a CPU quota.
import { readFile } from 'node:fs/promises'
import { totalmem } from 'node:os'
import { join, relative } from 'node:path'

/** For each controller, the folders of this process's group and of every group above it that can be seen. */
export type Cgroups = Record<'cpu' | 'memory', string[]>

/** Empty where there is no such file. Which files /proc and /sys hold varies with the kernel, driver and sandbox. */
export async function kernelText(...path: string[]): Promise<string> {
  return (await readFile(join(...path), 'utf8').catch(() => '')).trim()
}

/** Undefined for the ways of saying that there is no limit: `max`, `-1`, or nothing. */
function amountOf(text: string | undefined): number | undefined {
  return /^\d+$/.test(text ?? '') ? Number(text) : undefined
}

function unescaped(path: string): string {
  return path.replace(/\\([0-7]{3})/g, (_, octal) => String.fromCharCode(Number.parseInt(octal, 8)))
}

export async function findCgroups(root: string): Promise<Cgroups> {
  const [memberships, mountInfo] = await Promise.all(
    ['cgroup', 'mountinfo'].map((name) => kernelText(root, 'proc/self', name)),
  )
  const groups = [...memberships.matchAll(/^\d+:([^:\n]*):(\/.*)$/gm)]
  const mounts = [...mountInfo.matchAll(/^\S+ \S+ \S+ (\S+) (\S+) .*? - (cgroup2?) \S+ (\S+)$/gm)]
  const foldersOf = (controller: string): string[] => {
    const names = (list: string): boolean => list.split(',').includes(controller)
    // Where both versions are mounted, a controller that version 1 has is not in version 2.
    const v1 = groups.find(([, controllers]) => names(controllers))
    const path = (v1 ?? groups.find(([, controllers]) => controllers === ''))?.[2]
    // Of mounts on one folder, the last is the one that shows.
    const mount = [...mounts].reverse().find(([, , , type, options]) => (v1 ? names(options) : type === 'cgroup2'))
    if (path === undefined || mount === undefined) return []
    // A container's mount begins at its own group, which /proc may still name by the host's path.
    const below = relative(unescaped(mount[1]), path).split('/').filter(Boolean)
    const steps = below[0] === '..' ? [] : below
    const top = join(root, unescaped(mount[2]))
    return [top, ...steps.map((_, depth) => join(top, ...steps.slice(0, depth + 1)))]
  }
  return { cpu: foldersOf('cpu'), memory: foldersOf('memory') }
}

/** The tightest CPU quota in cores, or infinity if there is none. */
export async function cpuQuota({ cpu }: Cgroups): Promise<number> {
  const quotas = cpu.map(async (folder) => {
    const [v2, ...v1] = await Promise.all(
      ['cpu.max', 'cpu.cfs_quota_us', 'cpu.cfs_period_us'].map((name) => kernelText(folder, name)),
    )
    const [quota, period] = (v2 === '' ? v1 : v2.split(' ')).map(amountOf)
    return quota && period ? quota / period : Number.POSITIVE_INFINITY
  })
  return Math.min(...(await Promise.all(quotas)))
}

/**
 * The tightest memory limit and what is free under it, or infinity if there is none. The page cache counts as free,
 * because otherwise a daemon that serves files would always look full.
 */
export async function memoryLimit({ memory }: Cgroups): Promise<{ limitBytes: number; freeBytes: number }> {
  const levels = await Promise.all(
    memory.map(async (folder) => {
      const [max, current, v1Limit, v1Usage, stat] = await Promise.all(
        ['max', 'current', 'limit_in_bytes', 'usage_in_bytes', 'stat'].map((name) =>
          kernelText(folder, `memory.${name}`),
        ),
      )
      const field = (name: string): number | undefined => amountOf(new RegExp(`^${name} (\\d+)$`, 'm').exec(stat)?.[1])
      const total = (name: string): number => field(`total_${name}`) ?? field(name) ?? 0
      // Version 1 also tells of limits on groups that the mount hides.
      const limits = [amountOf(max), amountOf(v1Limit), field('hierarchical_memory_limit')]
      const limitBytes = Math.min(...limits.filter((limit) => limit !== undefined))
      const usedBytes = (amountOf(current || v1Usage) ?? 0) - total('active_file') - total('inactive_file')
      return { limitBytes, freeBytes: Math.max(0, limitBytes - Math.max(0, usedBytes)) }
    }),
  )
  return {
    limitBytes: Math.min(...levels.map(({ limitBytes }) => limitBytes)),
    freeBytes: Math.min(...levels.map(({ freeBytes }) => freeBytes)),
  }
}

/** The memory that this process may use: the machine's, or the tightest limit of its container or job. */
export async function usableMemoryBytes(root = '/'): Promise<number> {
  return Math.min(totalmem(), (await memoryLimit(await findCgroups(root))).limitBytes)
}
