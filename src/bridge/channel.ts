import type { FollowOptions, Published, PublishOptions } from '../channel/api.js'
import type { Publishing } from '../channel/channels.js'
import { Follower } from '../channel/follower.js'
import type { Publisher } from '../channel/publisher.js'
import { throwIfAborted } from '../errors.js'
import type { Call } from './families.js'

class Held {
  readonly publisher: Publisher
  readonly close: () => Promise<void>

  constructor({ publisher, release }: Publishing) {
    this.publisher = publisher
    this.close = release
  }
}

/** A version that the client writes straight into the publisher's folder, which spares a copy. */
class Draft {
  readonly path: Promise<string>
  readonly #published: Promise<Published>
  readonly #written = Promise.withResolvers<void>()
  readonly #dropped = new AbortController()

  constructor(publisher: Publisher, options: PublishOptions) {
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

// The library checks each option, so they are passed on as they come.
export const calls: Record<string, Call> = {
  async open({ name, keyFile }, client) {
    const held = new Held(await client.peer.channels.hold(name as string, keyFile as string | undefined))
    return { handle: client.keep(held), ticket: held.publisher.ticket }
  },

  publish: ({ handle, path, ...options }, client, signal) =>
    client.get(handle, Held).publisher.publish(path as string, { ...(options as PublishOptions), signal }),

  async draft({ handle, ...options }, client) {
    const draft = new Draft(client.get(handle, Held).publisher, options as PublishOptions)
    return { handle: client.keep(draft), path: await draft.path }
  },

  commit: ({ handle }, client) => client.get(handle, Draft).commit(),

  drain: ({ handle }, client, signal) => client.get(handle, Held).publisher.drain(signal),

  async follow({ ticket, ...options }, client) {
    const follower = client.peer.channels.follow(ticket as string, options as FollowOptions)
    const handle = client.keep(follower)
    await follower.opened
    follower.check()
    return { handle }
  },

  /** It hands nothing over, so cancelling it loses no version. */
  async wait({ handle }, client, signal) {
    const follower = client.get(handle, Follower)
    await follower.whenReady(signal)
    return { isOver: follower.isOver }
  },

  poll: ({ handle }, client) => client.get(handle, Follower).poll(),
}
