import { EventEmitter } from 'node:events'
import { MAX_PEERS_TOLD } from '../exchange/neighbours.js'
import type { Contact } from '../host/address.js'
import type { Context } from '../peer/context.js'
import type { Admitter, Session } from '../session/admission.js'
import { Contacts } from '../session/contacts.js'
import { Heartbeat } from '../session/heartbeat.js'
import { PeerErrors } from '../session/peer-errors.js'
import { tell, usable } from '../session/peer-lists.js'
import type { PeerRecord } from '../session/roster.js'
import { sample } from '../session/sample.js'
import { Search } from '../session/search.js'
import { deriveKey } from '../session/secrets.js'
import { startTicks } from '../session/ticks.js'
import type { Capabilities, Message } from '../session/wire.js'
import { measureCapabilities } from '../store/machine/capabilities.js'
import { totalReceived } from '../swarm/report.js'
import { type Answer, CatalogLine, type Question } from './catalog-line.js'
import { AnnouncedRoots } from './catalog-news.js'

const TICK_MS = 200
const PING_EVERY_MS = 2000
const REPORT_EVERY_MS = 5000
const QUIET_LIMIT_MS = 60_000
const SETTLED_MS = 2000
/** How long a member that has gone counts as away, and not as having left the team. */
const ABSENT_MS = 600_000
const MAX_MEMBERS = 1024
const DIALS_AT_ONCE = 8
const MAX_LISTED = 64
const MAX_NAME_LENGTH = 128
/** It stands where a root would, and no root has these bytes. */
const ABOUT = Buffer.from('members')

interface Member {
  session: Session
  heartbeat: Heartbeat
  line: CatalogLine
  announced: AnnouncedRoots
  contact?: Contact
}

function checked({ loadBytesPerSecond, ...said }: Capabilities): PeerRecord['team'] {
  const amount = (value: number): number => (value >= 0 && value <= Number.MAX_SAFE_INTEGER ? value : 0)
  const name = (text: string): string => text.slice(0, MAX_NAME_LENGTH)
  const capabilities = {
    cores: amount(said.cores),
    memoryBytes: amount(said.memoryBytes),
    freeMemoryBytes: amount(said.freeMemoryBytes),
    freeDiskBytes: amount(said.freeDiskBytes),
    fastPaths: said.fastPaths.slice(0, MAX_LISTED).map(name),
    gpus: said.gpus
      .slice(0, MAX_LISTED)
      .map((gpu) => ({ vendor: name(gpu.vendor), model: name(gpu.model), memoryBytes: amount(gpu.memoryBytes) })),
  }
  return { capabilities, loadBytesPerSecond: amount(loadBytesPerSecond) }
}

/** A daemon's sessions with the other daemons of its team. They carry no model: only pings, capabilities and the catalog. */
export class Team implements Admitter {
  readonly keys: Uint8Array[]
  readonly events = new EventEmitter<{ joined: [Session]; news: [rootTags: string[]] }>()
  readonly #context: Context
  readonly #members = new Set<Member>()
  /** When each member that has gone was last here. */
  readonly #absent = new Map<string, number>()
  readonly #answer: (question: Question) => Promise<Answer>
  readonly #contacts: Contacts
  readonly #search: Search
  readonly #timer: NodeJS.Timeout
  #reported = { at: Number.NEGATIVE_INFINITY, bytes: 0 }
  #own: Capabilities | undefined

