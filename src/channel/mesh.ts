import type { Contact } from '../host/address.js'
import type { Session } from '../session/admission.js'
import type { Heartbeat } from '../session/heartbeat.js'
import { Mesh, type MeshPeer, type MeshSession } from '../session/mesh.js'
import { PeerErrors } from '../session/peer-errors.js'
import { FollowerReports, type OwnReport } from './follower-reports.js'
import { PatchExchange, type PatchPeer } from './patch/patch-exchange.js'
import type { Heading } from './patch/pieces.js'
import { type Channel, idOf, type VersionRecord, verifyVersion } from './record.js'
import { ChannelMessage, type ChannelStanding, type SignedVersion } from './wire.js'

const TICK_MS = 100
const PING_EVERY_MS = 5000
const REDIAL_EVERY_MS = 2000
/** Enough for announcements to get round when the publisher cannot reach everyone. */
const WANTED_SESSIONS = 6
/** How many version numbers each list of a standing may have. */
export const MAX_STANDING_VERSIONS = 64

export const NO_STANDING: ChannelStanding = {
  publishing: false,
  holds: [],
  needs: [],
  keeps: [],
  pinned: false,
  reading: false,
}

/** A publisher, a follower or a search for a version, in this process. */
export interface Participant {
  /** Whether it publishes, which versions it holds, and which it needs for a fetch. */
  readonly standing: ChannelStanding
  /** Only a follower has one, and only while it is to be counted. */
  readonly report?: OwnReport | undefined
  /** Whether it wants more peers dialled, even if the publisher is in reach. */
  readonly isSeeking?: boolean
  /** The newest version, or anyone's standing, may have changed. */
  changed(): void
  /** Another peer has announced a version, which may be an old one. */
  heard?(record: VersionRecord): void
  /** Someone wants that version. Returns its record, if this participant holds or keeps it. */
  asked?(number: number): VersionRecord | undefined
  /** A folder in which to keep a patch against that version, if this participant can use one. */
  spoolFolderFor?(base: Heading['base']): string | undefined
}

interface RemoteState {
  standing?: ChannelStanding
  /** The highest version that either side has announced on this session. */
  announced: number
}

export type ChannelSession = MeshSession<RemoteState>

function bounded(standing: ChannelStanding): ChannelStanding {
  const [holds, needs, keeps] = [standing.holds, standing.needs, standing.keeps].map((list) =>
    list.slice(-MAX_STANDING_VERSIONS),
  )
  return { ...standing, holds, needs, keeps }
}

/** The sessions of one channel. They carry signed versions, and each peer's standing: what it holds and needs. */
export class ChannelMesh extends Mesh<RemoteState> {
  readonly channel: Channel
  readonly participants = new Set<Participant>()
  readonly reports: FollowerReports
  readonly patches: PatchExchange
  latest: VersionRecord | undefined
  /** Each is kept once, though every search for a version brings its ticket's again. */
  readonly #ticketAddresses = new Map<string, Contact['addresses'][number]>()
  /** Dials the ticket's addresses without their ids. `contacts` would skip them, as peers that it dials already. */
  readonly #byAddress = this.newContacts()
  #redialledAt = performance.now()

  constructor(peer: MeshPeer & PatchPeer, channel: Channel) {
    super(peer, {
      secret: channel.secret,
      about: channel.publicKey,
      peerErrors: new PeerErrors(),
      tickMs: TICK_MS,
      pingEveryMs: PING_EVERY_MS,
      whenFull: ['sessions of one channel', 'newcomers are sent to other followers'],
      closeReason: 'it has left the channel',
    })
    this.channel = channel
    this.patches = new PatchExchange(peer, this)
    this.reports = new FollowerReports(peer.host.contact.id as string, MAX_STANDING_VERSIONS)
  }

  /** Followers that have only each other keep looking, since the publisher may be back somewhere else. */
  get isNeedy(): boolean {
    if ([...this.participants].some(({ isSeeking }) => isSeeking)) return true
    if (this.#ownStanding.publishing) return this.sessions.size === 0
    return ![...this.sessions].some(({ state }) => state.standing?.publishing)
  }

  /** The standings of the publisher and the followers, here and among the other peers. */
  get standings(): ChannelStanding[] {
    return this.#allStandings.filter(({ reading }) => !reading)
  }

  /** The versions that are being read as models. */
  get beingRead(): number[] {
    return this.#allStandings.flatMap(({ reading, needs }) => (reading ? needs : []))
  }

  get #allStandings(): ChannelStanding[] {
    const remote = [...this.sessions].map(({ state }) => state)
    return [...remote, ...this.participants].flatMap(({ standing }) => standing ?? [])
  }

