// Makes the parts of a peer that is on the network, and gives each the others that it uses.
import type { EventEmitter } from 'node:events'
import { join } from 'node:path'
import { Channels, type ChannelsOptions } from '../channel/channels.js'
import { Allowance } from '../exchange/allowance.js'
import type { Credit } from '../exchange/ledger.js'
import { MemoryBudget } from '../exchange/read-ahead.js'
import type { Groups } from '../group/groups.js'
import { type Contact, contactAt } from '../host/address.js'
import { Host } from '../host/host.js'
import type { PeerStream } from '../host/peer-stream.js'
import { whyNoAddon } from '../kernels/addon.js'
import { LaneListener } from '../lane/listener.js'
import { limitLog } from '../limit-log.js'
import { Models } from '../model/models.js'
import type { Origins } from '../origin/origins.js'
import { ORIGINS_FOLDER } from '../origin/own-folder.js'
import { type Admitter, answerAdmission, linkOf, type Session } from '../session/admission.js'
import { Finder } from '../session/finder.js'
import { RelayAdmitter } from '../session/relay-admitter.js'
import { Roster } from '../session/roster.js'
import { deriveKey } from '../session/secrets.js'
import type { BitswapService } from '../swarm/bitswap-peer.js'
import { emptyByteCounts, type PeerEvents } from '../swarm/report.js'
import { Swarms } from '../swarm/swarms.js'
import { TeamCatalog } from '../team/catalog.js'
import { MemberReports } from '../team/member-reports.js'
import { Team } from '../team/team.js'
import type { WorkerPool } from '../worker/pool.js'
import type { StartOptions } from './backend/backend.js'
import { TeamRepos } from './backend/catalog.js'
import type { Settings } from './settings.js'

/** What a peer has before it starts, and those of its calls that the parts make. */
type PeerBase = Pick<ChannelsOptions, 'read' | 'openFiles'> & {
  settings: Settings
  pool: WorkerPool
  events: EventEmitter<PeerEvents>
}

/** The parts that a peer has once it is on the network. Origins, groups and Bitswap load when they are first used. */
export class Running {
  readonly host: Host
  readonly lanes: LaneListener
  readonly roster = new Roster()
  readonly bytes = emptyByteCounts()
  readonly credit: Credit
  readonly memory: MemoryBudget
  readonly swarms: Swarms
  readonly models: Models
  readonly catalog: TeamCatalog
  readonly repos: TeamRepos
  readonly members = new MemberReports()
  readonly channels: Channels
  /** What every part that dials other peers is given. */
  readonly #dialing: { host: Host; finder: Finder; named: Contact[]; warnOnce(topic: string, message: string): void }
  readonly #peer: PeerBase
  readonly #teamKey: Uint8Array | undefined
  readonly #originsFolder: string | undefined
  readonly #warned = new Set<string>()
  #relayAdmitter: RelayAdmitter | undefined
  #bitswap: Promise<BitswapService> | undefined
  #loadingGroups: Promise<Groups> | undefined
  #groups: Groups | undefined

  /** The first half of a start, which opens the ports unless the peer `isOffline`. */
  static async listen(
    peer: PeerBase,
    teamKey: Uint8Array | undefined,
    options: StartOptions & { isOffline: boolean },
  ): Promise<Running> {
    const { settings, pool } = peer
    const { identity, isDaemon = false } = options
    const tellOfLimit = limitLog(settings.onWarning)
    const lanes = new LaneListener(pool, tellOfLimit)
    let running: Running | undefined
    const admit = async (stream: PeerStream): Promise<void> => {
      // A dialer that never says hello has had its stream reset, and there is nobody to tell.
      const admitted = await answerAdmission(linkOf(stream), () => running?.admitters ?? []).catch(() => undefined)
      await admitted?.[0].join(admitted[1])
    }
    const host = await (options.isOffline ? Host.offline : Host.start)({
      listen: settings.listen,
      announce: settings.announce,
      ports: options.ports,
      lanePort: settings.lanePort,
      laneListener: settings.lanes ? lanes : undefined,
      identitySeed: identity && deriveKey(identity.key, 'identity', Buffer.from(identity.name)),
      isRouter: isDaemon,
      tellOfLimit,
      onStream: (stream) => void admit(stream),
    })
    running = new Running(peer, host, lanes, teamKey, options)
    return running
  }

