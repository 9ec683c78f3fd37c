import '../promise-shim.js'
import { randomBytes } from 'node:crypto'
import type { CID } from 'multiformats/cid'
import type { Manifest } from '../dag/manifest.js'
import { TensorSwapError } from '../errors.js'
import { MemoryBudget } from '../exchange/read-ahead.js'
import { whyNoAddon } from '../kernels/addon.js'
import { answer, type Link } from '../net/admission.js'
import { deriveKey, SECRET_BYTES } from '../net/secrets.js'
import { encodeTicket, parseTicket, type Ticket } from '../net/ticket.js'
import { WorkerPool } from '../net/worker-pool.js'
import { createHolding } from '../store/holding.js'
import { readKeyFile } from '../store/key-file.js'
import { readSource, type Source } from '../store/source.js'
import type * as api from './api.js'
import type { Context } from './context.js'
import { Lifetime } from './lifetime.js'
import { Listing } from './listing.js'
import { OpenModel } from './model.js'
import { progressCounter } from './progress.js'
import { checkKeys, type Settings, settingsOf } from './settings.js'
import { StreamGate } from './stream-gate.js'
import { Swarm } from './swarm.js'

/** What stands for the secret where only a root is given. No private model has it. */
const NO_SECRET = new Uint8Array(SECRET_BYTES)

const MAX_TICKET_PEERS = 3

interface Closable {
  close(): Promise<void>
}

/** A peer. It can hash before `start`, so that the command line can derive its identity from a root. */
export class LocalPeer implements api.Peer {
  readonly settings: Settings
  readonly pool: WorkerPool
  readonly #lifetime = new Lifetime()
  readonly #swarms = new Map<string, { swarm: Swarm; users: number }>()
  readonly #opened = new Set<Closable>()
  readonly #warned = new Set<string>()
  #started: Context | undefined
  #teamKey: Uint8Array | undefined
  #stopping: Promise<void> | undefined

  constructor(options: api.PeerOptions) {
    this.settings = settingsOf(options)
    this.pool = new WorkerPool(this.settings.maxUploadBytesPerSecond)
  }

  get #context(): Context {
    if (this.#started === undefined) throw new TensorSwapError('INTERNAL', 'the peer has not been started')
    return this.#started
  }

  get id(): string {
    return this.#context.host.id
  }

  get addrs(): string[] {
    return this.#context.host.addresses.map(String)
  }

  get lanePort(): number {
    return this.#context.host.lanes.port
  }

  get swarms(): Swarm[] {
    return [...this.#swarms.values()].map(({ swarm }) => swarm)
  }

  start(identitySeed?: Uint8Array): Promise<void> {
    return this.#lifetime.run(undefined, async () => {
      const { settings, pool } = this
      if (settings.secretFile !== undefined) this.#teamKey = await readKeyFile(settings.secretFile)
      pool.warmUp()
      // libp2p is slow to load, and neither hashing nor bad input should wait for it.
      const { Host } = await import('../net/host.js')
      const host = await Host.start({ ...settings, identitySeed, pool, onLink: (link) => void this.#admit(link) })
      this.#started = {
        settings,
        pool,
        host,
        credit: { limitBytes: settings.maxMemoryBytes, usedBytes: 0 },
        memory: new MemoryBudget(settings.maxMemoryBytes),
        streams: new StreamGate(settings.maxStreams, settings.timeoutMs),
        bytes: { received: 0, sent: 0 },
        warnOnce: (topic, message) => this.#warnOnce(topic, message),
      }
      if (whyNoAddon !== undefined) this.#warnOnce('addon', `running more slowly, without the addon: ${whyNoAddon}`)
    })
  }

  async share(path: string, options: api.ShareOptions = {}): Promise<api.Share> {
    checkKeys('share', options, ['signal', 'onProgress', 'include', 'exclude', 'followLinks', 'newSecret'])
    return this.offer(await this.read(path, options), options.newSecret ?? false)
  }

