import { Allowance } from '../exchange/allowance.js'
import { MemoryBudget } from '../exchange/read-ahead.js'
import { contactAt } from '../net/address.js'
import type { Door, Session } from '../net/admission.js'
import type { Host } from '../net/host.js'
import type { RelayService } from '../net/relay-service.js'
import { CatalogDesk } from './catalog-desk.js'
import { Channels } from './channel/channels.js'
import type { Context } from './context.js'
import { Finder } from './finder.js'
import type { Groups } from './group/groups.js'
import { Offers } from './offers.js'
import type { PublicExchange } from './partner.js'
import type { LocalPeer } from './peer.js'
import { emptyTally } from './report.js'
import { Roster } from './roster.js'
import { StreamGate } from './stream-gate.js'
import { Swarms } from './swarms.js'
import { Team } from './team.js'

/** The parts that a peer has once it is on the network. Groups and Bitswap load when they are first used. */
export class Running {
  readonly context: Context
  readonly catalog: CatalogDesk
  readonly swarms: Swarms
  readonly offers: Offers
  readonly channels: Channels
  readonly #warned = new Set<string>()
  readonly #teamKey: Uint8Array | undefined
  #relay: RelayService | undefined
  #bitswap: Promise<PublicExchange> | undefined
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
      streams: new StreamGate(settings.maxStreams, settings.timeoutMs),
      bytes: emptyTally(),
      bases: new Set(),
      teamSecret: (root) => this.swarms.teamSecret(root),
      bitswap: () => {
        this.#bitswap ??= import('./bitswap/bitswap.js').then(({ Bitswap }) => Bitswap.start(context))
        return this.#bitswap
      },
      warnOnce: (topic, message) => this.#warnOnce(topic, message),
    }
    this.context = context
    this.#teamKey = teamKey
    this.catalog = new CatalogDesk(context, teamKey)
    this.catalog.isLoading = isDaemon
    this.swarms = new Swarms(context, teamKey)
    this.offers = new Offers(context, this.swarms)
    this.channels = new Channels(peer, context, this.swarms)
  }

  get doors(): (Door & { join(session: Session): Promise<unknown> })[] {
    const { swarms, catalog, channels } = this
    const team = catalog.team ? [catalog.team] : []
    const relay = this.#relay ? [this.#relay] : []
    return [...swarms.all, ...team, ...relay, catalog, ...(this.#groups?.doors ?? []), ...channels.doors]
  }

  async serveRelay(isOpen: boolean): Promise<void> {
    const { RelayService } = await import('../net/relay-service.js')
    this.#relay = new RelayService(this.context.host, { teamKey: this.#teamKey, isOpen })
    await this.#relay.start()
  }

  joinTeam(teamKey: Uint8Array): void {
    this.catalog.team = new Team(this.context, teamKey, (question) => this.catalog.answer(question))
  }

  groups(): Promise<Groups> {
    this.#loadingGroups ??= import('./group/groups.js').then(({ Groups }) => {
      this.#groups = new Groups(this.context)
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
