import { STEP_MS } from './swarm-simulator-network.js'

const OUTAGE_AT_MS = 2000

const stepBytes = (mbit) => mbit * 125 * STEP_MS

/** The answer to one request, as a flow of the network. */
class Response {
  grantedBytes = 0

  constructor(client, bytes, onBytes) {
    Object.assign(this, { client, leftBytes: bytes, onBytes, up: client.origin.up, down: client.down })
  }

  /** What the origin is willing to send in this step. */
  get unsentBytes() {
    const { origin, memberBytes, responses } = this.client
    const limitBytes = Math.min(origin.connectionBytes, memberBytes / Math.max(responses.size, 1))
    return Math.min(this.leftBytes, Math.ceil(limitBytes))
  }

  moved(bytes) {
    this.client.origin.sentBytes += bytes
    this.leftBytes -= bytes
    if (this.leftBytes === 0) this.client.responses.delete(this)
    this.onBytes?.(bytes)
  }

  /** The origin goes on sending for a while, and those bytes are wasted. */
  abort() {
    const { network, latencyMs } = this.client.origin
    this.onBytes = undefined
    network.after(latencyMs, () => {
      this.leftBytes = 0
      this.client.responses.delete(this)
    })
  }
}

/** The Hub or a bucket. Its uplink, each member's share and each connection may all be limited. */
export class SimulatedOrigin {
  sentBytes = 0
  requests = 0

  constructor(network, { originMbit, connectionMbit, originLatencyMs, ignoresRanges, outageMs }) {
    Object.assign(this, { network, ignoresRanges, latencyMs: originLatencyMs, up: network.addLink(originMbit) })
    this.connectionBytes = stepBytes(connectionMbit)
    if (outageMs === 0) return
    network.after(OUTAGE_AT_MS, () => Object.assign(this.up, { stepBytes: 0 }))
    network.after(OUTAGE_AT_MS + outageMs, () => Object.assign(this.up, { stepBytes: stepBytes(originMbit) }))
  }

  /** Returns a member's function for making a request. `down` is its link, and `mbit` the most that it is given. */
  clientFor(down, mbit) {
    const client = { origin: this, down, memberBytes: stepBytes(mbit), responses: new Set() }
    return (bytes, onBytes) => {
      const response = new Response(client, bytes, onBytes)
      this.requests++
      this.network.after(this.latencyMs, () => {
        client.responses.add(response)
        this.network.start(response)
      })
      return response
    }
  }
}
