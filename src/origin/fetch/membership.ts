// Joins the provisional swarm of a version, with a manifest from the origin or, failing that, from another member.
import { setTimeout as sleep } from 'node:timers/promises'
import type { ProvisionalManifest } from '../../dag/provisional.js'
import { asTensorSwapError, type ErrorCode, TensorSwapError, throwIfAborted } from '../../errors.js'
import { IDLE_MS } from '../../exchange/neighbours.js'
import type { Contact } from '../../host/address.js'
import { parseTicket } from '../../session/ticket.js'
import type { Content } from '../../swarm/content.js'
import type { Provisional } from '../../swarm/provisional/provisional.js'
import type { Swarm } from '../../swarm/swarm.js'
import type { Hold, Swarms } from '../../swarm/swarms.js'
import type { TeamCatalog } from '../../team/catalog.js'
import type { CatalogEntry, RepoFile } from '../../team/catalog-entry.js'
import { readProvisional } from './heads.js'
import type { ReadableTree } from './version.js'

/** The origin has this long to give the heads before the team is asked too. Heads that it gives need no trust. */
const HEAD_START_MS = 1500
const ASK_TEAM_EVERY_MS = 500
/** After the origin has failed, members that were asked a little later have this long to begin. */
const TEAM_GRACE_MS = 5000
const REDIAL_EVERY_MS = 2000
const MAX_REDIALLED = 16
/** These say that this member cannot read the origin, which others may. */
const NO_ROUTE = new Set<ErrorCode>(['UNREACHABLE', 'TIMEOUT', 'REFUSED', 'NOT_FOUND'])

/** What joining needs of the local peer. */
export interface JoiningPeer {
  swarms: Swarms
  catalog: TeamCatalog
  bytes: { origin: number }
  settings: { secretFile: string | undefined }
}

export interface JoinOptions {
  /** The files that the manifest must have. */
  needed: RepoFile[]
  /** The files that it has too, if their heads can be had. The default is the rest of the listing. */
  others?: RepoFile[]
  signal: AbortSignal
  /** Set if the heads must come from the origin. */
  isWary?: boolean
  /** Whether a finished entry of the team's makes the fetch needless. */
  isSupplied(entry: CatalogEntry): boolean
}

export function isNoRoute(error: unknown): boolean {
  return NO_ROUTE.has(asTensorSwapError(error).code)
}

function wrongHeads({ tree, reader }: ReadableTree): TensorSwapError {
  const problem = `another member of the team has given other headers for ${tree.repo} than ${reader.name} does`
  return new TensorSwapError('BAD_CHECKSUM', problem)
}

/** Joins the swarm of a member that has the heads, once one turns up. */
async function joinOthers(peer: JoiningPeer, { tree }: ReadableTree, options: JoinOptions): Promise<Hold> {
  const { needed, signal, isSupplied } = options
  const lacking = new Set<string>()
  const isNew = (entry: CatalogEntry): boolean => (entry.isProvisional ? !lacking.has(entry.root) : isSupplied(entry))
  const watch = peer.catalog.watch(tree.repo)
  try {
    for (; ; await sleep(ASK_TEAM_EVERY_MS, undefined, { signal })) {
      const entry = (await watch.next(tree.commit, signal)).find(isNew)
      if (entry === undefined) continue
      if (!entry.isProvisional) throw new TensorSwapError('UNREACHABLE', `the origin of ${tree.repo} is slow to answer`)
      const { root, peers } = parseTicket(peer.catalog.ticketFor(entry.root))
      const hold = peer.swarms.holdProvisional(root, tree.repo)
      for (const contact of peers) hold.swarm.introductions.add(contact)
      // A member that has gone meanwhile is no reason to fail, while the origin or another member may yet answer.
      await hold.swarm.firstSource(signal, true).catch(() => {})
      const manifest = hold.swarm.content?.manifest
      if (needed.every(({ path, size }) => manifest?.file(path)?.size === size) && !signal.aborted) return hold
      if (manifest !== undefined) lacking.add(entry.root)
      await hold.release()
    }
  } finally {
    watch.close()
  }
}

/** One call's place in a provisional swarm. */
export class Membership {
  /** The bytes of heads that have come from the origin. */
  headBytes = 0
  readonly #peer: JoiningPeer
  readonly #version: ReadableTree
  readonly #stopped = new AbortController()
  readonly #misled = new AbortController()
  /** Resolves once the origin has given the heads, which shows that there is a route to it. */
  #ownManifest: Promise<ProvisionalManifest> | undefined
  #hold: Hold | undefined
  #announcing: Promise<{ withdraw(): void }> | undefined
  #redialTimer: NodeJS.Timeout | undefined

  private constructor(peer: JoiningPeer, version: ReadableTree) {
    this.#peer = peer
    this.#version = version
  }

  static async join(peer: JoiningPeer, version: ReadableTree, options: JoinOptions): Promise<Membership> {
    const membership = new Membership(peer, version)
    try {
      await membership.#join(options)
      return membership
    } catch (error) {
      await membership.leave()
      throwIfAborted(options.signal)
      throw error
    }
  }

