// Lets the processes of one engine read one open model, so that they get one version from one download.
import { badArgument } from '../arguments.js'
import { abortError } from '../errors.js'
import type { OpenOptions } from '../index.js'
import type { FlowingModel } from '../peer/backend/flows.js'
import { describeVersion, versionText } from '../peer/backend/inputs.js'
import type { BridgeHost, CallHandlers, OnHandle } from './client.js'
import { lookingUp, type ModelArgument, type NamedModel, nameAtCommit, readModelArgument } from './model-argument.js'
import { ModelHandle } from './weights.js'

interface Opened {
  model: FlowingModel
  /** A text that means this version from now on. */
  name: string
  /** The end of `name` that says which version it is, if the rest can mean several. It holds no secret. */
  version: string
  close(): Promise<void>
}

async function openFixed(named: NamedModel, options: OpenOptions, { peer, keptFolder }: BridgeHost): Promise<Opened> {
  const { text } = named
  const ofChannel = describeVersion(text) && (await peer.channels.resolve(text, options.signal))
  try {
    const { found: model, commit } = await lookingUp(named, (own) => peer.open(ofChannel?.ticket ?? text, options, own))
    // An early model has its blocks on disk already.
    const isKept = keptFolder !== undefined && model.knownRoot !== undefined
    const close = isKept ? await peer.keepBlocks(model, keptFolder) : () => model.close()
    const opened = { model: model as FlowingModel, close: () => close().finally(ofChannel?.release) }
    if (ofChannel) return { ...opened, name: versionText(text, ofChannel.number), version: `@${ofChannel.number}` }
    if (commit === undefined) return { ...opened, name: text, version: '' }
    const name = nameAtCommit(text, commit)
    return { ...opened, name, version: name.slice(-commit.length - 1) }
  } catch (error) {
    await ofChannel?.release()
    throw error
  }
}

/** The work belongs to all of a model's users, so a call that is cancelled only stops waiting for it. */
function waitFor<Result>(work: Promise<Result>, signal: AbortSignal): Promise<Result> {
  return new Promise((resolve, reject) => {
    signal.addEventListener('abort', () => reject(abortError(signal)))
    work.then(resolve, reject)
  })
}

/** By the keys that clients have made up. A process has one peer. */
const models = new Map<string, SharedModel>()

class SharedModel {
  readonly opened: Promise<Opened>
  /** Resolves when all but one of its users have left. */
  readonly deserted = Promise.withResolvers<void>()
  readonly #key: string
  readonly #unused = new AbortController()
  #users = 0
  #fetched: Promise<void> | undefined

  constructor(key: string, open: (signal: AbortSignal) => Promise<Opened>) {
    this.#key = key
    this.opened = open(this.#unused.signal)
  }

  async join(signal: AbortSignal): Promise<Opened> {
    this.#users++
    return waitFor(this.opened, signal).catch(async (error) => {
      await this.leave()
      throw error
    })
  }

  async leave(): Promise<void> {
    if (--this.#users === 1) this.deserted.resolve()
    if (this.#users > 0) return
    models.delete(this.#key)
    this.#unused.abort('its last user has left')
    // A failure to open has been told to those who waited for it.
    await (await this.opened.catch(() => undefined))?.close()
  }

  fetch(): Promise<void> {
    this.#fetched ??= this.opened.then(({ model }) => model.fetchAhead(this.#unused.signal))
    return this.#fetched
  }
}

class SharedHandle extends ModelHandle {
  readonly shared: SharedModel

  constructor(shared: SharedModel, model: FlowingModel) {
    super(model, () => shared.leave())
    this.shared = shared
  }
}

export const calls: CallHandlers = {
  async open({ key, model: given, ...choice }: { key: string; model: ModelArgument } & OpenOptions, client, signal) {
    if (typeof key !== 'string') throw badArgument('the key', 'a string', key)
    const named = readModelArgument(given)
    if ('path' in named) throw badArgument('a shared model', 'named by a text', named.path)
    const open = (own: AbortSignal): Promise<Opened> => openFixed(named, { ...choice, signal: own }, client.host)
    const shared = models.get(key) ?? new SharedModel(key, open)
    models.set(key, shared)
    const { model, name, version } = await shared.join(signal)
    return { handle: client.keep(new SharedHandle(shared, model)), root: model.knownRoot, name, version }
  },

  fetch: ({ handle }: OnHandle, client, signal) => waitFor(client.get(handle, SharedHandle).shared.fetch(), signal),

  outlast: ({ handle }: OnHandle, client, signal) =>
    waitFor(client.get(handle, SharedHandle).shared.deserted.promise, signal),
}
