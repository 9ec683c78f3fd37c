import { setTimeout as sleep } from 'node:timers/promises'
import type { CID } from 'multiformats/cid'
import type { Manifest } from '../dag/manifest.js'
import { asTensorSwapError, TensorSwapError, throwIfAborted } from '../errors.js'
import type { Context } from '../peer/context.js'
import { deriveKey, isPublic, PUBLIC_SECRET } from '../session/secrets.js'
import type { Ticket } from '../session/ticket.js'
import { borrowedLayouts } from '../store/blocks/borrow.js'
import type { FileLayout } from '../store/blocks/holding.js'
import { blockMap } from '../store/fetched/previous.js'
import { Swarm } from './swarm.js'

/** The team is asked first, which spares most fetches a second round of dials. */
const PUBLIC_LATER_MS = 300
/** With the manifest at hand no peer may be needed, so it is the team's unless another answers within this time. */
const DECIDE_MS = 2000

/** A use of a swarm, which closes with the last of them. */
export interface Hold {
  swarm: Swarm
  release(): Promise<void>
}

function keyOf(root: CID, secret: Uint8Array): string {
  return `${root} ${Buffer.from(secret).toString('hex')}`
}

/** A peer's swarms, one for each root and secret. */
export class Swarms {
  readonly #context: Context
  readonly #teamKey: Uint8Array | undefined
  readonly #entries = new Map<string, { swarm: Swarm; users: number }>()

  constructor(context: Context, teamKey: Uint8Array | undefined) {
    this.#context = context
    this.#teamKey = teamKey
  }

  get all(): Swarm[] {
    return [...this.#entries.values()].map(({ swarm }) => swarm)
  }

  /**
   * It is never used to fetch for a ticket that has another secret. A stranger's ticket could name a team model's
   * root, and have us fetch it from the team and serve it to the stranger.
   */
  teamSecret(root: CID): Uint8Array<ArrayBuffer> | undefined {
    return this.#teamKey && deriveKey(this.#teamKey, 'team', root.bytes)
  }

  hold(root: CID, secret: Uint8Array<ArrayBuffer>): Hold {
    const key = keyOf(root, secret)
    const entry = this.#entries.get(key) ?? { swarm: new Swarm(this.#context, root, secret), users: 0 }
    this.#entries.set(key, entry)
    entry.users++
    for (const contact of this.#context.named) entry.swarm.contacts.add(contact, true)
    const release = async (): Promise<void> => {
      if (--entry.users > 0) return
      this.#entries.delete(key)
      await entry.swarm.close()
    }
    return { swarm: entry.swarm, release }
  }

  /** Resolves once the swarm has the manifest. `known` is that, where the caller has it, and then no peer is needed. */
  async join(ticket: Ticket, known: Manifest | undefined, signal: AbortSignal): Promise<Hold> {
    const { root, secret } = ticket
    const team = this.teamSecret(root)
    if (secret !== undefined || team === undefined)
      return this.#joinUnder(ticket, secret ?? PUBLIC_SECRET, known, signal)
    const here = [team, PUBLIC_SECRET].find((each) => this.#entries.get(keyOf(root, each))?.swarm.content)
    const { named, settings } = this.#context
    if (here !== undefined || (known !== undefined && named.length === 0 && !settings.mdns))
      return this.#joinUnder(ticket, here ?? team, known, signal)
    return this.#joinEither(ticket, team, known, signal)
  }

  /** Where blocks of a team's model lie in its other models on this machine. Any other model borrows nothing. */
  borrowable(swarm: Swarm): FileLayout[] {
    const isTeams = ({ root, secret }: Swarm): boolean => Buffer.from(this.teamSecret(root) ?? []).equals(secret)
    const manifest = swarm.content?.manifest
    if (manifest === undefined || !isTeams(swarm)) return []
    return this.all.flatMap((other) => {
      if (other === swarm || other.content === undefined || !isTeams(other)) return []
      const toNew = blockMap(other.content.manifest, manifest)
      return other.content.localBlocks.wholes.flatMap((holding) => borrowedLayouts(holding, toNew))
    })
  }

  async #joinUnder(
    ticket: Ticket,
    secret: Uint8Array<ArrayBuffer>,
    known: Manifest | undefined,
    signal: AbortSignal,
    isQuiet = false,
  ): Promise<Hold> {
    const hold = this.hold(ticket.root, secret)
    const { swarm } = hold
    try {
      for (const contact of ticket.peers) swarm.contacts.add(contact)
      if (swarm.content !== undefined) return hold
      if (known === undefined) await swarm.firstSource(signal, isQuiet)
      else {
        swarm.isWithheld = ticket.secret === undefined && isPublic(secret)
        await swarm.adopt(known)
      }
      return hold
    } catch (thrown) {
      await hold.release()
      const { code, message } = asTensorSwapError(thrown)
      if (code !== 'REFUSED' || ticket.secret !== undefined || this.#teamKey !== undefined) throw thrown
      throw new TensorSwapError(code, `${message}; a private model needs its ticket, or the team's --secret-file`)
    }
  }

  /** A root alone may be the team's or a public one. It is whichever has a source first. */
  async #joinEither(
    ticket: Ticket,
    team: Uint8Array<ArrayBuffer>,
    known: Manifest | undefined,
    signal: AbortSignal,
  ): Promise<Hold> {
    const decided = new AbortController()
    const either = AbortSignal.any([signal, decided.signal])
    const timer = known && setTimeout(() => decided.abort(), DECIDE_MS)
    const inTeam = this.#joinUnder(ticket, team, undefined, either)
    const inPublic = Promise.race([sleep(PUBLIC_LATER_MS, undefined, { signal: either }), inTeam])
      .catch(() => {})
      .then(async (found) => {
        throwIfAborted(either)
        return found ?? this.#joinUnder(ticket, PUBLIC_SECRET, undefined, either, true)
      })
    const winner = await Promise.any([inTeam, inPublic]).catch((error: AggregateError) => error)
    clearTimeout(timer)
    decided.abort()
    for (const result of await Promise.allSettled([inTeam, inPublic])) {
      if (result.status === 'fulfilled' && result.value !== winner) await result.value.release()
    }
    if (!(winner instanceof AggregateError)) return winner
    throwIfAborted(signal)
    if (known !== undefined) return this.#joinUnder(ticket, team, known, signal)
    const [ofTeam, ofPublic] = winner.errors.map(asTensorSwapError)
    throw /REFUSED|UNREACHABLE/.test(ofPublic.code) ? ofTeam : ofPublic
  }
}
