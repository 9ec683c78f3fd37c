import { join } from 'node:path'
import { asTensorSwapError, TensorSwapError } from '../errors.js'
import type { Published } from '../index.js'
import type { Backend, HeldChannel } from '../peer/backend/backend.js'
import { channelCopies, freeCopy, freedIn } from '../peer/backend/disk.js'
import { storeAndFree } from '../store/durable.js'
import { RecordFile } from '../store/record-file.js'
import { RetriedTask } from '../store/retried-task.js'
import type { CheckQueue } from './check-queue.js'
import { type ChannelRecord, readChannels } from './lists.js'
import type { Log } from './log.js'
import type { ChannelStatus, PublishRequest, PublishResult, Removed } from './messages.js'

/** A channel on the daemon's list. */
interface ListedChannel {
  record: ChannelRecord
  /** Undefined until it has been opened. */
  held?: HeldChannel
  problem?: string
  /** Opens it after a restart. */
  opening?: RetriedTask
}

/** The channels that a daemon publishes, one for each name. A restart opens them again. */
export class DaemonChannels {
  /** How many versions have been published with `publish` since the start. */
  publishCount = 0
  readonly #peer: Backend
  readonly #log: Log
  readonly #checks: CheckQueue
  readonly #list: RecordFile
  readonly #listed = new Map<string, ListedChannel>()
  /** The last of the calls for each name, which run one after another. */
  readonly #queues = new Map<string, Promise<unknown>>()
  readonly #stopped = new AbortController()

  constructor(peer: Backend, folder: string, log: Log, checks: CheckQueue) {
    this.#peer = peer
    this.#log = log
    this.#checks = checks
    this.#list = new RecordFile(join(folder, 'channels.json'))
  }

  /** The folders of the channels that are open. */
  get paths(): string[] {
    return [...this.#listed.values()].flatMap(({ held }) => held?.publisher.path ?? [])
  }

  /** A warning for each version that is served with private files in it. */
  get leaks(): string[] {
    return [...this.#listed.values()].flatMap(({ held }) => held?.publisher.leaks ?? [])
  }

  /** The name of the open channel whose folder that is. */
  nameAt(path: string): string | undefined {
    return [...this.#listed.values()].find(({ held }) => held?.publisher.path === path)?.record.name
  }

  /** Resolves once the list is read. The channels' copies are checked in the background, until that has worked. */
  async restore(): Promise<void> {
    for (const record of await readChannels(this.#list)) {
      const listed: ListedChannel = { record }
      const warn = ({ code, message }: TensorSwapError): void => {
        listed.problem = message
        this.#log('warning', message, { code, channel: record.name })
      }
      const open = async (): Promise<void> => {
        if (this.#listed.get(record.name) !== listed) return
        listed.held ??= await this.#peer.channels.hold(record.name, record.keyFile)
      }
      listed.opening = new RetriedTask(() => this.#checks.run(undefined, () => this.#serially(record.name, open)), warn)
      this.#listed.set(record.name, listed)
      void listed.opening.run()
    }
  }

  /** A name keeps its key file, so that leaving the flag out once does not start another channel. */
  publish({ name, path, ...options }: PublishRequest): Promise<PublishResult> {
    return this.#serially(name, async () => {
      const earlier = this.#listed.get(name)
      const record = { name, keyFile: options.keyFile ?? earlier?.record.keyFile }
      const held = await this.#peer.channels.hold(name, record.keyFile)
      const { publisher } = held
      const warnings: string[] = []
      let published: Published
      try {
        await this.#checkIsSame(earlier, held)
        // The list is stored first, so that a kill leaves no version that a restart would not serve.
        this.#listed.set(name, { record, held })
        await this.#store()
        published = await publisher.publish(path, options, (message) => warnings.push(message))
      } catch (error) {
        await this.#putBack(name, earlier).finally(held.release)
        throw error
      }
      void earlier?.opening?.stop()
      await earlier?.held?.release()
      this.publishCount++
      this.#log('info', 'published', { channel: name, version: published.version, root: published.root })
      return { ...published, warnings: [...warnings, ...publisher.takeWarnings(), ...publisher.leaks] }
    })
  }

  status(): ChannelStatus[] {
    return [...this.#listed].map(([name, { held, problem }]) => ({
      name,
      versions: held?.publisher.standing.holds ?? [],
      followers: held?.publisher.followers.length ?? 0,
      followerDetails: held?.publisher.followers ?? [],
      problem: held === undefined ? problem : held.publisher.problem,
    }))
  }

  /** It also frees the copies of a channel of that name that was published from this home without the daemon. */
  remove(name: string): Promise<Removed> {
    return this.#serially(name, async () => {
      const listed = this.#listed.get(name)
      const { home } = this.#peer.settings
      const stored = listed?.held ? [] : (await channelCopies(home)).filter((copy) => copy.name === name)
      if (listed === undefined && stored.length === 0)
        throw new TensorSwapError('NOT_FOUND', `the daemon has no channel '${name}'; see tensorswap status`)
      const options = { home, hasher: this.#peer.pool, signal: this.#stopped.signal }
      const frees = stored.map((copy) => async () => void (await freeCopy(copy, options)))
      const paths = listed?.held ? [listed.held.publisher.path] : stored.map(({ path }) => path)
      const freedBytes = await freedIn(paths, async () => {
        this.#listed.delete(name)
        await storeAndFree(() => this.#store(), [async () => listed?.held?.publisher.empty(), ...frees])
      }).catch(async (error) => {
        await this.#putBack(name, listed)
        throw error
      })
      void listed?.opening?.stop()
      await listed?.held?.release()
      this.#log('info', 'removed', { channel: name, freedBytes })
      return { paths, left: [], freedBytes, kept: [] }
    })
  }

  /** The publishers close with the peer. */
  stop(reason: TensorSwapError): void {
    this.#stopped.abort(reason)
    for (const { opening } of this.#listed.values()) void opening?.stop()
  }

  async #checkIsSame(earlier: ListedChannel | undefined, { publisher }: HeldChannel): Promise<void> {
    if (earlier === undefined) return
    const { name } = earlier.record
    // A channel that has not been opened may have lost its key file, which may since have been given under another path.
    const stored = earlier.held ? [] : await channelCopies(this.#peer.settings.home)
    const paths = earlier.held
      ? [earlier.held.publisher.path]
      : stored.filter((it) => it.name === name).map((it) => it.path)
    if (paths.length === 0 || paths.includes(publisher.path)) return
    const cut = `'${name}' is published under another key, and this one would cut its followers off`
    throw new TensorSwapError('BAD_ARGUMENT', `${cut}; use another name, or run tensorswap rm --channel ${name} first`)
  }

  /** Leaves the list as it was before a call that has failed. */
  async #putBack(name: string, listed: ListedChannel | undefined): Promise<void> {
    if (listed === undefined) this.#listed.delete(name)
    else this.#listed.set(name, listed)
    await this.#store().catch((thrown) => {
      const { code, message } = asTensorSwapError(thrown)
      this.#log('warning', message, { code, channel: name })
    })
  }

  #serially<Result>(name: string, call: () => Promise<Result>): Promise<Result> {
    const running = Promise.allSettled([this.#queues.get(name)]).then(call)
    this.#queues.set(name, running)
    return running.finally(() => this.#queues.get(name) === running && this.#queues.delete(name))
  }

  #store(): Promise<void> {
    return this.#list.store(() => ({ channels: [...this.#listed.values()].map(({ record }) => record) }))
  }
}
