import { badArgument, checkInteger, checkKeys } from '../arguments.js'
import { TensorSwapError } from '../errors.js'
import type { Context } from '../peer/context.js'
import type { LocalPeer } from '../peer/peer.js'
import { deriveKey } from '../session/secrets.js'
import { parseChannelTicket } from '../session/ticket.js'
import { readKeyFile } from '../store/home/key-file.js'
import type { Swarms } from '../swarm/swarms.js'
import type { FollowOptions, Published, PublishOptions } from './api.js'
import { Follower, type FollowerOptions } from './follower.js'
import { ChannelMesh, type Party } from './mesh.js'
import { Publisher } from './publisher.js'
import { type Channel, idOf, ownChannel } from './record.js'

const NAME = /^[\p{L}\p{N}][\p{L}\p{N}._/-]{0,127}$/u

/** A party's place in a circle, which closes with the last of them. */
export interface Seat {
  circle: ChannelMesh
  leave(): void
}

/** What publishers and followers are given by their peer. */
export interface Surroundings {
  readonly peer: LocalPeer
  readonly context: Context
  readonly swarms: Swarms
  sit(channel: Channel, party: Party): Seat
}

/** A use of a publisher, which closes with the last of them. */
export interface Publishing {
  publisher: Publisher
  release(): Promise<void>
}

interface Opened {
  publisher: Publisher
  opened: Promise<void>
  users: number
  closed?: Promise<void>
}

/** The channels that a peer publishes or follows. */
export class Channels implements Surroundings {
  readonly peer: LocalPeer
  readonly context: Context
  readonly swarms: Swarms
  /** Both by the channel's id. */
  readonly #circles = new Map<string, ChannelMesh>()
  readonly #publishers = new Map<string, Opened>()
  readonly #followers = new Set<Follower>()
  #isStopped = false

  constructor(peer: LocalPeer, context: Context, swarms: Swarms) {
    this.peer = peer
    this.context = context
    this.swarms = swarms
  }

  get admitters(): ChannelMesh[] {
    return [...this.#circles.values()]
  }

  /** The channel is then served until the peer stops. A publish that fails opens none. */
  async publish(name: string, source: string, options: PublishOptions = {}): Promise<Published> {
    checkKeys('publish', options, ['signal', 'onProgress', 'metadata', 'keep', 'keyFile', 'number'])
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
    // A source's name is an absolute path, so none is the same as this.
    const key = await (keyFile === undefined
      ? this.context.settings.home.sourceKey(`channel ${name}`, false)
      : readKeyFile(keyFile))
    const channel = ownChannel(deriveKey(key, 'channel', Buffer.from(name)))
    const id = idOf(channel)
    // One that is closing still has the folder.
    while (this.#publishers.get(id)?.users === 0) await Promise.allSettled([this.#publishers.get(id)?.closed])
    this.#checkRunning()
    const known = this.#publishers.get(id)
    const publisher = known?.publisher ?? new Publisher(name, channel, this)
    const entry: Opened = known ?? { publisher, opened: publisher.open(keyFile !== undefined), users: 0 }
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
    if (dir !== undefined && (typeof dir !== 'string' || dir === '')) throw badArgument('dir', 'a path', dir)
    if (keep !== undefined) checkInteger('keep', keep, 1)
    this.#checkRunning()
    // A folder under the home has nobody else's files, even where a damaged record no longer says so.
    const all = { ...options, overwrite: overwrite || dir === undefined, ...own }
    const follower = new Follower(this, parseChannelTicket(text), all)
    this.#followers.add(follower)
    void follower.ended.then(() => this.#followers.delete(follower))
    return follower
  }

  sit(channel: Channel, party: Party): Seat {
    const id = idOf(channel)
    const circle = this.#circles.get(id) ?? new ChannelMesh(this.context, channel)
    this.#circles.set(id, circle)
    circle.parties.add(party)
    if (circle.latest !== undefined) party.heard?.(circle.latest)
    circle.restate()
    const leave = (): void => {
      circle.parties.delete(party)
      if (circle.parties.size > 0) circle.restate()
      else if (this.#circles.delete(id)) circle.close()
    }
    return { circle, leave }
  }

  async stop(): Promise<void> {
    this.#isStopped = true
    const publishers = [...this.#publishers.values()].map(({ publisher }) => publisher)
    await Promise.allSettled([...this.#followers, ...publishers].map((party) => party.close()))
  }

  #checkRunning(): void {
    if (this.#isStopped) throw new TensorSwapError('CLOSED', 'the peer has been stopped')
  }
}