  /** The first half of `share`. */
  read(path: string, options: api.ShareOptions): Promise<Source> {
    const { home, onWarning } = this.settings
    const onSurveyed = (totalBytes: number): ((bytes: number) => void) =>
      progressCounter(totalBytes, options.onProgress)
    return this.#lifetime.run(options.signal, (signal) =>
      readSource(path, { ...options, home, onWarning, onSurveyed, signal, hasher: this.pool }),
    )
  }

  /** The second half of `share`. */
  offer({ path, manifest, layouts }: Source, isSecretNew: boolean): Promise<api.Share> {
    return this.#lifetime.run(undefined, async () => {
      const { root } = manifest
      if (isSecretNew && this.#teamKey !== undefined) {
        throw new TensorSwapError(
          'BAD_ARGUMENT',
          "a team's tickets follow from its key, so a new secret needs a new key file",
        )
      }
      // Bound to the root, so that a ticket for part of a folder, or for what it once held, opens nothing more.
      const secret = this.#teamSecret(root) ?? deriveKey(await this.#sourceKey(path, isSecretNew), 'ticket', root.bytes)
      const [swarm, release] = this.#retain(root, secret)
      const { model, stock } = await swarm.adopt(manifest)
      const holding = createHolding(model, 'whole', layouts)
      await stock.add(holding)
      let closing: Promise<void> | undefined
      const share: api.Share = {
        ticket: encodeTicket({ root, secret, peers: [this.#context.host.contact] }),
        root: root.toString(),
        bytes: manifest.totalBytes,
        close: () => {
          this.#opened.delete(share)
          closing ??= stock.remove(holding).finally(release)
          return closing
        },
      }
      this.#opened.add(share)
      return share
    })
  }

  /** `known` is the model's manifest, where the caller has it. The model then opens without any peer. */
  async open(text: string, options: api.OpenOptions = {}, known?: Manifest): Promise<api.Model> {
    checkKeys('open', options, ['signal', 'subfolder', 'variant', 'include', 'exclude'])
    const { root, secret, peers } = this.#resolve(text)
    return this.#lifetime.run(options.signal, async (signal) => {
      const [swarm, release] = this.#retain(root, secret)
      try {
        for (const contact of peers) swarm.contacts.add(contact)
        if (swarm.content === undefined && known === undefined) await swarm.firstSource(signal)
        const content = swarm.content ?? (await swarm.adopt(known as Manifest))
        const model: api.Model = new OpenModel(swarm, content, new Listing(content.manifest, options), () =>
          release().finally(() => this.#opened.delete(model)),
        )
        this.#opened.add(model)
        return model
      } catch (error) {
        await release()
        throw error
      }
    })
  }

  /** The same ticket, with this peer as its first source. */
  ticketFor(text: string): string {
    const { peers, ...rest } = this.#resolve(text)
    const others = peers.filter(({ id }) => id !== this.id).slice(0, MAX_TICKET_PEERS - 1)
    return encodeTicket({ ...rest, peers: [this.#context.host.contact, ...others] })
  }

  stats(): api.PeerStats {
    const { memory, streams, bytes } = this.#context
    const neighbours = this.swarms.flatMap((swarm) => [...swarm.neighbours])
    return {
      sessions: neighbours.length,
      lanes: neighbours.reduce((sum, { lanes }) => sum + lanes.count, 0),
      wants: this.swarms.reduce((sum, { content }) => sum + (content?.fetcher.wants ?? 0), 0),
      streams: { active: streams.active, queued: streams.queued },
      bytes: { ...bytes },
      memory: { usedBytes: memory.usedBytes, limitBytes: memory.limitBytes },
      backpressure: [...memory.consumers].some((consumer) => consumer.isHolding),
    }
  }

  stop(): Promise<void> {
    this.#stopping ??= (async () => {
      await this.#lifetime.end('the peer has been stopped')
      const closed = await Promise.allSettled([...this.#opened].map((opened) => opened.close()))
      await Promise.allSettled(this.swarms.map((swarm) => swarm.close()))
      await Promise.all([this.#started?.host.stop(), this.pool.stop()])
      for (const result of closed) if (result.status === 'rejected') throw result.reason
    })()
    return this.#stopping
  }

  /**
   * It is never used beside a ticket's own secret. A stranger's ticket could name a team model's root, and have us
   * fetch it from the team and serve it to the stranger.
   */
  #teamSecret(root: CID): Uint8Array<ArrayBuffer> | undefined {
    return this.#teamKey && deriveKey(this.#teamKey, 'team', root.bytes)
  }

  #resolve(text: string): Ticket & { secret: Uint8Array } {
    const ticket = parseTicket(text)
    return { ...ticket, secret: ticket.secret ?? this.#teamSecret(ticket.root) ?? NO_SECRET }
  }

  async #sourceKey(path: string, renew: boolean): Promise<Uint8Array> {
    try {
      return await this.settings.home.sourceKey(path, renew)
    } catch (error) {
      // Going on after a failed renewal would let the old secret come back at the next share.
      if (renew || !(error instanceof TensorSwapError) || /DAMAGED|UNSUPPORTED/.test(error.code)) throw error
      this.settings.onWarning(`${error.message}; the ticket is good only until this share ends`)
      return randomBytes(SECRET_BYTES)
    }
  }

  /** Shares and models of one root and secret use one swarm, which closes with the last of them. */
  #retain(root: CID, secret: Uint8Array): [Swarm, () => Promise<void>] {
    const key = `${root} ${Buffer.from(secret).toString('hex')}`
    const entry = this.#swarms.get(key) ?? { swarm: new Swarm(this.#context, root, secret), users: 0 }
    this.#swarms.set(key, entry)
    entry.users++
    for (const contact of this.settings.peers) entry.swarm.contacts.add(contact)
    const release = async (): Promise<void> => {
      if (--entry.users > 0) return
      this.#swarms.delete(key)
      await entry.swarm.close()
    }
    return [entry.swarm, release]
  }

  async #admit(link: Link): Promise<void> {
    // A dialer that never says hello has had its stream reset, and there is nobody to tell.
    const admitted = await answer(link, () => this.swarms).catch(() => undefined)
    await admitted?.[0].join(admitted[1])
  }

  #warnOnce(topic: string, message: string): void {
    if (this.#warned.has(topic)) return
    this.#warned.add(topic)
    this.settings.onWarning(message)
  }
}
