import type { FollowOptions, PublishOptions } from '../index.js'
import type { ChannelPublisher, DraftFile, FollowerWait, HeldChannel } from '../peer/backend/backend.js'
import { FollowerHandle, type VersionWait } from './channel-following.js'
import type { CallHandlers, OnHandle } from './client.js'
import { DraftVersion } from './draft-version.js'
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

export const calls: CallHandlers = {
  async open({ name, keyFile }: { name: string; keyFile?: string }, client) {
    const held = new PublisherHandle(await client.peer.channels.hold(name, keyFile))
    return { handle: client.keep(held), ticket: held.publisher.ticket }
  },

  publish: ({ handle, path, ...options }: OnHandle & { path: string } & PublishOptions, client, signal) =>
    client.get(handle, PublisherHandle).publisher.publish(path, { ...options, signal }),

  async draft({ handle, files, ...options }: OnHandle & { files: DraftFile[] } & PublishOptions, client) {
    const draft = new DraftVersion(client.get(handle, PublisherHandle).publisher, files, options)
    return { handle: client.keep(draft), path: await draft.path }
  },

  wrote: ({ handle, name, bytes }: OnHandle & { name: string; bytes: number }, client) =>
    client.get(handle, DraftVersion).wrote(name, bytes),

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

  progress: ({ handle }: OnHandle, client) => ({
    ...client.get(handle, FollowerHandle).progress,
    timeoutMs: client.peer.settings.timeoutMs,
  }),

  applied: ({ handle, version }: OnHandle & { version: number }, client) =>
    client.get(handle, FollowerHandle).follower.markApplied(version),

  changes: ({ handle, version }: OnHandle & { version: number }, client) =>
    client.get(handle, FollowerHandle).follower.changesOf(version),

  pulse: ({ handle }: OnHandle, client, signal) => client.get(handle, FollowerHandle).pulse(signal),
}