  get #ownStanding(): ChannelStanding {
    const all = [...this.participants].map(({ standing }) => standing)
    return bounded({
      publishing: all.some(({ publishing }) => publishing),
      holds: all.flatMap(({ holds }) => holds),
      needs: all.flatMap(({ needs }) => needs),
      keeps: all.flatMap(({ keeps }) => keeps),
      pinned: all.every(({ pinned }) => pinned),
      reading: all.every(({ reading }) => reading),
    })
  }

  featuresFor(): string[] {
    return this.patches.features
  }

  /** Whether any peer of the channel holds the version, or is fetching it. */
  isOnOffer(number: number): boolean {
    return this.standings.some(({ holds, needs }) => holds.includes(number) || needs.includes(number))
  }

  dial(peers: Contact[]): void {
    for (const address of peers.flatMap(({ addresses }) => addresses))
      this.#ticketAddresses.set(String(address), address)
    for (const contact of peers) this.contacts.add(contact)
  }

  /** Asks a peer for a version's record, which participants then hear of. */
  ask({ session }: ChannelSession, number: number): void {
    session.stream.send(ChannelMessage, { askVersion: number })
  }

  /** Takes a verified version and passes it on, unless one as high is known. */
  advance(record: VersionRecord): void {
    if (record.number <= (this.latest?.number ?? 0)) return
    this.latest = record
    for (const { session, state } of this.sessions) this.#sendLatest(session, state)
    this.#changed()
  }

  /** Call it when a participant's standing has changed. It tells the other peers, and every participant. */
  sendStanding(): void {
    const standing = this.#ownStanding
    for (const { session } of this.sessions) session.stream.send(ChannelMessage, { standing })
    this.sendReports()
    this.#changed()
  }

  /** Call it when only a follower's report has changed. */
  sendReports(): void {
    const own = [...this.participants].flatMap((each) => (each.report ? [[each, each.report] as const] : []))
    this.reports.setOwn(this.#ownStanding.publishing, new Map(own))
  }

  override close(): void {
    this.#byAddress.close()
    this.patches.close()
    super.close()
  }

  protected start(session: Session, heartbeat: Heartbeat): RemoteState {
    const state: RemoteState = { announced: 0 }
    session.stream.on(ChannelMessage, {
      version: (signed) => this.#receiveVersion(session, state, signed),
      askVersion: (number) => {
        const record = [...this.participants].map((each) => each.asked?.(number)).find(Boolean)
        if (record !== undefined) session.stream.send(ChannelMessage, { version: record.signed })
      },
      standing: (standing) => {
        state.standing = bounded(standing)
        this.#changed()
      },
    })
    this.#sendLatest(session, state)
    session.stream.send(ChannelMessage, { standing: this.#ownStanding })
    this.reports.add(session, heartbeat)
    this.patches.add(session, heartbeat, () => state.standing)
    return state
  }

  protected ended(session: Session): void {
    this.reports.remove(session)
    this.patches.remove(session)
    this.#changed()
  }

  protected tick(now: number): void {
    this.reports.tick()
    this.patches.tick(now)
    const { isNeedy } = this
    if (isNeedy && now - this.#redialledAt >= REDIAL_EVERY_MS) {
      this.#redialledAt = now
      // A publisher that is back at the same address may have another id.
      for (const address of this.#ticketAddresses.values()) this.#byAddress.learn({ addresses: [address] })
      this.#byAddress.widen(WANTED_SESSIONS - this.#byAddress.dialingCount)
    }
    this.search.seek(now, isNeedy)
    this.contacts.widen(WANTED_SESSIONS - (isNeedy ? 0 : this.sessions.size) - this.contacts.dialingCount)
  }

  #changed(): void {
    this.patches.review()
    for (const participant of this.participants) participant.changed()
  }

  #sendLatest({ stream }: Session, state: RemoteState): void {
    if (this.latest === undefined || this.latest.number <= state.announced) return
    state.announced = this.latest.number
    stream.send(ChannelMessage, { version: this.latest.signed })
  }

  #receiveVersion({ name, remoteIp, stream }: Session, state: RemoteState, signed: SignedVersion): void {
    const record = verifyVersion(this.channel, signed)
    if (record === undefined) {
      const problem = `${name} announced a version that the channel's key has not signed, and was dropped`
      this.peer.warnOnce(`forged ${remoteIp}`, problem)
      stream.abort('it announced a forged version')
      return
    }
    state.announced = Math.max(state.announced, record.number)
    for (const participant of this.participants) participant.heard?.(record)
    this.advance(record)
  }
}

/** A peer's meshes, one for each channel. Each opens with its first participant, and closes with its last. */
export class ChannelMeshes {
  readonly #peer: MeshPeer & PatchPeer
  readonly #byChannelId = new Map<string, ChannelMesh>()

  constructor(peer: MeshPeer & PatchPeer) {
    this.#peer = peer
  }

  get all(): ChannelMesh[] {
    return [...this.#byChannelId.values()]
  }

  join(channel: Channel, participant: Participant): ChannelMesh {
    const id = idOf(channel)
    const mesh = this.#byChannelId.get(id) ?? new ChannelMesh(this.#peer, channel)
    this.#byChannelId.set(id, mesh)
    mesh.participants.add(participant)
    if (mesh.latest !== undefined) participant.heard?.(mesh.latest)
    mesh.sendStanding()
    return mesh
  }

  /** Does nothing for a participant that has not joined. */
  leave(participant: Participant): void {
    for (const [id, mesh] of this.#byChannelId) {
      if (!mesh.participants.delete(participant)) continue
      if (mesh.participants.size > 0) mesh.sendStanding()
      else {
        this.#byChannelId.delete(id)
        mesh.close()
      }
    }
  }
}
