/** The clock moves in steps, and every delay is rounded up to one. */
export const STEP_MS = 10
/** Around each message: a length prefix, a yamux header, Noise's length and tag, a TCP packet and its ACK. */
const MESSAGE_OVERHEAD_BYTES = 2 + 12 + 18 + 66 + 66
const PACKET = { payloadBytes: 1448, headerBytes: 66 }
/** Each round shares out what the last left over, so a few come close to max-min fairness, and never exceed a link. */
const SHARING_ROUNDS = 4

export function wireBytes(family, message) {
  const { length } = family.encode(message)
  return length + MESSAGE_OVERHEAD_BYTES + Math.floor(length / PACKET.payloadBytes) * PACKET.headerBytes
}

/** One direction of a host's connection to the network. */
export class Link {
  /** What it can still carry in this step. Control traffic can leave it in debt. */
  leftBytes = 0
  flowCount = 0
  shareBytes = 0

  constructor(mbit) {
    this.stepBytes = mbit * 125 * STEP_MS
  }
}

/**
 * A virtual clock, and links that are shared fairly between flows. A flow has `up` and `down` links and
 * `unsentBytes`, and is told by `moved(bytes)` how many of those each step has carried.
 */
export class Network {
  now = 0
  controlBytes = 0
  #links = []
  #flows = new Set()
  #due = new Map()

  constructor(delayMs) {
    this.delayMs = delayMs
  }

  addLink(mbit) {
    this.#links.push(new Link(mbit))
    return this.#links.at(-1)
  }

  after(ms, action) {
    const at = this.now + Math.max(1, Math.ceil(ms / STEP_MS)) * STEP_MS
    const actions = this.#due.get(at)
    if (actions === undefined) this.#due.set(at, [action])
    else actions.push(action)
  }

  /** Control traffic goes ahead of the flows, and takes its bytes from their links. */
  spend(from, to, bytes) {
    this.controlBytes += bytes
    from.up.leftBytes -= bytes
    to.down.leftBytes -= bytes
  }

  spendBothWays(one, other, bytes) {
    this.spend(one, other, bytes)
    this.spend(other, one, bytes)
  }

  /** The flow runs until it has nothing unsent. */
  start(flow) {
    this.#flows.add(flow)
  }

  step() {
    this.#carry()
    this.now += STEP_MS
    for (const action of this.#due.get(this.now) ?? []) action()
    this.#due.delete(this.now)
  }

  #carry() {
    for (const link of this.#links) link.leftBytes = Math.min(link.leftBytes, 0) + link.stepBytes
    const flows = [...this.#flows]
    for (const flow of flows) flow.grantedBytes = 0
    let hungry = flows
    for (let round = 0; round < SHARING_ROUNDS; round++) {
      hungry = hungry.filter((f) => f.grantedBytes < f.unsentBytes && f.up.leftBytes >= 1 && f.down.leftBytes >= 1)
      for (const { up, down } of hungry) {
        up.shareBytes = up.leftBytes / ++up.flowCount
        down.shareBytes = down.leftBytes / ++down.flowCount
      }
      for (const flow of hungry) {
        const { up, down } = flow
        const bytes = Math.floor(Math.min(up.shareBytes, down.shareBytes, flow.unsentBytes - flow.grantedBytes))
        flow.grantedBytes += bytes
        up.leftBytes -= bytes
        down.leftBytes -= bytes
        up.flowCount = 0
        down.flowCount = 0
      }
    }
    for (const flow of flows) {
      if (flow.grantedBytes > 0) flow.moved(flow.grantedBytes)
      if (flow.unsentBytes === 0) this.#flows.delete(flow)
    }
  }
}
