import { BLOCK_BYTES } from '../../dist/dag/cut.js'
import { SimulatedSwarm, withDefaults } from './swarm-simulator.js'
import { SimulatedMember } from './swarm-simulator-member.js'
import { SimulatedOrigin } from './swarm-simulator-origin.js'

const NO_LIMIT_MBIT = 1e6
const SLOW_FACTOR = 100
const TINY_FILE_BYTES = 4096

/** docs/contributing/simulator.md says what each means. */
const DEFAULTS = {
  seed: 1,
  members: 6,
  blocks: 512,
  files: 4,
  tinyFiles: 0,
  headBytes: 32 * 1024,
  mbit: 1000,
  originMbit: NO_LIMIT_MBIT,
  memberMbit: NO_LIMIT_MBIT,
  connectionMbit: NO_LIMIT_MBIT,
  originLatencyMs: 50,
  ignoresRanges: false,
  outageMs: 0,
  delayMs: 10,
  startWithinMs: 100,
  discovery: 'team',
  timeoutMs: 30_000,
  seedForMs: 0,
  killed: 0,
  frozen: 0,
  slow: 0,
  routeless: 0,
  streaming: 0,
  pick: () => true,
}

/** Members that start with nothing, and an origin that has everything. */
class ColdSwarm extends SimulatedSwarm {
  claimMessages = 0
  #discovery
  #joined = []

  constructor(options) {
    const { blocks, files, tinyFiles, headBytes, mbit, originMbit, memberMbit } = options
    super(options, new Uint32Array(blocks + tinyFiles).fill(BLOCK_BYTES).fill(TINY_FILE_BYTES, blocks))
    this.fileStarts = Uint32Array.from({ length: files + tinyFiles + 1 }, (_, file) =>
      file < files ? Math.floor((file * blocks) / files) : blocks + file - files,
    )
    this.headBytes = headBytes
    this.modelBytes = blocks * BLOCK_BYTES + tinyFiles * TINY_FILE_BYTES
    this.oneCopyMs = this.modelBytes / (125 * Math.min(mbit, originMbit, memberMbit))
    this.origin = new SimulatedOrigin(this.network, options)
    this.#discovery = options.discovery
    const kinds = ['killed', 'frozen', 'slow', 'routeless'].flatMap((kind) => Array(options[kind]).fill(kind))
    for (let index = 0; index < options.members; index++)
      this.#addMember(kinds[options.members - 1 - index], index, options)
  }

  /** A member has read the heads. It hears of the others from the team's catalog, or knows only the first member. */
  introduce(member) {
    if (this.#discovery === 'contact') {
      const dial = member.plan.keep(this.peers[0].contact)
      if (dial !== undefined) member.dial(dial)
      return
    }
    const others = this.#joined.filter(({ isGone, isSilent }) => !isGone || isSilent)
    this.#joined.push(member)
    this.network.after(2 * this.network.delayMs, () => {
      member.learn(others.map(({ contact }) => contact))
      for (const other of others) other.learn([member.contact])
    })
  }

  #addMember(kind, index, { members, mbit, originMbit, memberMbit, startWithinMs, streaming, pick }) {
    const usualMbit = Math.min(mbit, originMbit, memberMbit)
    const member = new SimulatedMember(this, {
      mbit,
      originMbit: { slow: usualMbit / SLOW_FACTOR, routeless: 0 }[kind] ?? memberMbit,
      pick: [...this.lengths.keys()].filter((block) => pick(index, block)),
      isStreaming: index < streaming,
    })
    this.network.after(this.random() * startWithinMs, () => member.start())
    if (kind !== 'killed' && kind !== 'frozen') return this.stayers.push(member)
    const fastestMs = this.modelBytes / (125 * Math.min(mbit, originMbit, members * memberMbit))
    this.network.after(this.random() * fastestMs, () => member.exit({ isSilent: kind === 'frozen' }))
  }
}

/** Runs a cold swarm until every member that stays has finished or failed. The same options give the same result. */
export function simulateCold(options = {}) {
  const swarm = new ColdSwarm(withDefaults(DEFAULTS, options))
  const { network, origin, stayers, modelBytes, oneCopyMs } = swarm
  while (swarm.isRunning) swarm.step()
  return {
    ...swarm.outcome(),
    oneCopyMs,
    frontMs: Math.max(...stayers.map(({ frontAt }) => frontAt)),
    originCopies: origin.sentBytes / modelBytes,
    requests: origin.requests,
    claimMessages: swarm.claimMessages,
    controlShare: network.controlBytes / (swarm.peers.length * modelBytes),
  }
}