  get swarm(): Swarm {
    return (this.#hold as Hold).swarm
  }

  get content(): Content {
    return this.swarm.content as Content
  }

  get provisional(): Provisional {
    return this.content.provisional as Provisional
  }

  /** Aborts if the heads were taken from another member, and the origin has since given different ones. */
  get misled(): AbortSignal {
    return this.#misled.signal
  }

  get hasTeam(): boolean {
    return this.#peer.settings.secretFile !== undefined
  }

  /** Tells the team of this fetch, and begins to dial the members that share it. */
  async announce(): Promise<void> {
    if (!this.hasTeam || this.#stopped.signal.aborted) return
    const { swarm } = this
    const met: Contact[] = []
    this.#announcing ??= this.#peer.catalog.listFetch(this.#version.tree, swarm.root.toString(), (contact) => {
      if (met.push(contact) > MAX_REDIALLED) met.shift()
      swarm.introductions.add(contact)
    })
    // A peer that is only learned of is dialled once, and the others' word of it comes only over a session.
    this.#redialTimer ??= setInterval(() => {
      if (swarm.isNeedy) for (const contact of met) swarm.contacts.learn(contact)
    }, REDIAL_EVERY_MS).unref()
    await this.#announcing
  }

  /** Stops reading the origin, and stays in the swarm for as long as other members keep asking for blocks. */
  async linger(): Promise<void> {
    this.#stop()
    for (let sent = -1; this.hasTeam && sent < this.swarm.tally.sent; await sleep(IDLE_MS, undefined, { ref: false }))
      sent = this.swarm.tally.sent
  }

  async leave(): Promise<void> {
    this.#stop()
    // A failure to announce has been thrown to the call that announced.
    await this.#announcing?.then(
      ({ withdraw }) => withdraw(),
      () => {},
    )
    await this.#hold?.release()
  }

  #stop(): void {
    this.#stopped.abort()
    clearInterval(this.#redialTimer)
  }

  async #join(options: JoinOptions): Promise<void> {
    const { tree, reader } = this.#version
    const { needed, signal } = options
    const paths = new Set(needed.map(({ path }) => path))
    const abort = (): void => this.#stopped.abort()
    throwIfAborted(signal)
    signal.addEventListener('abort', abort)
    try {
      this.#ownManifest = readProvisional({
        reader,
        needed,
        others: options.others ?? (this.hasTeam ? tree.files.filter(({ path }) => !paths.has(path)) : []),
        signal: this.#stopped.signal,
        heard: (bytes) => {
          this.headBytes += bytes
          this.#peer.bytes.origin += bytes
        },
      })
      this.#hold = this.hasTeam && !options.isWary ? await this.#joinThroughTeam(options) : undefined
      if (this.#hold === undefined) {
        const manifest = await this.#ownManifest
        this.#hold = this.#peer.swarms.holdProvisional(manifest.root, tree.repo)
        await this.swarm.adopt(manifest)
      }
      throwIfAborted(signal)
      this.#ownManifest.then(
        (own) => (this.#hasHeadsOf(own, needed) ? this.#addRoute() : this.#misled.abort(wrongHeads(this.#version))),
        (error) => this.#stopped.signal.aborted || this.provisional.origin.noteFailure(asTensorSwapError(error)),
      )
    } finally {
      signal.removeEventListener('abort', abort)
    }
  }

  /** Resolves to undefined if the origin gives the heads first, or fails and the team does not have them. */
  async #joinThroughTeam(options: JoinOptions): Promise<Hold | undefined> {
    const decided = new AbortController()
    const signal = AbortSignal.any([this.#stopped.signal, decided.signal])
    let timer: NodeJS.Timeout | undefined
    const failure = (this.#ownManifest as Promise<unknown>).then(
      () => decided.abort(),
      (error) => {
        if (isNoRoute(error) && !signal.aborted) timer = setTimeout(() => decided.abort(), TEAM_GRACE_MS)
        else decided.abort()
      },
    )
    try {
      await Promise.race([failure, sleep(HEAD_START_MS, undefined, { signal })])
      return await joinOthers(this.#peer, this.#version, { ...options, signal })
    } catch (error) {
      if (!signal.aborted) throw error
      return undefined
    } finally {
      clearTimeout(timer)
      decided.abort()
    }
  }

  #hasHeadsOf(own: ProvisionalManifest, files: RepoFile[]): boolean {
    const joined = this.provisional.manifest
    return own === joined || files.every(({ path }) => Buffer.compare(own.headOf(path), joined.headOf(path)) === 0)
  }

  #addRoute(): void {
    const { reader, tree } = this.#version
    const { signal } = this.#stopped
    if (signal.aborted) return
    const files = new Map(tree.files.map((file) => [file.path, file]))
    const remove = this.provisional.origin.addRoute({
      name: reader.name,
      get ignoresRanges() {
        return reader.ignoresRanges
      },
      read: (path, ...range) => reader.read(files.get(path) as RepoFile, ...range),
    })
    signal.addEventListener('abort', remove)
  }
}
