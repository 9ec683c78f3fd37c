import { chmodSync, existsSync, readFileSync, statfsSync, writeFileSync } from 'node:fs'
import { availableParallelism, totalmem } from 'node:os'
import { join } from 'node:path'
import { describe, expect, it, vi } from 'vitest'
import { addon } from '../../../dist/kernels/addon.js'
import { MachineProbe, measureCapabilities } from '../../../dist/store/machine/capabilities.js'
import { cpuQuota, findCgroups, usableMemoryBytes } from '../../../dist/store/machine/cgroup.js'
import { GpuProbe } from '../../../dist/store/machine/gpus.js'
import { availableMemoryBytes } from '../../../dist/store/machine/memory.js'
import { folderOf, MIB } from '../../support/folders.js'
import { scratch } from '../../support/scratch.js'

const PATIENTLY = { timeout: 30_000 }
const gpuProbe = (root, smi) => new GpuProbe(root, { program: join(root, 'absent'), waitMs: 30_000, ...smi })
const measure = (root) => new MachineProbe(root, gpuProbe(root)).measure(root)
const under = (folder, files) =>
  Object.fromEntries(Object.entries(files).map(([name, value]) => [`${folder}/${name}`, `${value}\n`]))

it('measures this machine, and the disk of a folder that is yet to be made', async () => {
  const dir = scratch()
  const found = await measureCapabilities(join(dir, 'not/yet'))
  const { bavail, bsize } = statfsSync(dir)
  expect(found.freeDiskBytes / (bavail * bsize)).toBeCloseTo(1, 0)
  expect(found.fastPaths).toEqual(addon ? ['addon', ...addon.instructionSets] : [])
  expect(found.freeMemoryBytes).toBeGreaterThan(0)
  expect(found.freeMemoryBytes).toBeLessThanOrEqual(found.memoryBytes)
})

it('counts the pages that macOS can take back as free, and only the wholly free ones if it cannot ask', async () => {
  const report = [
    'Mach Virtual Memory Statistics: (page size of 16384 bytes)',
    'Pages free:                                3.',
    'Pages active:                         400000.',
    'Pages inactive:                          500.',
    'Pages speculative:                        20.',
    'Pages wired down:                     100000.',
  ]
  const vmStat = join(folderOf({ vm_stat: `#!/bin/sh\necho '${report.join('\n')}'\n` }), 'vm_stat')
  chmodSync(vmStat, 0o755)
  expect(await availableMemoryBytes('darwin', vmStat)).toBe(523 * 16_384)
  expect(await availableMemoryBytes('darwin', join(scratch(), 'absent'))).toBeGreaterThan(523 * 16_384)
})

describe('limits', () => {
  const V2 = '30 25 0:26 / /sys/fs/cgroup rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate'

  it("are the machine's own where there is no cgroup", async () => {
    expect(await measure(scratch())).toMatchObject({ cores: availableParallelism(), memoryBytes: totalmem(), gpus: [] })
  })

  it('are the tightest of nested version 2 groups, with the page cache as free, and follow a resize', async () => {
    const root = folderOf({
      ...under('proc/self', { cgroup: '0::/pods/pod:1/app', mountinfo: V2 }),
      ...under('sys/fs/cgroup/pods', {
        'memory.max': 96 * MIB,
        'memory.current': 90 * MIB,
        'cpu.max': '250000 100000',
      }),
      ...under('sys/fs/cgroup/pods', { 'memory.stat': `anon 1\ninactive_file ${4 * MIB}\nactive_file ${2 * MIB}` }),
      ...under('sys/fs/cgroup/pods/pod:1', { 'memory.max': 64 * MIB, 'memory.current': MIB, 'cpu.max': '25000 50000' }),
      ...under('sys/fs/cgroup/pods/pod:1/app', { 'memory.max': 'max', 'memory.current': MIB, 'cpu.max': 'max 100000' }),
    })
    const machine = new MachineProbe(root, gpuProbe(root))
    expect(await machine.measure(root)).toMatchObject({ cores: 1, memoryBytes: 64 * MIB, freeMemoryBytes: 12 * MIB })
    writeFileSync(join(root, 'sys/fs/cgroup/pods/pod:1/memory.max'), 'max')
    expect([(await machine.measure(root)).memoryBytes, await usableMemoryBytes(root)]).toEqual([96 * MIB, 96 * MIB])
  })

  it("come from version 1 where both are mounted, and the mount begins at the container's group", async () => {
    const root = folderOf({
      ...under('proc/self', {
        cgroup: '5:cpuset:/other\n4:memory:/docker/a b/job\n2:cpu,cpuacct:/docker/a b/job\n0::/',
        mountinfo: [
          '31 30 0:27 /docker/a\\040b /cg/cpu,cpuacct rw - cgroup cgroup rw,cpu,cpuacct',
          '32 30 0:28 / /cg/cpuset rw - cgroup cgroup rw,cpuset',
          '33 30 0:29 /docker/a\\040b /cg/memory rw master:9 - cgroup cgroup rw,memory',
          V2,
        ].join('\n'),
      }),
      ...under('cg/cpu,cpuacct', { 'cpu.cfs_quota_us': -1, 'cpu.cfs_period_us': 100_000 }),
      ...under('cg/cpu,cpuacct/job', { 'cpu.cfs_quota_us': 150_000, 'cpu.cfs_period_us': 100_000 }),
      ...under('cg/memory/job', {
        'memory.limit_in_bytes': '9223372036854771712',
        'memory.usage_in_bytes': 30 * MIB,
        'memory.stat': `inactive_file 0\nhierarchical_memory_limit ${32 * MIB}\ntotal_inactive_file ${8 * MIB}`,
      }),
    })
    expect(await cpuQuota(await findCgroups(root))).toBe(1.5)
    expect(await measure(root)).toMatchObject({ memoryBytes: 32 * MIB, freeMemoryBytes: 10 * MIB })
  })

  it('leave no less than nothing free, in a container with its own cgroup namespace', async () => {
    const root = folderOf({
      ...under('proc/self', { cgroup: '0::/', mountinfo: V2 }),
      ...under('sys/fs/cgroup', { 'memory.max': 8 * MIB, 'memory.current': 9 * MIB }),
    })
    expect(await measure(root)).toMatchObject({ memoryBytes: 8 * MIB, freeMemoryBytes: 0 })
  })
})

