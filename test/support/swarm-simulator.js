import { BLOCK_BYTES } from '../../dist/dag/cut.js'
import { flagged } from '../../dist/exchange/runs.js'
import { seededRandom } from './random.js'
import { Network } from './swarm-simulator-network.js'
import { SimulatedPeer } from './swarm-simulator-peer.js'

/** docs/contributing/simulator.md says what each means. */
const DEFAULTS = {
  seed: 1,
  receivers: 8,
  blocks: 512,
  mbit: 200,
  seedMbits: undefined,
  delayMs: 10,
  startWithinMs: 100,
  timeoutMs: 30_000,
  seedForMs: 0,
  leaving: 0,
  vanishing: 0,
  slow: 0,
  liars: 0,
  mutes: 0,
  zones: 1,
  prefersZones: true,
  reachesOnlySeeds: false,
  killsOrigin: false,
}
const SLOW_FACTOR = 10
const LIMIT_MS = 3_600_000

/** Fills in the defaults, and refuses an option that has none. */
export function withDefaults(defaults, options) {
  const unknown = Object.keys(options).find((name) => !Object.hasOwn(defaults, name))
  if (unknown !== undefined) throw new Error(`the simulator has no option '${unknown}'`)
  return { ...defaults, ...options }
}

/** The network and the peers on it. */
export class SimulatedSwarm {
  crossZoneBytes = 0
  dials = 0
  /** Each peer's id is its index here. */
  peers = []
  /** The honest peers that stay until they have finished. */
  stayers = []
  #due = new Set()

  constructor({ seed, delayMs, timeoutMs, seedForMs, prefersZones }, lengths) {
    Object.assign(this, { lengths, timeoutMs, seedForMs, prefersZones, random: seededRandom(seed) })
    this.network = new Network(delayMs)
  }

  get isRunning() {
    return this.stayers.some(({ isDone, hasFailed }) => !isDone && !hasFailed)
  }

  pollSoon(peer) {
    this.#due.add(peer)
  }

  step() {
    if (this.network.now > LIMIT_MS) throw new Error(`the swarm is still running after ${LIMIT_MS} ms`)
    this.network.step()
    for (const peer of this.#due) {
      this.#due.delete(peer)
      peer.poll()
    }
  }

  /** How many of the stayers have finished, and when. */
  outcome() {
    const times = this.stayers.flatMap(({ doneAt }) => doneAt ?? []).sort((a, b) => a - b)
    const failed = this.stayers.length - times.length
    return { finished: times.length, failed, medianMs: times[times.length >> 1], lastMs: times.at(-1) }
  }
}

/** A swarm in which some peers start with every block. */
class SeededSwarm extends SimulatedSwarm {
  constructor(options) {
    const { blocks, mbit, seedMbits = [mbit] } = options
    super(options, new Uint32Array(blocks).fill(BLOCK_BYTES))
    this.oneCopyMs = (blocks * BLOCK_BYTES) / (125 * Math.min(mbit, seedMbits[0]))
    this.seeds = seedMbits.map(
      (rate) => new SimulatedPeer(this, { role: 'seed', upMbit: rate, downMbit: rate, zone: 0, isDialable: true }),
    )
    this.origin = this.seeds[0]
    for (const peer of this.seeds) peer.start()
    this.receivers = []
    const kinds = ['leaving', 'vanishing', 'slow', 'liars', 'mutes'].flatMap((kind) => Array(options[kind]).fill(kind))
    if (kinds.length >= options.receivers) throw new Error('no ordinary receiver is left')
    for (let index = 0; index < options.receivers; index++) this.#addReceiver(kinds[index], index, options)
  }

  #addReceiver(kind, index, { mbit, zones, reachesOnlySeeds, startWithinMs }) {
    const peer = new SimulatedPeer(this, {
      role: { liars: 'liar', mutes: 'mute' }[kind] ?? 'receiver',
      upMbit: kind === 'slow' ? mbit / SLOW_FACTOR : mbit,
      downMbit: mbit,
      zone: index % zones,
      isDialable: !reachesOnlySeeds,
    })
    this.receivers.push(peer)
    peer.learn(this.seeds.slice(1).map(({ contact }) => contact))
    this.network.after(this.random() * startWithinMs, () => peer.start())
    if (kind === undefined || kind === 'slow') this.stayers.push(peer)
    else if (kind === 'leaving' || kind === 'vanishing') {
      this.network.after(this.random() * this.oneCopyMs, () => peer.exit({ isSilent: kind === 'vanishing' }))
    }
  }
}

/** Runs a swarm until every honest receiver that stays has finished or failed. The same options give the same result. */
export function simulate(options = {}) {
  const swarm = new SeededSwarm(withDefaults(DEFAULTS, options))
  const { network, origin, peers, receivers, stayers, lengths, oneCopyMs } = swarm
  let heldBlocks = 0
  let heldAtMs
  while (swarm.isRunning) {
    swarm.step()
    if (heldAtMs !== undefined) continue
    while (stayers.some(({ inventory }) => inventory.has[heldBlocks])) heldBlocks++
    if (heldBlocks < lengths.length) continue
    heldAtMs = network.now
    if (options.killsOrigin) origin.exit()
  }
  const sum = (of) => peers.reduce((total, peer) => total + of(peer), 0)
  const modelBytes = lengths.length * BLOCK_BYTES
  const fetchers = receivers.filter(({ role }) => role !== 'mute')
  const payloadBytes = BLOCK_BYTES * fetchers.reduce((total, { inventory }) => total + flagged(inventory.has).length, 0)
  return {
    ...swarm.outcome(),
    oneCopyMs,
    heldAtMs,
    isOriginGone: origin.isGone,
    originCopies: origin.sentBytes / modelBytes,
    crossZoneCopies: swarm.crossZoneBytes / modelBytes,
    controlShare: network.controlBytes / payloadBytes,
    wastedShare: sum(({ sentBytes }) => sentBytes) / payloadBytes - 1,
    mostNeighbours: Math.max(...peers.map(({ mostNeighbours }) => mostNeighbours)),
    bans: sum(({ banned }) => banned.size),
    dials: swarm.dials,
  }
}
