import { randomBytes } from 'node:crypto'
import { badArgument, checkDuration, checkInteger, checkKeys, checkStrings } from '../arguments.js'
import { checkSite, type Site } from '../collective/sites/site.js'
import { TensorSwapError, throwIfAborted } from '../errors.js'
import type { Contact } from '../host/address.js'
import { disposable } from '../model/disposable.js'
import { deriveKey, SECRET_BYTES } from '../session/secrets.js'
import { encodeGroupTicket, parseGroupTicket } from '../session/ticket.js'
import { readKeyFile } from '../store/home/key-file.js'
import type * as api from './api.js'
import { Connector, type GroupNetwork } from './connector.js'
import { checkEtcd } from './etcd/coordinator.js'
import { type CredentialFiles, hasCredentials } from './etcd/credentials.js'
import { checkCredentials } from './etcd/tls.js'
import { JoinedGroup, type RoundCount } from './group.js'
import { GroupThread } from './group-thread.js'
import { Membership } from './membership.js'

const MAX_WORKERS = 1024
const ROUND_TIMEOUT_MS = 600_000
/** With less, a pause of the operating system's scheduler would be taken for a dead worker. */
const MIN_TIMEOUT_MS = 200

export interface GroupsOptions extends GroupNetwork {
  readonly settings: GroupNetwork['settings'] &
    Readonly<Record<'timeoutMs' | 'waitMs' | 'maxMemoryBytes', number>> & { readonly etcdCredentials: CredentialFiles }
  /** The peers and relays that the user has named. */
  readonly named: Contact[]
}

interface HostedCoordinator {
  roleId: number
  connector: Connector
  close(): Promise<void>
}

function etcdUrl(text: string, credentials: CredentialFiles): string {
  const url = /^\w+:\/\//.test(text) ? text : `${hasCredentials(credentials) ? 'https' : 'http'}://${text}`
  if (URL.canParse(url) && /^https?:/.test(url)) return url
  throw new TensorSwapError('BAD_ARGUMENT', 'an etcd URL must be like http://10.0.0.1:2379')
}

/** The groups that a peer coordinates or works in. One thread runs them all. */
export class Groups {
  readonly #options: GroupsOptions
  /** These three are keyed by the group's secret. */
  readonly #hosted = new Map<string, HostedCoordinator>()
  readonly #memberships = new Map<string, Membership>()
  readonly #roundCounts = new Map<string, RoundCount>()
  #thread: GroupThread | undefined

  constructor(options: GroupsOptions) {
    this.#options = options
  }