describe('GPUs', () => {
  const device = (slot, kind, vendor, id, more) =>
    under(`sys/bus/pci/devices/0000:${slot}:00.0`, { class: kind, vendor, device: id, ...more })
  const BUS = {
    ...device('01', '0x030000', '0x1a03', '0x2000'),
    ...device('02', '0x030000', '0x1002', '0x515e'),
    ...device('03', '0x030200', '0x10de', '0x2330'),
    ...device('04', '0x068000', '0x10de', '0x22a3'),
    ...device('05', '0x120000', '0x1002', '0x74a1', { product_name: 'MI300X', mem_info_vram_total: 2 ** 37 }),
    ...device('06', '0x038000', '0x8086', '0x0bd5'),
    ...device('07', '0x038000', '0x8086', '0x0bd5', { 'physfn/vendor': '0x8086' }),
    ...device('08', '0x120000', '0x8086', '0x7d1d'),
    'proc/driver/nvidia/gpus/0000:03:00.0/information': 'Model: \t\t NVIDIA H100\nIRQ: 5\n',
  }
  const ON_BUS = [
    { vendor: 'NVIDIA', model: 'NVIDIA H100', memoryBytes: 0 },
    { vendor: 'AMD', model: 'MI300X', memoryBytes: 2 ** 37 },
    { vendor: 'Intel', model: 'PCI 8086:0bd5', memoryBytes: 0 },
  ]

  /** The script runs in the root, and each run adds its process id to `runs`. */
  function withSmi(script, smi) {
    const root = folderOf({ ...BUS, smi: `#!/bin/sh\ncd "$(dirname "$0")"\necho $$ >> runs\n${script}\n` })
    chmodSync(join(root, 'smi'), 0o755)
    const runs = () => readFileSync(join(root, 'runs'), 'utf8').trim().split('\n').map(Number)
    return { root, runs, gpus: gpuProbe(root, { program: join(root, 'smi'), ...smi }) }
  }

  it("are read from sysfs, without a server's console, bridges or virtual functions", async () => {
    expect(await gpuProbe(folderOf(BUS)).list()).toEqual(ON_BUS)
  })

  it('are named by nvidia-smi, which runs once and may not know everything', async () => {
    const { gpus, runs } = withSmi(
      "printf 'WARNING: infoROM is corrupted\\nA100, PCIe, 81920\\nGB10, [N/A]\\n[N/A], 16\\n'",
    )
    await gpus.list()
    expect(await gpus.list()).toEqual([
      { vendor: 'NVIDIA', model: 'A100, PCIe', memoryBytes: 81_920 * MIB },
      { vendor: 'NVIDIA', model: 'GB10', memoryBytes: 0 },
      { vendor: 'NVIDIA', model: 'unknown', memoryBytes: 16 * MIB },
      ...ON_BUS.slice(1),
    ])
    expect(runs()).toHaveLength(1)
  })

  it('do not wait for an nvidia-smi that hangs, which is killed', async () => {
    const { gpus, root, runs } = withSmi('exec sleep 600', { waitMs: 10, killAfterMs: 1000 })
    expect(await gpus.list()).toEqual(ON_BUS)
    await vi.waitUntil(() => existsSync(join(root, 'runs')), PATIENTLY)
    await vi.waitFor(() => expect(() => process.kill(runs()[0], 0)).toThrow('ESRCH'), PATIENTLY)
  })

  it('are asked for again after nvidia-smi has failed', async () => {
    const { gpus, root } = withSmi("[ -e loaded ] || exit 9\necho 'L4, 23034'", { retryAfterMs: 0 })
    expect(await gpus.list()).toEqual(ON_BUS)
    writeFileSync(join(root, 'loaded'), '')
    await vi.waitFor(async () => expect((await gpus.list())[0].model).toBe('L4'), PATIENTLY)
  })
})
