import { throwIfAborted } from '../errors.js'
import type { FollowOptions, Published, PublishOptions } from '../index.js'
import type { ChannelPublisher, FollowerWait, HeldChannel } from '../peer/backend/backend.js'
import { FollowerHandle, type VersionWait } from './channel-following.js'
import type { CallHandlers, OnHandle } from './client.js'
import { progressTo } from './progress.js'
import { type TicketArgument, ticketText } from './ticket-argument.js'

class PublisherHandle {
  readonly publisher: ChannelPublisher
  readonly close: () => Promise<void>

  constructor({ publisher, release }: HeldChannel) {
    this.publisher = publisher
    this.close = release
  }
}

/** A version that the client writes straight into the publisher's folder, which spares a copy. */
class DraftVersion {
  readonly path: Promise<string>
  readonly #published: Promise<Published>
  readonly #written = Promise.withResolvers<void>()
  readonly #dropped = new AbortController()

  constructor(publisher: ChannelPublisher, options: PublishOptions) {
    const { promise, resolve, reject } = Promise.withResolvers<string>()
    const write = async (dir: string, signal: AbortSignal): Promise<void> => {
      throwIfAborted(signal)
      signal.addEventListener('abort', () => this.#written.resolve())
      resolve(dir)
      await this.#written.promise
      throwIfAborted(signal)
    }
    this.path = promise
    this.#published = publisher.publishWritten(write, { ...options, signal: this.#dropped.signal })
    this.#published.catch(reject)
  }

  commit(): Promise<Published> {
    this.#written.resolve()
    return this.#published
  }

  async close(): Promise<void> {
    this.#dropped.abort('the version was not finished')
    await Promise.allSettled([this.#published])
  }
}

export const calls: CallHandlers = {
  async open({ name, keyFile }: { name: string; keyFile?: string }, client) {
    const held = new PublisherHandle(await client.peer.channels.hold(name, keyFile))
    return { handle: client.keep(held), ticket: held.publisher.ticket }
  },

  publish: ({ handle, path, ...options }: OnHandle & { path: string } & PublishOptions, client, signal) =>
    client.get(handle, PublisherHandle).publisher.publish(path, { ...options, signal }),

  async draft({ handle, ...options }: OnHandle & PublishOptions, client) {
    const draft = new DraftVersion(client.get(handle, PublisherHandle).publisher, options)
    return { handle: client.keep(draft), path: await draft.path }
  },

  commit: ({ handle }: OnHandle, client) => client.get(handle, DraftVersion).commit(),

  drain: ({ handle }: OnHandle, client, signal) => client.get(handle, PublisherHandle).publisher.drain(signal),

  followers: ({ handle }: OnHandle, client) => ({ followers: client.get(handle, PublisherHandle).publisher.followers }),

  waitForFollowers: ({ handle, ...wait }: OnHandle & FollowerWait, client, signal) =>
    client.get(handle, PublisherHandle).publisher.waitForFollowers(wait, signal),

  async follow({ ticket, ...options }: { ticket: TicketArgument; number?: number } & FollowOptions, client) {
    const following = new FollowerHandle(client.peer.channels, ticketText(ticket), options)
    const { follower } = following
    const handle = client.keep(following)
    await follower.opened
    follower.check()
    return { handle }
  },

  async wait({ handle, ...wait }: OnHandle & VersionWait, client, signal, report) {
    const following = client.get(handle, FollowerHandle)
    await following.wait(wait, signal, progressTo(report))
    return { isOver: following.follower.isOver }
  },

  poll: ({ handle, atLeast }: OnHandle & { atLeast?: number }, client) =>
    client.get(handle, FollowerHandle).poll(atLeast),

  applied: ({ handle, version }: OnHandle & { version: number }, client) =>
    client.get(handle, FollowerHandle).follower.markApplied(version),

  pulse: ({ handle }: OnHandle, client, signal) => client.get(handle, FollowerHandle).pulse(signal),
}
