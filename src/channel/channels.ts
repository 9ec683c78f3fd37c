import { badArgument, checkFolder, checkInteger, checkKeys } from '../arguments.js'
import { TensorSwapError } from '../errors.js'
import { Lifetime } from '../model/lifetime.js'
import type { MeshPeer } from '../session/mesh.js'
import { deriveKey } from '../session/secrets.js'
import { parseChannelTicket, parseVersionTicket } from '../session/ticket.js'
import { readKeyFile } from '../store/home/key-file.js'
import type { FollowOptions, Published, PublishOptions } from './api.js'
import type { FollowerPeer } from './follow-loop.js'
import { Follower, type FollowerOptions } from './follower.js'
import { type ChannelMesh, ChannelMeshes } from './mesh.js'
import type { PatchPeer } from './patch/patch-exchange.js'
import { Publisher, type PublisherPeer } from './publish/publisher.js'
import { idOf, ownChannel } from './record.js'
import { type ResolvedVersion, resolveVersion } from './resolve.js'

const NAME = /^[\p{L}\p{N}][\p{L}\p{N}._/-]{0,127}$/u

export type ChannelsOptions = MeshPeer & PatchPeer & PublisherPeer & FollowerPeer

/** One caller's hold on a publisher. The publisher closes when the last hold is released. */
export interface Publishing {
  publisher: Publisher
  release(): Promise<void>
}

interface OpenPublisher {
  publisher: Publisher
  opened: Promise<void>
  users: number
  closed?: Promise<void>
}

/** The channels that a peer publishes, follows or reads a version of. */
export class Channels {
  readonly #peer: PublisherPeer & FollowerPeer
  readonly #meshes: ChannelMeshes
  /** By the channel's id. */
  readonly #publishers = new Map<string, OpenPublisher>()
  readonly #followers = new Set<Follower>()
  readonly #resolved = new Set<ResolvedVersion>()
  readonly #searches = new Lifetime()
  #isStopped = false

  constructor(options: ChannelsOptions) {
    this.#peer = options
    this.#meshes = new ChannelMeshes(options)
  }

  get admitters(): ChannelMesh[] {
    return this.#meshes.all
  }

  /** The channel is then served until the peer stops. A publish that fails opens none. */
  async publish(name: string, source: string, options: PublishOptions = {}): Promise<Published> {
    checkKeys('publish', options, [
      'signal',
      'onProgress',
      'metadata',
      'keep',
      'keyFile',
      'number',
      'include',
      'exclude',
    ])
    const { publisher, release } = await this.hold(name, options.keyFile)
    return publisher.publish(source, options).catch(async (error) => {
      await release()
      throw error
    })
  }

  /** Opens the channel of that name, and serves the versions that the home has of it. */
  async hold(name: string, keyFile: string | undefined): Promise<Publishing> {
    if (typeof name !== 'string' || !NAME.test(name))
      throw badArgument("a channel's name", 'up to 128 letters, digits and marks out of . _ - /', name)
    // The home names its other keys by absolute paths, so this name cannot clash with one.
    const key = await (keyFile === undefined
      ? this.#peer.settings.home.sourceKey(`channel ${name}`, false)
      : readKeyFile(keyFile))
    const channel = ownChannel(deriveKey(key, 'channel', Buffer.from(name)))
    const id = idOf(channel)
    // A publisher that is closing still has the folder locked.
    while (this.#publishers.get(id)?.users === 0) await Promise.allSettled([this.#publishers.get(id)?.closed])
    this.#checkRunning()
    const known = this.#publishers.get(id)
    const publisher = known?.publisher ?? new Publisher(name, channel, this.#peer, this.#meshes)
    const entry: OpenPublisher = known ?? { publisher, opened: publisher.open(keyFile !== undefined), users: 0 }
    this.#publishers.set(id, entry)
    entry.users++
    const release = async (): Promise<void> => {
      if (--entry.users > 0) return
      entry.closed = publisher.close().finally(() => this.#publishers.delete(id))
      await entry.closed
    }
    await entry.opened.catch(async (error) => {
      await release()
      throw error
    })
    return { publisher, release }
  }

  follow(text: string, options: FollowOptions = {}, own: Omit<FollowerOptions, keyof FollowOptions> = {}): Follower {
    checkKeys('follow', options, ['signal', 'onProgress', 'dir', 'keep', 'overwrite'])
    const { dir, keep, overwrite = false } = options
    if (typeof overwrite !== 'boolean') throw badArgument('overwrite', 'true or false', overwrite)
    if (dir !== undefined) checkFolder('dir', dir)
    if (keep !== undefined) checkInteger('keep', keep, 1)
    if (own.number !== undefined) checkInteger('number', own.number, 1)
    this.#checkRunning()
    // Only follows write under the home, so files there may be replaced even if a damaged record does not list them.
    const all = { ...options, overwrite: overwrite || dir === undefined, ...own }
    const follower = new Follower(this.#peer, this.#meshes, parseChannelTicket(text), all)
    this.#followers.add(follower)
    void follower.ended.then(() => this.#followers.delete(follower))
    return follower
  }

  /** Finds the model that `<channel ticket>[@<number>]` means. */
  resolve(text: string, given?: AbortSignal): Promise<ResolvedVersion> {
    return this.#searches.run(given, async (signal) => {
      const ticket = parseVersionTicket(text) ?? { ...parseChannelTicket(text), number: undefined }
      const version = await resolveVersion(this.#peer, this.#meshes, ticket, signal)
      const { release } = version
      this.#resolved.add(version)
      version.release = () => release().finally(() => this.#resolved.delete(version))
      return version
    })
  }

  /** Opens the model that the text means. The version stays resolved until that model is closed. */
  async open<Opened extends { close(): Promise<void> }>(
    text: string,
    signal: AbortSignal | undefined,
    openTicket: (ticket: string) => Promise<Opened>,
  ): Promise<Opened> {
    const { ticket, release } = await this.resolve(text, signal)
    const model = await openTicket(ticket).catch(async (error) => {
      await release()
      throw error
    })
    const close = model.close.bind(model)
    model.close = () => close().finally(release)
    return model
  }

  async stop(): Promise<void> {
    this.#isStopped = true
    await this.#searches.end('the peer has been stopped')
    await Promise.allSettled([...this.#resolved].map((version) => version.release()))
    const publishers = [...this.#publishers.values()].map(({ publisher }) => publisher)
    await Promise.allSettled([...this.#followers, ...publishers].map((each) => each.close()))
  }

  #checkRunning(): void {
    if (this.#isStopped) throw new TensorSwapError('CLOSED', 'the peer has been stopped')
  }
}
