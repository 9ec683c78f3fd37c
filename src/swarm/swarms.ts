import { randomBytes } from 'node:crypto'
import { setTimeout as sleep } from 'node:timers/promises'
import type { CID } from 'multiformats/cid'
import type { Manifest } from '../dag/manifest.js'
import { asTensorSwapError, TensorSwapError, throwIfAborted } from '../errors.js'
import { deriveKey, isPublic, PUBLIC_SECRET, SECRET_BYTES } from '../session/secrets.js'
import type { Ticket } from '../session/ticket.js'
import { startTicks } from '../session/ticks.js'
import { blockMap, borrowedLayouts } from '../store/blocks/borrow.js'
import type { FileLayout } from '../store/blocks/holding.js'
import type { SwarmsOptions } from './options.js'
import { Standby } from './standby.js'
import { type ProvisionalSpec, type SharedBySwarms, Swarm } from './swarm.js'

/** The team is asked first, which spares most fetches a second round of dials. */
const PUBLIC_LATER_MS = 300
/** With the manifest at hand, no peer may be needed. The model then counts as the team's, unless a peer answers in this time. */
const DECIDE_MS = 2000
/** How often the swarms that have no timer of their own, and the standby links, are ticked. */
const IDLE_TICK_MS = 1000

/** One use of a swarm. The swarm closes when its last use is released. */
export interface Hold {
  swarm: Swarm
  release(): Promise<void>
}

function keyOf(root: CID, secret: Uint8Array): string {
  return `${root} ${Buffer.from(secret).toString('hex')}`
}

/** A peer's swarms, one for each root and secret. */
export class Swarms {
  readonly #options: SwarmsOptions
  readonly #teamKey: Uint8Array | undefined
  /** It stands in for the team's key where there is none. */
  readonly #privateKey = randomBytes(SECRET_BYTES)
  readonly #entries = new Map<string, { swarm: Swarm; users: number }>()
  readonly #shared: SharedBySwarms = {
    bases: new Set(),
    standby: new Standby((tag) => !!this.all.find((swarm) => swarm.tag === tag)?.confirmParking()),
    teamSecret: (root) => this.teamSecret(root),
  }
  /** It runs while there is any swarm. */
  #idleTimer: NodeJS.Timeout | undefined

  constructor(options: SwarmsOptions, teamKey: Uint8Array | undefined) {
    this.#options = options
    this.#teamKey = teamKey
  }

  get all(): Swarm[] {
    return [...this.#entries.values()].map(({ swarm }) => swarm)
  }

  /**
   * The secret that the team has for a root. It is never used to fetch for a ticket that has another secret. A stranger's ticket could name a team model's
   * root, and have us fetch it from the team and serve it to the stranger.
   */
  teamSecret(root: CID): Uint8Array<ArrayBuffer> | undefined {
    return this.#teamKey && deriveKey(this.#teamKey, 'team', root.bytes)
  }

  /** The secret of a swarm that has this model's manifest. */
  secretOf(root: CID): Uint8Array<ArrayBuffer> | undefined {
    return this.all.find((swarm) => swarm.content !== undefined && swarm.root.equals(root))?.secret
  }

  /** The swarm of the members that are fetching one listing of `repo`. With no team, no other peer can join it. */
  holdProvisional(root: CID, repo: string): Hold {
    const secret = deriveKey(this.#teamKey ?? this.#privateKey, 'provisional', root.bytes)
    return this.hold(root, secret, { repo, hasTeam: this.#teamKey !== undefined })
  }

  /** The secret for a model that this peer has made itself, and that no ticket names yet. */
  localSecret(root: CID): Uint8Array<ArrayBuffer> {
    return deriveKey(this.#teamKey ?? this.#privateKey, 'team', root.bytes)
  }

  hold(root: CID, secret: Uint8Array<ArrayBuffer>, provisional?: ProvisionalSpec): Hold {
    const key = keyOf(root, secret)
    const entry = this.#entries.get(key) ?? {
      swarm: new Swarm(this.#options, this.#shared, root, secret, provisional),
      users: 0,
    }
    this.#entries.set(key, entry)
    entry.users++
    this.#startIdleTimer()
    if (provisional?.hasTeam !== false)
      for (const contact of this.#options.named) entry.swarm.contacts.add(contact, true)
    const release = async (): Promise<void> => {
      if (--entry.users > 0) return
      this.#entries.delete(key)
      if (this.#entries.size === 0) this.#stopIdleTimer()
      await entry.swarm.close()
    }
    return { swarm: entry.swarm, release }
  }

  /** Resolves once the swarm has the manifest. If the caller gives it as `known`, no peer is needed. */
  async join(ticket: Ticket, known: Manifest | undefined, signal: AbortSignal): Promise<Hold> {
    const { root, secret } = ticket
    const team = this.teamSecret(root)
    if (secret !== undefined || team === undefined)
      return this.#joinUnder(ticket, secret ?? PUBLIC_SECRET, known, signal)
    const here = [team, PUBLIC_SECRET].find((each) => this.#entries.get(keyOf(root, each))?.swarm.content)
    const { named, settings } = this.#options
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

  async close(): Promise<void> {
    this.#stopIdleTimer()
    await Promise.allSettled(this.all.map((swarm) => swarm.close()))
  }

  /** A closure made in `hold` would keep that call's swarm in memory for as long as the timer runs. */
  #startIdleTimer(): void {
    this.#idleTimer ??= startTicks(IDLE_TICK_MS, (now, elapsedMs) => {
      this.#shared.standby.tick(now, elapsedMs)
      for (const { swarm } of this.#entries.values()) swarm.tickIfIdle(now, elapsedMs)
    })
  }

  #stopIdleTimer(): void {
    clearInterval(this.#idleTimer)
    this.#idleTimer = undefined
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

  /** A root alone may name the team's model or a public one. Both swarms are tried, and the first to find a source wins. */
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
