import { execFile } from 'node:child_process'
import { readdir } from 'node:fs/promises'
import { join } from 'node:path'
import { setTimeout as sleep } from 'node:timers/promises'
import { errnoOf } from '../../errors.js'
import { kernelText } from './cgroup.js'

export interface Gpu {
  vendor: string
  model: string
  /** 0 if unknown. */
  memoryBytes: number
}

/** GPU vendors by PCI id. The makers of management controllers, such as ASPEED and Matrox, are not among them. */
const VENDORS = new Map([
  ['0x10de', 'NVIDIA'],
  ['0x1002', 'AMD'],
  ['0x8086', 'Intel'],
])
/** ATI's ES1000 and Rage XL, which drive the consoles of older servers. */
const CONSOLE_CHIPS = ['0x1002:0x515e', '0x1002:0x4752']
const DISPLAY_CLASS = '0x03'
/** AMD's Instinct cards have this class. Intel's devices with it are not GPUs. */
const ACCELERATOR_CLASS = '0x12'

const QUERY = ['--query-gpu=name,memory.total', '--format=csv,noheader,nounits']
/** With no persistence daemon, nvidia-smi takes seconds for each card. So it may run for longer than it is awaited. */
const NVIDIA_SMI = { program: 'nvidia-smi', waitMs: 2000, killAfterMs: 60_000, retryAfterMs: 60_000 }

async function gpuAt(root: string, address: string): Promise<Gpu | undefined> {
  const read = (name: string): Promise<string> => kernelText(root, 'sys/bus/pci/devices', address, name)
  const kind = (await read('class')).slice(0, 4)
  if (kind !== DISPLAY_CLASS && kind !== ACCELERATOR_CLASS) return undefined
  const [maker, device, name, memory, parent] = await Promise.all(
    ['vendor', 'device', 'product_name', 'mem_info_vram_total', 'physfn/vendor'].map(read),
  )
  const [vendor, id] = [VENDORS.get(maker), `${maker}:${device}`]
  const isVirtualFunction = parent !== ''
  if (vendor === undefined || CONSOLE_CHIPS.includes(id) || isVirtualFunction) return undefined
  if (kind === ACCELERATOR_CLASS && vendor !== 'AMD') return undefined
  const driver = /^Model:[ \t]*(.+)$/m.exec(await kernelText(root, 'proc/driver/nvidia/gpus', address, 'information'))
  const model = name || driver?.[1] || `PCI ${id.replaceAll('0x', '')}`
  return { vendor, model, memoryBytes: /^\d+$/.test(memory) ? Number(memory) : 0 }
}

async function gpusOnBus(root: string): Promise<Gpu[]> {
  const addresses = await readdir(join(root, 'sys/bus/pci/devices')).catch(() => [])
  const gpus: (Gpu | undefined)[] = []
  for (const address of addresses.sort()) gpus.push(await gpuAt(root, address))
  return gpus.filter((gpu) => gpu !== undefined)
}

/** A line is a name and MiB. Either may be a remark in brackets, such as `[N/A]`. */
function parseNvidiaSmi(text: string): Gpu[] {
  return [...text.matchAll(/^(.+), *(\d+|\[.*\]|N\/A) *$/gm)].map(([, name, mebibytes]) => ({
    vendor: 'NVIDIA',
    model: name.startsWith('[') ? 'unknown' : name.trim(),
    memoryBytes: (Number(mebibytes) || 0) * 2 ** 20,
  }))
}

/** The GPUs on the PCI bus, read once. What nvidia-smi says replaces the NVIDIA ones, when and if it answers. */
export class GpuProbe {
  readonly #smi: typeof NVIDIA_SMI
  readonly #onBus: Promise<Gpu[]>
  readonly #firstAnswer: Promise<void>
  #nvidia: Gpu[] | undefined
  #retryAt = Number.POSITIVE_INFINITY

  constructor(root: string, smi: Partial<typeof NVIDIA_SMI> = {}) {
    this.#smi = { ...NVIDIA_SMI, ...smi }
    this.#onBus = gpusOnBus(root)
    this.#firstAnswer = Promise.race([this.#ask(), sleep(this.#smi.waitMs, undefined, { ref: false })])
  }

  async list(): Promise<Gpu[]> {
    if (performance.now() >= this.#retryAt) void this.#ask()
    const [onBus] = await Promise.all([this.#onBus, this.#firstAnswer])
    return this.#nvidia === undefined ? onBus : [...this.#nvidia, ...onBus.filter(({ vendor }) => vendor !== 'NVIDIA')]
  }

  /** A failed run is retried, since the driver may still be loading. A run that hangs in the driver is not repeated. */
  async #ask(): Promise<void> {
    const { program, killAfterMs, retryAfterMs } = this.#smi
    this.#retryAt = Number.POSITIVE_INFINITY
    try {
      this.#nvidia = await new Promise((resolve, reject) => {
        execFile(program, QUERY, { timeout: killAfterMs, killSignal: 'SIGKILL' }, (error, text) =>
          error === null ? resolve(parseNvidiaSmi(text)) : reject(error),
        )
      })
    } catch (error) {
      if (errnoOf(error) !== 'ENOENT') this.#retryAt = performance.now() + retryAfterMs
    }
  }
}
