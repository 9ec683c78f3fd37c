import { setTimeout as sleep } from 'node:timers/promises'
import { grouped } from '../errors.js'
import type { Contact } from '../host/address.js'
import { LANES_FEATURE } from '../host/names.js'
import type { Context } from '../peer/context.js'
import type { Admitter, Session } from '../session/admission.js'
import { type PeerErrors, peerName } from '../session/peer-errors.js'
import { hasRefused, reach } from '../session/reach.js'
import { deriveKey } from '../session/secrets.js'
import type { GroupThread } from './group-thread.js'
import { Piping } from './piping.js'

/** Of those that others dial. A lane leaves libp2p, whose limit on connections then no longer counts it. */
const MAX_LINKS = 1024
const HELLO_MS = 10_000
const FIRST_RETRY_MS = 100
const LAST_RETRY_MS = 1000

/** Whom a door leads to: a seat, or with none the coordinator. Its key opens no other. */
function doorTo(context: Context, secret: Uint8Array, seat: string | undefined): Admitter {
  return {
    keys: [deriveKey(secret, 'proof', Buffer.from(seat === undefined ? 'coordinator' : `seat ${seat}`))],
    featuresFor: () => (context.settings.lanes ? [LANES_FEATURE] : []),
  }
}

export interface DoorwayOptions {
  context: Context
  thread: GroupThread
  secret: Uint8Array
  /** This side's, unless it is the coordinator. */
  seat: string | undefined
  /** Its number in the thread. */
  owner: number
}

/** How a seat or a coordinator gets its links, dialling or dialled. Holding the ticket is what admits. */
export class Doorway implements Admitter {
  readonly keys: Uint8Array[]
  readonly featuresFor: Admitter['featuresFor']
  /** The seats that a link has been opened to. One that breaks is never made again. */
  readonly #linked = new Set<string | undefined>()
  readonly #options: DoorwayOptions
  #inboundCount = 0

  constructor(options: DoorwayOptions) {
    const { keys, featuresFor } = doorTo(options.context, options.secret, options.seat)
    this.keys = keys
    this.featuresFor = featuresFor
    this.#options = options
  }

  async join(session: Session): Promise<void> {
    const said = await session.stream.first(HELLO_MS).catch(() => undefined)
    if (said?.seat === undefined || !/^[\w-]{1,64}$/.test(said.seat)) session.stream.close('it named no seat')
    else if (this.#inboundCount >= MAX_LINKS) this.#refuse(session)
    else {
      this.#inboundCount++
      await this.#pipe(session, said.seat, () => this.#inboundCount--)
    }
  }

  forget(seat: string): void {
    this.#linked.delete(seat)
  }

  /** Dials until there is a link, or the signal aborts, or a coordinator refuses. Returns whether there is one. */
  async dial(
    seat: string | undefined,
    contacts: Contact[],
    peerErrors: PeerErrors,
    signal: AbortSignal,
  ): Promise<boolean> {
    const { context, secret } = this.#options
    const attempt = { context, admitter: doorTo(context, secret, seat), peerErrors, takesStrangers: false, signal }
    for (let waitMs = FIRST_RETRY_MS; !signal.aborted; waitMs = Math.min(2 * waitMs, LAST_RETRY_MS)) {
      let refusals = 0
      for (const contact of contacts) {
        if (this.#linked.has(seat) || signal.aborted) break
        const reached = await reach({ ...attempt, contact, onAddresses: () => {} })
        if (Array.isArray(reached)) {
          if (hasRefused(contact, reached)) refusals++
        } else if ('stream' in reached) {
          reached.stream.send({ seat: this.#options.seat })
          const problem = await this.#pipe(reached, seat)
          if (problem !== undefined) peerErrors.note(peerName(reached.name, reached.remoteId), 'UNREACHABLE', problem)
        }
      }
      if (this.#linked.has(seat)) return true
      if (seat === undefined && refusals === contacts.length) return false
      await sleep(waitMs, undefined, { signal }).catch(() => {})
    }
    return false
  }

  #refuse({ stream }: Session): void {
    this.#options.context.host.tellOfLimit(MAX_LINKS, 'links to the workers of one group', 'further ones are refused')
    stream.send({ goodbye: { reason: `it is at its limit of ${grouped(MAX_LINKS)} links to workers` } })
    stream.close('full')
  }

  async #pipe(session: Session, seat: string | undefined, onEnd = () => {}): Promise<string | undefined> {
    const { context, thread, owner } = this.#options
    const { settled, closed } = new Piping(session, context, thread, { owner, seat })
    const problem = await settled
    if (problem === undefined) void closed.then(onEnd)
    else onEnd()
    if (problem === undefined && this.#options.seat !== undefined) this.#linked.add(seat)
    return problem
  }
}
