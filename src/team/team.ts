import { EventEmitter } from 'node:events'
import { MAX_PEERS_TOLD } from '../exchange/neighbours.js'
import { sample } from '../exchange/sample.js'
import type { Contact } from '../host/address.js'
import type { Session } from '../session/admission.js'
import type { Heartbeat } from '../session/heartbeat.js'
import { Mesh, type MeshPeer, type MeshSession } from '../session/mesh.js'
import { PeerErrors } from '../session/peer-errors.js'
import type { PeerRecord } from '../session/roster.js'
import { deriveKey } from '../session/secrets.js'
import { measureCapabilities } from '../store/machine/capabilities.js'
import { type ByteCounts, totalReceived } from '../swarm/report.js'
import { AnnouncedRoots } from './catalog-news.js'
import { type Answer, CatalogRpc, type Question } from './catalog-rpc.js'
import { type Capabilities, TeamMessage } from './wire.js'

const TICK_MS = 200
const PING_EVERY_MS = 2000
const REPORT_EVERY_MS = 5000
/** A daemon that has only just started refuses everyone for a moment, so refusals this early give no warning. */
const STARTING_MS = 2000
/** How long a member that has gone counts as away, and not as having left the team. */
const ABSENT_MS = 600_000
const DIALS_AT_ONCE = 8
const MAX_LIST_LENGTH = 64
const MAX_NAME_LENGTH = 128
/** Keys are derived with this in place of a model's root. No root has these bytes. */
const ABOUT = Buffer.from('members')

/** What a team needs of the local peer. */
export interface TeamPeer extends MeshPeer {
  readonly settings: MeshPeer['settings'] & { readonly home: { readonly path: string }; readonly mdns: boolean }
  readonly bytes: ByteCounts
}

interface CatalogState {
  rpc: CatalogRpc
  announced: AnnouncedRoots
}

/** Bounds what another daemon says of its machine, since it is kept and shown. */
function checked({ loadBytesPerSecond, ...said }: Capabilities): PeerRecord['team'] {
  const amount = (value: number): number => (value >= 0 && value <= Number.MAX_SAFE_INTEGER ? value : 0)
  const name = (text: string): string => text.slice(0, MAX_NAME_LENGTH)
  const capabilities = {
    cores: amount(said.cores),
    memoryBytes: amount(said.memoryBytes),
    freeMemoryBytes: amount(said.freeMemoryBytes),
    freeDiskBytes: amount(said.freeDiskBytes),
    fastPaths: said.fastPaths.slice(0, MAX_LIST_LENGTH).map(name),
    gpus: said.gpus
      .slice(0, MAX_LIST_LENGTH)
      .map((gpu) => ({ vendor: name(gpu.vendor), model: name(gpu.model), memoryBytes: amount(gpu.memoryBytes) })),
  }
  return { capabilities, loadBytesPerSecond: amount(loadBytesPerSecond) }
}

/** A daemon's sessions with the other daemons of its team. They carry each machine's capabilities, and the catalog. */
export class Team extends Mesh<CatalogState, TeamPeer> {
  readonly events = new EventEmitter<{ joined: [Session, CatalogRpc]; news: [rootTags: string[]] }>()
  /** When each member that has gone was last here. */
  readonly #absent = new Map<string, number>()
  readonly #answer: (question: Question) => Promise<Answer>
  #reported = { at: Number.NEGATIVE_INFINITY, bytes: 0 }
  #capabilities: Capabilities | undefined

  /** `answer` answers the other daemons' questions about the catalog. */
  constructor(peer: TeamPeer, teamKey: Uint8Array, answer: (question: Question) => Promise<Answer>) {
    const startedAt = performance.now()
    super(peer, {
      secret: deriveKey(teamKey, 'team', ABOUT),
      about: ABOUT,
      peerErrors: new PeerErrors((code, name) => {
        if (code === 'UNSUPPORTED_FORMAT')
          peer.warnOnce(`version ${name}`, `${name} speaks another version of the protocol; upgrade the whole team`)
        if (code !== 'REFUSED' || performance.now() - startedAt < STARTING_MS) return
        peer.warnOnce(`team ${name}`, `${name} is not a daemon of this team: it has another key, or none`)
      }),
      tickMs: TICK_MS,
      pingEveryMs: PING_EVERY_MS,
      whenFull: ["sessions with the team's daemons", 'further ones are closed'],
      closeReason: 'it is stopping',
    })
    this.#answer = answer
    this.#report(startedAt)
  }

  /** One session for each daemon. */
  get members(): MeshSession<CatalogState>[] {
    return [...new Map([...this.sessions].map((each) => [each.session.remoteId, each])).values()]
  }

  /** Whether members may turn up that this daemon has neither met nor been given. */
  get usesMdns(): boolean {
    return this.peer.settings.mdns
  }

  get hasAbsentees(): boolean {
    return this.#absent.size > 0
  }

  /** Dials a daemon once, unless there is a session with it. */
  recall(contact: Contact): void {
    this.contacts.learn(contact)
  }

  protected start(session: Session, { record }: Heartbeat): CatalogState {
    const { stream } = session
    const announced = new AnnouncedRoots()
    stream.on(TeamMessage, {
      capabilities: (capabilities) => {
        record.team = checked(capabilities)
      },
      catalogNews: ({ rootTags }) => {
        const taken = announced.add(rootTags)
        if (taken.length > 0) this.events.emit('news', taken)
      },
    })
    this.#absent.delete(session.remoteId)
    if (this.#capabilities !== undefined) stream.send(TeamMessage, { capabilities: this.#capabilities })
    const rpc = new CatalogRpc(stream, this.#answer)
    this.events.emit('joined', session, rpc)
    return { rpc, announced }
  }

  protected ended({ remoteId }: Session): void {
    if (!this.isConnected(remoteId)) this.#absent.set(remoteId, performance.now())
  }

  protected tick(now: number): void {
    for (const [id, since] of this.#absent) if (now - since > ABSENT_MS) this.#absent.delete(id)
    this.search.seek(now, this.sessions.size === 0)
    this.contacts.widen(DIALS_AT_ONCE - this.contacts.dialingCount)
    if (now - this.#reported.at >= REPORT_EVERY_MS) this.#report(now)
  }

  /** Tells every member of this machine's capabilities and load, and a few members of the others. */
  #report(now: number): void {
    const { bytes, settings } = this.peer
    const moved = totalReceived(bytes) + bytes.sent
    const loadBytesPerSecond = Math.round((1000 * (moved - this.#reported.bytes)) / (now - this.#reported.at))
    this.#reported = { at: now, bytes: moved }
    for (const { session } of sample(this.sessions, MAX_PEERS_TOLD)) this.tellOfOthers(session)
    measureCapabilities(settings.home.path).then(
      (measured) => {
        const capabilities = { ...measured, loadBytesPerSecond }
        this.#capabilities = capabilities
        for (const { session } of this.sessions) session.stream.send(TeamMessage, { capabilities })
      },
      (error: Error) => this.peer.warnOnce('capabilities', `cannot measure this machine: ${error.message}`),
    )
  }
}
