import { Channels } from '../channel/channels.js'
import { Allowance } from '../exchange/allowance.js'
import { MemoryBudget } from '../exchange/read-ahead.js'
import type { Groups } from '../group/groups.js'
import { contactAt } from '../host/address.js'
import type { Host } from '../host/host.js'
import type { RelayService } from '../host/relay-service.js'
import { LoopLimiter } from '../model/loop-limiter.js'
import { Offers } from '../model/offers.js'
import type { Admitter, Session } from '../session/admission.js'
import { Finder } from '../session/finder.js'
import { Roster } from '../session/roster.js'
import type { BitswapService } from '../swarm/bitswap-peer.js'
import { emptyByteCounts } from '../swarm/report.js'
import { Swarms } from '../swarm/swarms.js'
import { TeamCatalog } from '../team/catalog.js'
import { Team } from '../team/team.js'
import type { Context } from './context.js'
import type { LocalPeer } from './peer.js'

/** The parts that a peer has once it is on the network. Groups and Bitswap load when they are first used. */
export class Running {
  readonly context: Context
  readonly catalog: TeamCatalog
  readonly swarms: Swarms
  readonly offers: Offers
  readonly channels: Channels
  readonly #warned = new Set<string>()
  readonly #teamKey: Uint8Array | undefined
  #relay: RelayService | undefined
  #bitswap: Promise<BitswapService> | undefined
  #loadingGroups: Promise<Groups> | undefined
  #groups: Groups | undefined

  constructor(peer: LocalPeer, host: Host, teamKey: Uint8Array | undefined, isDaemon: boolean) {
    const { settings, pool, events } = peer
    const { maxDownloadBytesPerSecond: downloadRate } = settings
    const context: Context = {
      settings,
      pool,
      host,
      events,
      named: [...settings.peers, ...settings.via.map(contactAt)],
      finder: new Finder(host, settings, teamKey, isDaemon),
      roster: new Roster(),
      credit: { limitBytes: settings.maxMemoryBytes, usedBytes: 0 },
      allowance: downloadRate === undefined ? undefined : new Allowance(downloadRate),
      memory: new MemoryBudget(settings.maxMemoryBytes),
      streams: new LoopLimiter(settings.maxStreams, settings.timeoutMs),
      bytes: emptyByteCounts(),
      bases: new Set(),
      teamSecret: (root) => this.swarms.teamSecret(root),
      bitswap: () => {
        this.#bitswap ??= import('../bitswap/bitswap.js').then(({ Bitswap }) => Bitswap.start(context))
        return this.#bitswap
      },
      warnOnce: (topic, message) => this.#warnOnce(topic, message),
    }
    this.context = context
    this.#teamKey = teamKey
    this.catalog = new TeamCatalog(context, teamKey)
    this.catalog.isLoading = isDaemon
    this.swarms = new Swarms(context, teamKey)
    this.offers = new Offers(context, this.swarms)
    this.channels = new Channels({
      ...context,
      swarms: this.swarms,
      read: (path, options) => peer.read(path, options),
      openFiles: (ticket, options, known) => peer.openFiles(ticket, options, known),
    })
  }

  get admitters(): (Admitter & { join(session: Session): Promise<unknown> })[] {
    const { swarms, catalog, channels } = this
    const team = catalog.team ? [catalog.team] : []
    const relay = this.#relay ? [this.#relay] : []
    return [...swarms.all, ...team, ...relay, catalog, ...(this.#groups?.admitters ?? []), ...channels.admitters]
  }

  async serveRelay(isOpen: boolean): Promise<void> {
    const { RelayService } = await import('../host/relay-service.js')
    this.#relay = new RelayService(this.context.host, { teamKey: this.#teamKey, isOpen })
    await this.#relay.start()
  }

  joinTeam(teamKey: Uint8Array): void {
    this.catalog.team = new Team(this.context, teamKey, (question) => this.catalog.answer(question))
  }

  groups(): Promise<Groups> {
    this.#loadingGroups ??= import('../group/groups.js').then(({ Groups }) => {
      this.#groups = new Groups({ ...this.context, lanes: this.context.host.lanes })
      return this.#groups
    })
    return this.#loadingGroups
  }

  /** Ends all that uses the host. Whoever asked for a Bitswap that failed to start has been told. */
  async leave(): Promise<void> {
    await Promise.allSettled(this.swarms.all.map((swarm) => swarm.close()))
    this.catalog.team?.close()
    await this.#groups?.stop()
    await this.#bitswap?.then(
      (bitswap) => bitswap.stop(),
      () => {},
    )
  }

  #warnOnce(topic: string, message: string): void {
    if (this.#warned.has(topic)) return
    this.#warned.add(topic)
    this.context.settings.onWarning(message)
  }
}