  get admitters(): Connector[] {
    return [...this.#hosted.values(), ...this.#memberships.values()].map(({ connector }) => connector)
  }

  async create(options: api.CreateGroupOptions): Promise<api.CreatedGroup> {
    checkKeys('createGroup', options, ['signal', 'minWorkers', 'onFailure', 'etcd', 'keyFile'])
    const { host, settings } = this.#options
    const { onFailure = 'continue', keyFile } = options
    const minWorkers = checkInteger('minWorkers', options.minWorkers ?? 2, 1, MAX_WORKERS)
    if (onFailure !== 'continue' && onFailure !== 'throw')
      throw badArgument('onFailure', 'continue or throw', onFailure)
    const etcd = checkStrings('etcd', options.etcd ?? []).map((text) => etcdUrl(text, settings.etcdCredentials))
    const key = keyFile === undefined ? randomBytes(SECRET_BYTES) : await readKeyFile(keyFile)
    const secret = deriveKey(key, 'ticket', Buffer.from('group'))
    const terms = { secret, minWorkers, onFailure, etcd }
    if (etcd.length > 0) {
      await checkCredentials(etcd, settings.etcdCredentials)
      await checkEtcd(etcd, settings.waitMs, settings.etcdCredentials)
      return disposable({ ticket: encodeGroupTicket({ ...terms, peers: [] }), close: async () => {} })
    }
    return disposable({
      ticket: encodeGroupTicket({ ...terms, peers: [host.contact] }),
      close: this.#host(secret).close,
    })
  }

  async join(text: string, options: api.JoinGroupOptions, signal: AbortSignal, site?: Site): Promise<JoinedGroup> {
    checkKeys('joinGroup', options, ['signal', 'timeoutMs', 'waitMs', 'roundTimeoutMs', 'metrics'])
    const ticket = parseGroupTicket(text)
    const { settings, named } = this.#options
    const timeoutMs = checkDuration('timeoutMs', options.timeoutMs ?? settings.timeoutMs, MIN_TIMEOUT_MS)
    const ownWaitMs = settings.waitMs === settings.timeoutMs ? timeoutMs : settings.waitMs
    const timeouts = {
      timeoutMs,
      waitMs: checkDuration('waitMs', options.waitMs ?? ownWaitMs, 1),
      roundTimeoutMs: checkDuration('roundTimeoutMs', options.roundTimeoutMs ?? ROUND_TIMEOUT_MS, 1),
    }
    if (ticket.etcd.length > 0) await checkCredentials(ticket.etcd, settings.etcdCredentials)
    const key = Buffer.from(ticket.secret).toString('hex')
    const server = await this.#serveMetrics(key, options.metrics, site)
    try {
      throwIfAborted(signal)
      this.#checkAbsent(key)
      const membership = new Membership({
        network: this.#options,
        thread: this.#useThread(),
        ticket,
        site: site === undefined ? undefined : checkSite(site),
        timeouts,
        named,
        budgetBytes: settings.maxMemoryBytes,
        hosted: this.#hosted.get(key)?.roleId,
        credentials: settings.etcdCredentials,
      })
      this.#memberships.set(key, membership)
      void membership.ended.then(() => this.#memberships.get(key) === membership && this.#memberships.delete(key))
      void membership.ended.then(() => server?.close())
      const roster = await membership.joined(signal)
      const roundCount = this.#roundCounts.get(key) ?? { rounds: 0 }
      this.#roundCounts.set(key, roundCount)
      return new JoinedGroup(membership, roundCount, roster, server)
    } catch (error) {
      server?.close()
      throw error
    }
  }

  async stop(): Promise<void> {
    const reason = new TensorSwapError('CLOSED', 'the peer has been stopped')
    await Promise.all([...this.#memberships.values()].map((membership) => membership.close(reason)))
    await Promise.all([...this.#hosted.values()].map(({ close }) => close()))
    await this.#thread?.stop()
  }

  #checkAbsent(key: string): void {
    if (this.#memberships.get(key)?.isOver === false)
      throw new TensorSwapError(
        'BAD_ARGUMENT',
        'this peer is in that group already; give each worker a peer of its own',
      )
  }

  async #serveMetrics(key: string, address: string | undefined, site: Site | undefined) {
    if (address === undefined) return undefined
    this.#checkAbsent(key)
    // A worker that joins again gets the port back from its earlier stay.
    await this.#memberships.get(key)?.ended
    const { MetricsServer } = await import('./metrics/server.js')
    return MetricsServer.start(address, site?.shard ?? 0)
  }

  #useThread(): GroupThread {
    this.#thread ??= new GroupThread(this.#options.lanes.laneSeed)
    return this.#thread
  }

  #host(secret: Uint8Array): HostedCoordinator {
    const key = Buffer.from(secret).toString('hex')
    if (this.#hosted.has(key))
      throw new TensorSwapError('BAD_ARGUMENT', "this peer already coordinates that key's group")
    const thread = this.#useThread()
    const { promise: ended, resolve } = Promise.withResolvers<void>()
    const role = thread.startRole({ type: 'coordinate' }, (event) =>
      'target' in event ? hosted.connector.receive(event) : resolve(),
    )
    const hosted: HostedCoordinator = {
      roleId: role.id,
      connector: new Connector({ network: this.#options, thread, role, secret, seat: undefined }),
      close: () => {
        if (this.#hosted.get(key) === hosted && this.#hosted.delete(key)) role.post({ type: 'abort' })
        return ended
      },
    }
    this.#hosted.set(key, hosted)
    return hosted
  }
}
