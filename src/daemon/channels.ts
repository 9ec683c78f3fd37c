import { join } from 'node:path'
import { asTensorSwapError, TensorSwapError } from '../errors.js'
import type { Published, PublishOptions } from '../peer/channel/api.js'
import type { Publishing } from '../peer/channel/channels.js'
import type { LocalPeer } from '../peer/peer.js'
import { RecordFile } from '../store/record-file.js'
import type { Log } from './daemon.js'

export interface PublishRequest extends Omit<PublishOptions, 'signal' | 'onProgress'> {
  command: 'publish'
  name: string
  path: string
}

export interface PublishResult extends Published {
  /** What the publisher has had to say since the last result. */
  warnings: string[]
}

export interface ChannelStatus {
  name: string
  /** The numbers that are served. */
  versions: number[]
  followers: number
}

interface Listed {
  name: string
  keyFile?: string
}

/** The channels that a daemon publishes, one for each name. A restart opens them again. */
export class DaemonChannels {
  readonly #peer: LocalPeer
  readonly #log: Log
  readonly #list: RecordFile
  readonly #listed = new Map<string, Listed>()
  readonly #restoring = new Map<string, Promise<unknown>>()
  readonly #held = new Map<string, Publishing>()

  constructor(peer: LocalPeer, folder: string, log: Log) {
    this.#peer = peer
    this.#log = log
    this.#list = new RecordFile(join(folder, 'channels.json'))
  }

  /** Resolves once the list is read. The channels' copies are checked in the background. */
  async restore(): Promise<void> {
    const { path } = this.#list
    const stored = await this.#list.read()
    const channels = stored === undefined ? [] : (stored.channels as Listed[])
    if (!Array.isArray(channels) || channels.some((listed) => typeof listed?.name !== 'string'))
      throw new TensorSwapError('DAMAGED', `${path} is damaged; move it away, and publish again`)
    for (const listed of channels) {
      this.#listed.set(listed.name, listed)
      const restoring = this.#hold(listed).catch((error) => {
        const { code, message } = asTensorSwapError(error)
        if (code !== 'CLOSED') this.#log('warning', message, { code, channel: listed.name })
      })
      this.#restoring.set(listed.name, restoring)
    }
  }

  /** A name keeps its key file, so that leaving the flag out once does not start another channel. */
  async publish({ name, path, ...options }: PublishRequest): Promise<PublishResult> {
    const listed = { name, keyFile: options.keyFile ?? this.#listed.get(name)?.keyFile }
    const { publisher } = await this.#hold(listed)
    this.#listed.set(name, listed)
    await this.#store()
    const published = await publisher.publish(path, options)
    this.#log('info', 'published', { channel: name, version: published.version, root: published.root })
    return { ...published, warnings: publisher.takeWarnings() }
  }

  status(): ChannelStatus[] {
    return [...this.#held].map(([name, { publisher }]) => ({
      name,
      versions: publisher.standing.holds,
      followers: publisher.followerCount,
    }))
  }

  async remove(name: string): Promise<void> {
    await this.#restoring.get(name)
    if (!this.#listed.delete(name))
      throw new TensorSwapError('NOT_FOUND', `the daemon has no channel '${name}'; see tensorswap status`)
    const held = this.#held.get(name)
    this.#held.delete(name)
    await this.#store()
    await held?.publisher.empty().finally(held.release)
    this.#log('info', 'removed', { channel: name })
  }

  async #hold({ name, keyFile }: Listed): Promise<Publishing> {
    const held = await this.#peer.channels.hold(name, keyFile)
    const earlier = this.#held.get(name)
    if (earlier !== undefined && earlier.publisher !== held.publisher) {
      await held.release()
      const cut = `'${name}' is published under another key, and this one would cut its followers off`
      throw new TensorSwapError(
        'BAD_ARGUMENT',
        `${cut}; use another name, or run tensorswap rm --channel ${name} first`,
      )
    }
    this.#held.set(name, held)
    await earlier?.release()
    return held
  }

  #store(): Promise<void> {
    return this.#list.store(() => ({ channels: [...this.#listed.values()] }))
  }
}