  private constructor(
    peer: PeerBase,
    host: Host,
    lanes: LaneListener,
    teamKey: Uint8Array | undefined,
    { isDaemon = false, originsFolder }: StartOptions,
  ) {
    const { settings, pool, events } = peer
    const { maxDownloadBytesPerSecond: downloadRate } = settings
    this.host = host
    this.lanes = lanes
    this.#peer = peer
    this.#teamKey = teamKey
    this.#originsFolder = originsFolder
    this.credit = { limitBytes: settings.maxMemoryBytes, usedBytes: 0 }
    this.memory = new MemoryBudget(settings.maxMemoryBytes)
    this.#dialing = {
      host,
      finder: new Finder(host, settings, teamKey, isDaemon),
      named: [...settings.peers, ...settings.via.map(contactAt)],
      warnOnce: (topic, message) => this.#warnOnce(topic, message),
    }
    const { roster, bytes, credit, memory } = this
    const allowance = downloadRate === undefined ? undefined : new Allowance(downloadRate)
    const bitswap = (): Promise<BitswapService> => this.#startBitswap()
    const swarms = new Swarms(
      { ...this.#dialing, settings, events, pool, lanes, roster, bytes, credit, memory, allowance, bitswap },
      teamKey,
    )
    this.swarms = swarms
    this.models = new Models({ host, settings, pool, bytes, memory, swarms })
    this.catalog = new TeamCatalog({ ...this.#dialing, secretOf: (root) => swarms.secretOf(root) }, teamKey)
    this.catalog.isLoading = isDaemon
    this.repos = new TeamRepos(this.catalog, () => this.origins(), settings.waitMs)
    const calls: Pick<ChannelsOptions, 'read' | 'openFiles'> = {
      read: (path, options) => peer.read(path, options),
      openFiles: (ticket, options, known) => peer.openFiles(ticket, options, known),
    }
    this.channels = new Channels({ ...this.#dialing, ...calls, settings, events, pool, roster, swarms, bytes })
  }

  /** The second half of a start, which takes up the peer's roles and begins to look for others. */
  async join({ isDaemon, relay, relayOpen = false }: StartOptions, signal: AbortSignal): Promise<void> {
    const teamKey = this.#teamKey
    if (relay) await this.#serveRelay(relayOpen)
    // Kubo gives up for good on a connection that has once lacked Bitswap, and a public model may be added later.
    if (isDaemon) await this.#startBitswap()
    await this.#dialing.finder.start(signal)
    if (isDaemon && teamKey !== undefined) this.#joinTeam(teamKey)
    if (whyNoAddon !== undefined) this.#warnOnce('addon', `running more slowly, without the addon: ${whyNoAddon}`)
  }

  /** Everything here that a dialer may ask to be admitted to. */
  get admitters(): (Admitter & { join(session: Session): Promise<unknown> })[] {
    const { swarms, catalog, channels } = this
    const team = catalog.team ? [catalog.team] : []
    const relay = this.#relayAdmitter ? [this.#relayAdmitter] : []
    return [...swarms.all, ...team, ...relay, catalog, ...(this.#groups?.admitters ?? []), ...channels.admitters]
  }

  async origins(): Promise<Origins> {
    const { Origins } = await import('../origin/origins.js')
    const [{ catalog, models, swarms, bytes }, peer] = [this, this.#peer]
    const { settings, pool } = peer
    const originsFolder = this.#originsFolder ?? join(settings.home.path, ORIGINS_FOLDER)
    const read: PeerBase['read'] = (path, options) => peer.read(path, options)
    return new Origins({ settings, pool, catalog, models, swarms, bytes, originsFolder, read })
  }

  groups(): Promise<Groups> {
    this.#loadingGroups ??= import('../group/groups.js').then(({ Groups }) => {
      this.#groups = new Groups({ ...this.#dialing, lanes: this.lanes, settings: this.#peer.settings })
      return this.#groups
    })
    return this.#loadingGroups
  }

  /** Stops each part before those that it uses. If a model fails to close, that is thrown once all have stopped. */
  async stop(): Promise<void> {
    await this.channels.stop()
    const [models] = await Promise.allSettled([this.models.close()])
    await this.swarms.close()
    await this.catalog.records.close()
    this.catalog.team?.close()
    await this.#groups?.stop()
    // If Bitswap failed to start, whoever asked for it has been told.
    await (await this.#bitswap?.catch(() => undefined))?.stop()
    await Promise.all([this.host.stop(), this.#peer.pool.stop()])
    if (models.status === 'rejected') throw models.reason
  }

  #joinTeam(teamKey: Uint8Array): void {
    const [{ catalog, roster, bytes }, { settings, events }] = [this, this.#peer]
    const options = { ...this.#dialing, roster, bytes, settings, events }
    catalog.team = new Team(options, teamKey, (question) => catalog.answer(question))
    this.members.exchangeWith(catalog.team)
  }

  async #serveRelay(isOpen: boolean): Promise<void> {
    const { RelayService } = await import('../host/relay-service.js')
    const members = new RelayAdmitter(this.#teamKey)
    this.#relayAdmitter = members
    await new RelayService(this.host, { isOpen, isMember: (id) => members.has(id) }).start()
  }

  #startBitswap(): Promise<BitswapService> {
    const [{ host, bytes }, { pool, settings }] = [this, this.#peer]
    this.#bitswap ??= import('../bitswap/bitswap.js').then(({ Bitswap }) =>
      Bitswap.start({ host, pool, bytes, settings }),
    )
    return this.#bitswap
  }

  #warnOnce(topic: string, message: string): void {
    if (this.#warned.has(topic)) return
    this.#warned.add(topic)
    this.#peer.settings.onWarning(message)
  }
}