  constructor(context: Context, teamKey: Uint8Array, answer: (question: Question) => Promise<Answer>) {
    this.#answer = answer
    const secret = deriveKey(teamKey, 'team', ABOUT)
    this.keys = [deriveKey(secret, 'proof', ABOUT)]
    this.#context = context
    const startedAt = performance.now()
    this.#contacts = new Contacts({
      context,
      admitter: this,
      peerErrors: new PeerErrors((code, peer) => {
        // A daemon that has only just started refuses for a moment.
        if (code !== 'REFUSED' || performance.now() - startedAt < SETTLED_MS) return
        context.warnOnce(`team ${peer}`, `${peer} is not a daemon of this team: it has another key, or none`)
      }),
      isBanned: () => false,
      isConnected: (id) => [...this.#members].some(({ session }) => session.remoteId === id),
      join: (session) => this.join(session),
    })
    this.#search = new Search(context, this.#contacts, secret, ABOUT)
    for (const contact of context.named) this.#contacts.add(contact)
    this.#timer = startTicks(TICK_MS, (now, elapsedMs) => this.#tick(now, elapsedMs))
    this.#report(startedAt)
  }

  get members(): Member[] {
    return [...new Map([...this.#members].map((member) => [member.session.remoteId, member])).values()]
  }

  get hasAbsentees(): boolean {
    return this.#absent.size > 0
  }

  featuresFor(): string[] {
    return []
  }

  async join(session: Session): Promise<undefined> {
    const { stream } = session
    if (this.#members.size >= MAX_MEMBERS) {
      this.#context.host.tellOfLimit(MAX_MEMBERS, "sessions with the team's daemons", 'further ones are closed')
      return void stream.close('full')
    }
    const line = new CatalogLine(stream, this.#answer)
    const heartbeat = new Heartbeat(session, this.#context, PING_EVERY_MS)
    const member: Member = { session, line, heartbeat, announced: new AnnouncedRoots() }
    this.#absent.delete(session.remoteId)
    this.#introduce(member)
    this.#members.add(member)
    if (this.#own !== undefined) stream.send({ capabilities: this.#own })
    this.events.emit('joined', session)
    stream.listen({ message: (message) => this.#receive(member, message), closed: () => this.#part(member) })
    await stream.gone
  }

  close(): void {
    clearInterval(this.#timer)
    this.#contacts.close()
    this.#search.close()
    for (const { session } of this.#members) session.stream.close('it is stopping')
  }

  #part(member: Member): void {
    const { remoteId } = member.session
    this.#members.delete(member)
    if (!this.members.some(({ session }) => session.remoteId === remoteId))
      this.#absent.set(remoteId, performance.now())
  }

  #introduce(member: Member): void {
    const others = [...this.#members].flatMap(({ contact }) => (contact ? [contact] : []))
    tell(member.session, sample(others, MAX_PEERS_TOLD))
  }

  #receive(member: Member, message: Message): void {
    const { session, heartbeat } = member
    if (heartbeat.receive(message)) return
    member.line.receive(message)
    const rootTags = member.announced.receive(message)
    if (rootTags.length > 0) this.events.emit('news', rootTags)
    if (message.capabilities !== undefined) heartbeat.record.team = checked(message.capabilities)
    else if (message.here !== undefined) member.contact = { ...usable(message.here, session), id: session.remoteId }
    for (const peer of message.peers?.peers.slice(0, MAX_PEERS_TOLD) ?? []) this.#contacts.learn(usable(peer, session))
  }

  #tick(now: number, elapsedMs: number): void {
    for (const { session, heartbeat } of this.#members) {
      heartbeat.tick(now, elapsedMs)
      if (heartbeat.quietMs > QUIET_LIMIT_MS) session.stream.abort('it answers no ping')
    }
    for (const [id, since] of this.#absent) if (now - since > ABSENT_MS) this.#absent.delete(id)
    this.#search.seek(now, this.#members.size === 0)
    this.#search.announce(now)
    this.#contacts.widen(DIALS_AT_ONCE - this.#contacts.dialingCount)
    if (now - this.#reported.at >= REPORT_EVERY_MS) this.#report(now)
  }

  #report(now: number): void {
    const { bytes, settings, warnOnce } = this.#context
    const moved = totalReceived(bytes) + bytes.sent
    const loadBytesPerSecond = Math.round((1000 * (moved - this.#reported.bytes)) / (now - this.#reported.at))
    this.#reported = { at: now, bytes: moved }
    for (const member of sample(this.#members, MAX_PEERS_TOLD)) this.#introduce(member)
    measureCapabilities(settings.home.path).then(
      (capabilities) => {
        this.#own = { ...capabilities, loadBytesPerSecond }
        for (const { session } of this.#members) session.stream.send({ capabilities: this.#own })
      },
      (error: Error) => warnOnce('capabilities', `cannot measure this machine: ${error.message}`),
    )
  }
}
