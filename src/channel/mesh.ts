import { MAX_PEERS_TOLD } from '../exchange/neighbours.js'
import type { Contact } from '../host/address.js'
import type { Context } from '../peer/context.js'
import type { Admitter, Session } from '../session/admission.js'
import { Contacts, type ContactsOptions } from '../session/contacts.js'
import { Heartbeat } from '../session/heartbeat.js'
import { PeerErrors } from '../session/peer-errors.js'
import { tell, usable } from '../session/peer-lists.js'
import { sample } from '../session/sample.js'
import { Search } from '../session/search.js'
import { deriveKey } from '../session/secrets.js'
import { startTicks } from '../session/ticks.js'
import type { ChannelStanding, Message, SignedVersion } from '../session/wire.js'
import { type Channel, type VersionRecord, verifyVersion } from './record.js'

const TICK_MS = 100
const PING_EVERY_MS = 5000
const QUIET_LIMIT_MS = 60_000
const RECALL_EVERY_MS = 2000
const MAX_MEMBERS = 1024
/** Enough for announcements to get round when the publisher cannot reach everyone. */
const WANTED_MEMBERS = 6
export const MAX_LISTED = 64

/** A publisher or a follower in this process. */
export interface Party {
  readonly standing: ChannelStanding
  /** The newest version, or anyone's standing, may have changed. */
  changed(): void
  /** A member has announced a version, which may be an old one. */
  heard?(record: VersionRecord): void
}

export interface Member {
  session: Session
  heartbeat: Heartbeat
  contact?: Contact
  standing?: ChannelStanding
  /** The highest number that has passed between the two, either way. */
  told: number
}

/** The sessions of one channel. They carry no model: only signed versions, and who holds and needs which. */
export class ChannelMesh implements Admitter {
  readonly keys: Uint8Array[]
  readonly channel: Channel
  readonly parties = new Set<Party>()
  readonly members = new Set<Member>()
  readonly peerErrors = new PeerErrors()
  latest: VersionRecord | undefined
  readonly #context: Context
  readonly #contacts: Contacts
  /** The ticket's addresses without its ids. `#contacts` would take them for peers that it dials already. */
  readonly #anyIds: Contacts
  readonly #search: Search
  readonly #timer: NodeJS.Timeout
  readonly #ticketPeers: Contact[] = []
  #recalledAt = performance.now()

  constructor(context: Context, channel: Channel) {
    this.keys = [deriveKey(channel.secret, 'proof', channel.publicKey)]
    this.channel = channel
    this.#context = context
    const options: ContactsOptions = {
      context,
      admitter: this,
      peerErrors: this.peerErrors,
      isBanned: () => false,
      isConnected: (id) => [...this.members].some(({ session }) => session.remoteId === id),
      join: (session) => this.join(session),
    }
    this.#contacts = new Contacts(options)
    this.#anyIds = new Contacts(options)
    this.#search = new Search(context, this.#contacts, channel.secret, channel.publicKey)
    for (const contact of context.named) this.#contacts.add(contact)
    this.#timer = startTicks(TICK_MS, (now, elapsedMs) => this.#tick(now, elapsedMs))
  }

  /** Followers that have only each other keep looking, since the publisher may be back somewhere else. */
  get isNeedy(): boolean {
    if (this.#standing.publishing) return this.members.size === 0
    return ![...this.members].some(({ standing }) => standing?.publishing)
  }

  /** Of the members that have given theirs, and of the parties here. */
  get standings(): ChannelStanding[] {
    return [...this.members, ...this.parties].flatMap(({ standing }) => standing ?? [])
  }

  get #standing(): ChannelStanding {
    const all = [...this.parties].map(({ standing }) => standing)
    return {
      publishing: all.some(({ publishing }) => publishing),
      holds: all.flatMap(({ holds }) => holds).slice(-MAX_LISTED),
      needs: all.flatMap(({ needs }) => needs).slice(-MAX_LISTED),
    }
  }

  featuresFor(): string[] {
    return []
  }

  dial(peers: Contact[]): void {
    this.#ticketPeers.push(...peers)
    for (const contact of peers) this.#contacts.add(contact)
  }

