import type { ClusterPeer } from '../daemon/messages.js'
import type { ClusterSummary, Placement } from '../daemon/placement.js'
import { printable } from '../printable.js'
import type { Gpu } from '../store/machine/gpus.js'
import { counted, spelledSize } from './units.js'

/** Peers choose what some cells say, and one of them must not push the others' columns off the screen. */
const MAX_CELL_CHARACTERS = 64

type Row = ClusterPeer & Partial<Placement>

function rate(bytesPerSecond: number | undefined): string | undefined {
  return bytesPerSecond === undefined ? undefined : `${spelledSize(bytesPerSecond)}/s`
}

function spelledGpus(gpus: Gpu[]): string {
  const counts = new Map<string, number>()
  for (const { vendor, model, memoryBytes } of gpus) {
    const name = `${model.startsWith(vendor) ? '' : `${vendor} `}${model}${memoryBytes ? ` ${spelledSize(memoryBytes)}` : ''}`
    counts.set(name, (counts.get(name) ?? 0) + 1)
  }
  return [...counts].map(([name, count]) => `${count} x ${name}`).join(', ') || 'none'
}

const COLUMNS: Record<string, (peer: Row) => string | undefined> = {
  PEER: ({ id }) => id,
  ADDRESS: ({ address }) => address,
  STATE: ({ self, state }) => (self ? 'this daemon' : state),
  FITS: ({ fits }) => fits,
  RATE: ({ bytesPerSecond }) => rate(bytesPerSecond),
  DELAY: ({ delayMs }) => (delayMs === undefined ? undefined : `${delayMs.toFixed(1)} ms`),
  ERRORS: ({ self, errorRate }) => (self ? undefined : `${Math.round(100 * errorRate)}%`),
  LOAD: ({ loadBytesPerSecond }) => rate(loadBytesPerSecond),
  ZONE: ({ zone }) => zone,
  'COST/GB': ({ egressCost }) => (egressCost ? String(egressCost) : undefined),
  CORES: ({ capabilities: has }) => has && String(has.cores),
  'FREE MEMORY': ({ capabilities: has }) =>
    has && `${spelledSize(has.freeMemoryBytes)} of ${spelledSize(has.memoryBytes)}`,
  'FREE DISK': ({ capabilities: has }) => has && spelledSize(has.freeDiskBytes),
  'FAST PATHS': ({ capabilities: has }) => has && (has.fastPaths.join(',') || 'none'),
  GPUS: ({ capabilities: has }) => has && spelledGpus(has.gpus),
}

function cellOf(text: string | undefined): string {
  const characters = [...printable(text || '-')]
  if (characters.length > MAX_CELL_CHARACTERS) characters.splice(MAX_CELL_CHARACTERS - 1, characters.length, '…')
  return characters.join('')
}

export function peerTable(peers: Row[]): string[] {
  return tableOf(peers, COLUMNS)
}

/** A column with nothing in it is left out. */
export function tableOf<Peer>(peers: Peer[], readers: Record<string, (peer: Peer) => string | undefined>): string[] {
  if (peers.length === 0) return []
  const columns = Object.entries(readers)
    .filter(([, read]) => peers.some(read))
    .map(([heading, read]) => {
      const cells = [heading, ...peers.map((peer) => cellOf(read(peer)))]
      const width = cells.reduce((most, { length }) => Math.max(most, length), 0)
      return cells.map((cell) => cell.padEnd(width))
    })
  return columns[0].map((_, row) =>
    columns
      .map((cells) => cells[row])
      .join('  ')
      .trimEnd(),
  )
}

export function summaryLine(summary: ClusterSummary): string {
  const { peers, healthy, measured, cores, memoryBytes, freeDiskBytes, gpus, gpuMemoryBytes } = summary
  const totals = [
    counted(cores, 'core'),
    `${spelledSize(memoryBytes)} of memory`,
    `${spelledSize(freeDiskBytes)} of free disk`,
    `${counted(gpus, 'GPU')}${gpuMemoryBytes > 0 ? ` with ${spelledSize(gpuMemoryBytes)}` : ''}`,
  ]
  return `${counted(peers, 'peer')}, ${healthy} healthy; ${measured} measured: ${totals.join(', ')}`
}
