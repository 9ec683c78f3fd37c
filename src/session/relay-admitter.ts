// How a peer proves to a relay that it is of the relay's team: the usual admission, under a key used for nothing else.
import type { PeerStream } from '../host/peer-stream.js'
import { type Admitter, linkOf, Refusal, requestAdmission, type Session } from './admission.js'
import { deriveKey } from './secrets.js'

/** Keys are derived with this in place of a model's root. No root has these bytes. */
const ABOUT = Buffer.from('relay')

function relayKey(teamKey: Uint8Array): Uint8Array {
  return deriveKey(deriveKey(teamKey, 'team', ABOUT), 'proof', ABOUT)
}

/** The proof counts only while its session is open, so the session stays open, with no messages. */
function keepOpen({ stream }: Session, closed?: () => void): void {
  stream.onAny(() => stream.abort("a relay's session carries no messages"))
  stream.listen(closed)
}

/** The relay's side. It knows which peers have proved the team's key. Without a key it admits nobody. */
export class RelayAdmitter implements Admitter {
  readonly keys: Uint8Array[]
  /** How many sessions each member has open, by its id. */
  readonly #sessionCounts = new Map<string, number>()

  constructor(teamKey: Uint8Array | undefined) {
    this.keys = teamKey === undefined ? [] : [relayKey(teamKey)]
  }

  has(peerId: string): boolean {
    return this.#sessionCounts.has(peerId)
  }

  async join(session: Session): Promise<void> {
    this.#count(session.remoteId, 1)
    keepOpen(session, () => this.#count(session.remoteId, -1))
  }

  #count(peerId: string, change: number): void {
    const count = (this.#sessionCounts.get(peerId) ?? 0) + change
    if (count === 0) this.#sessionCounts.delete(peerId)
    else this.#sessionCounts.set(peerId, count)
  }
}

/** The side of a peer that wants a reservation. Resolves to false if the relay has another key, or none. */
export async function proveTeamToRelay(stream: PeerStream, teamKey: Uint8Array): Promise<boolean> {
  try {
    keepOpen(await requestAdmission(linkOf(stream), { keys: [relayKey(teamKey)] }))
    return true
  } catch (error) {
    if (error instanceof Refusal) return false
    throw error
  }
}