  async join(session: Session): Promise<'full' | undefined> {
    const { stream } = session
    if (this.members.size >= MAX_MEMBERS) {
      this.#context.host.tellOfLimit(MAX_MEMBERS, 'sessions of one channel', 'newcomers are sent to other followers')
      this.#tellOfOthers(session)
      stream.close('full')
      return 'full'
    }
    const member: Member = { session, heartbeat: new Heartbeat(session, this.#context, PING_EVERY_MS), told: 0 }
    this.members.add(member)
    this.#announceTo(member)
    stream.send({ standing: this.#standing })
    const closed = (): void => {
      this.members.delete(member)
      this.#changed()
    }
    stream.listen({ message: (message) => this.#receive(member, message), closed })
    await stream.gone
    return undefined
  }

  /** Takes a verified version and passes it on, unless one as high is known. */
  advance(record: VersionRecord): void {
    if (record.number <= (this.latest?.number ?? 0)) return
    this.latest = record
    for (const member of this.members) this.#announceTo(member)
    this.#changed()
  }

  /** Call it when a party's standing has changed. */
  restate(): void {
    const standing = this.#standing
    for (const { session } of this.members) session.stream.send({ standing })
    this.#changed()
  }

  close(): void {
    clearInterval(this.#timer)
    this.#contacts.close()
    this.#anyIds.close()
    this.#search.close()
    for (const { session } of this.members) session.stream.close('it has left the channel')
  }

  #changed(): void {
    for (const party of this.parties) party.changed()
  }

  #tellOfOthers(session: Session): void {
    const others = [...this.members].flatMap(({ contact }) => contact ?? [])
    tell(session, sample(others, MAX_PEERS_TOLD))
  }

  #announceTo(member: Member): void {
    if (this.latest === undefined || this.latest.number <= member.told) return
    member.told = this.latest.number
    member.session.stream.send({ version: this.latest.signed })
  }

  #receive(member: Member, message: Message): void {
    const { session, heartbeat } = member
    const { version, standing, here, peers } = message
    if (heartbeat.receive(message)) return
    if (version !== undefined) this.#receiveVersion(member, version)
    else if (here !== undefined && member.contact === undefined) {
      // Of two that join together, the later to say where it is learns of the other.
      this.#tellOfOthers(session)
      member.contact = { ...usable(here, session), id: session.remoteId }
    } else if (standing !== undefined) {
      const { publishing, holds, needs } = standing
      member.standing = { publishing, holds: holds.slice(-MAX_LISTED), needs: needs.slice(-MAX_LISTED) }
      this.#changed()
    }
    for (const peer of peers?.peers.slice(0, MAX_PEERS_TOLD) ?? []) this.#contacts.learn(usable(peer, session))
  }

  #receiveVersion(member: Member, signed: SignedVersion): void {
    const { name, stream } = member.session
    const record = verifyVersion(this.channel, signed)
    if (record === undefined) {
      const problem = `${name} announced a version that the channel's key has not signed, and was dropped`
      this.#context.warnOnce(`forged ${member.session.remoteIp}`, problem)
      stream.abort('it announced a forged version')
      return
    }
    member.told = Math.max(member.told, record.number)
    for (const party of this.parties) party.heard?.(record)
    this.advance(record)
  }

  #tick(now: number, elapsedMs: number): void {
    for (const { session, heartbeat } of this.members) {
      heartbeat.tick(now, elapsedMs)
      if (heartbeat.quietMs > QUIET_LIMIT_MS) session.stream.abort('it answers no ping')
    }
    const { isNeedy } = this
    if (isNeedy && now - this.#recalledAt >= RECALL_EVERY_MS) {
      this.#recalledAt = now
      // A publisher that is back at the same address may have another id.
      for (const address of this.#ticketPeers.flatMap(({ addresses }) => addresses))
        this.#anyIds.learn({ addresses: [address] })
      this.#anyIds.widen(WANTED_MEMBERS - this.#anyIds.dialingCount)
    }
    this.#search.seek(now, isNeedy)
    this.#search.announce(now)
    this.#contacts.widen(WANTED_MEMBERS - (isNeedy ? 0 : this.members.size) - this.#contacts.dialingCount)
  }
}
