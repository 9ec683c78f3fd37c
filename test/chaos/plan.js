import { seededRandom } from '../support/random.js'

/** What peers are given while faults may still come. A fault lasts for up to three times as long. */
export const TIMEOUT_MS = 2000
/** What a command is given once all faults are over, when it must succeed however busy the machine is. */
export const CALM_TIMEOUT_MS = 20_000
/** A run has hung when nothing starts, ends, is inflicted or is healed for this long. */
export const HANG_MS = 3 * CALM_TIMEOUT_MS

const PEER_FAULTS = ['kill', 'freeze', 'partition', 'loss', 'disk', 'damage', 'lie', 'emfile', 'user', 'tamper']
/** What the Hub or S3 does. With `vouch` it gives wrong bytes to one member only. */
export const ORIGIN_FAULTS = ['vouch', 'change', 'cut', 'stall', 'whole', 'busy', 'expire']
export const FAULTS = [...PEER_FAULTS, ...ORIGIN_FAULTS]
/** Rounds use no files. */
export const SCENARIOS = {
  fetch: PEER_FAULTS,
  channel: PEER_FAULTS.filter((kind) => kind !== 'tamper'),
  rounds: ['kill', 'freeze', 'partition', 'loss', 'lie'],
  origin: [...ORIGIN_FAULTS, 'kill', 'freeze', 'partition', 'loss', 'disk', 'damage', 'lie'],
}
/** Of every so many seeds, the first `PEER_SEEDS` take turns among the other scenarios, and the rest are `origin`'s. */
export const FULL_RUNS = 300
const PEER_SEEDS = 200

/** The scenario of a seed, and a number that counts through the scenario's faults. */
function turnOf(seed) {
  const names = Object.keys(SCENARIOS).filter((name) => name !== 'origin')
  if (seed % FULL_RUNS >= PEER_SEEDS) return ['origin', seed - PEER_SEEDS]
  return [names[seed % names.length], Math.floor(seed / names.length)]
}

export function diceOf(seed) {
  const random = seededRandom(`chaos ${seed}`)
  const between = (least, most) => least + Math.floor(random() * (most - least + 1))
  return { between, chance: (odds) => random() < odds, pick: (items) => items[between(0, items.length - 1)] }
}

function shapeOf(scenario, { between, chance, pick }) {
  if (scenario === 'rounds') {
    return {
      peers: pick([3, 3, 3, 4]),
      elements: between(150_000, 300_000),
      wire: pick(['exact', 'bf16', 'int8']),
      onFailure: pick(['continue', 'continue', 'throw']),
      lanes: chance(0.8),
    }
  }
  const shape = { kib: between(3000, 5000), compress: pick(['auto', 'on', 'off']), lanes: chance(0.8) }
  if (scenario === 'fetch') return { ...shape, peers: pick([1, 2, 2, 3]), isUpgrade: chance(0.4) }
  if (scenario === 'origin') return { ...shape, kib: 2 * shape.kib, peers: pick([2, 3, 3, 4]) }
  return { ...shape, peers: pick([1, 2, 2]), isUpgrade: chance(0.7), keep: between(1, 2) }
}

/** A member with no route needs one that stays to serve it, so `peer2` is then a daemon. */
function teamOf(peers, faults, { chance, pick }) {
  // SeaweedFS has neither hashes nor signed addresses.
  const store = faults.some(({ kind }) => kind === 'vouch' || kind === 'expire') ? 'hub' : pick(['hub', 's3'])
  const unrouted = peers.length > 2 && chance(0.5) && { name: peers.at(-1), route: pick(['refused', 'dropped']) }
  const daemons = peers.filter((name) => chance(0.5) || (unrouted && name === 'peer2'))
  return { store, daemons, ...(unrouted && { unrouted }) }
}

function victimsOf(scenario, kind, peers) {
  if (scenario === 'origin') {
    if (kind === 'vouch' || kind === 'lie') return ['peer2']
    if (ORIGIN_FAULTS.includes(kind)) return ['origin']
    if (kind === 'kill' || kind === 'freeze') return peers
  }
  if (['damage', 'user', 'tamper'].includes(kind)) return ['peer1']
  if (kind === 'emfile') return ['origin', 'peer1']
  if (kind === 'disk') return scenario === 'channel' ? ['peer1', 'peer1', 'origin'] : ['peer1']
  if (kind === 'lie') return scenario === 'rounds' ? peers : ['origin', 'origin', ...peers.slice(1)]
  return ['origin', ...peers]
}

/**
 * Successive seeds count through the scenarios and their faults, and chance adds up to two more faults. `origin` is the
 * sharer, the publisher, the coordinator, or the Hub or S3. A fault comes when `peer1` is `atPercent` through its transfer.
 */
export function planOf(seed) {
  const dice = diceOf(seed)
  const { between, chance, pick } = dice
  const [scenario, turn] = turnOf(seed)
  const kinds = SCENARIOS[scenario]
  const shape = shapeOf(scenario, dice)
  const peers = Array.from({ length: shape.peers }, (_, index) => `peer${index + 1}`)
  const extra = Array.from({ length: between(0, 2) }, () => pick(kinds))
  const faults = [...new Set([kinds[turn % kinds.length], ...extra])].map((kind) => {
    const victim = pick(victimsOf(scenario, kind, peers))
    const fault = { kind, victim, atPercent: between(10, 80), holdMs: between(TIMEOUT_MS / 4, 2 * TIMEOUT_MS) }
    // It shows only once a further file or socket is needed.
    if (kind === 'emfile') fault.holdMs += TIMEOUT_MS
    // A team is done with its origin before `peer1` has all its blocks.
    if (scenario === 'origin' && [...ORIGIN_FAULTS, 'lie'].includes(kind)) fault.atPercent >>= 1
    if (kind === 'loss') fault.percent = between(5, 30)
    if (kind === 'partition' && chance(0.5)) fault.from = pick(['origin', ...peers].filter((name) => name !== victim))
    // A follower rightly waits for ever, and a frozen peer cannot give up.
    const mayLast = scenario !== 'channel' && kind !== 'loss' && !(kind === 'freeze' && victim === 'peer1')
    return { ...fault, isLasting: mayLast && chance(0.3) }
  })
  return { seed, scenario, ...shape, peers, faults, ...(scenario === 'origin' && teamOf(peers, faults, dice)) }
}
