// A channel's version as one of the daemon's models. It is stored as the model that it meant when it was added.
import { messageOf, TensorSwapError, throwIfAborted } from '../errors.js'
import type { Backend } from '../peer/backend/backend.js'
import { describeVersion, type VersionFacts } from '../peer/backend/inputs.js'
import type { Job } from './job.js'
import type { JobList } from './job-list.js'
import type { Order, Results } from './messages.js'

type FetchOrder = Order & { kind: 'fetch' }

/** Whether the order still has a channel's ticket in place of a model's. */
export function namesChannel(order: Order): boolean {
  return order.kind === 'fetch' && describeVersion(order.model) !== undefined
}

export class ChannelVersions {
  readonly #peer: Backend
  readonly #jobs: JobList
  readonly #signal: AbortSignal

  constructor(peer: Backend, jobs: JobList, signal: AbortSignal) {
    this.#peer = peer
    this.#jobs = jobs
    this.#signal = signal
  }

  /** For an order that `namesChannel`, calls `add` with one for the version's own model. A numbered version that is held needs no peer. */
  async add(given: Order, add: (order: Order) => Promise<Results['add']>): Promise<Results['add']> {
    const order = given as FetchOrder
    const asked = describeVersion(order.model) as VersionFacts
    const held = this.#of(asked.channel).findLast(({ number, isHeld }) => isHeld && number === asked.number)
    const addModel = async (model: string, number: number): Promise<Results['add']> => ({
      ...(await add({ ...order, model, version: { channel: asked.channel, number } })),
      version: number,
    })
    const isSamePick = (other: FetchOrder): boolean =>
      (['include', 'exclude', 'tensors', 'layers'] as const).every(
        (key) => other[key] === undefined || JSON.stringify(other[key]) === JSON.stringify(order[key]),
      )
    if (held !== undefined && isSamePick(held.order)) return addModel(held.order.model, held.number)
    const { ticket, number, release } = await this.#peer.channels.resolve(order.model, this.#signal)
    return addModel(ticket, number).finally(release)
  }

  /** `add` for a job that is not waited for. The publisher keeps the version until the job's first attempt has ended. */
  async keep(given: Order, keep: (order: Order) => Promise<Job>): Promise<Job> {
    const order = given as FetchOrder
    const { ticket, channel, number, release } = await this.#peer.channels.resolve(order.model, this.#signal)
    const kept = keep({ ...order, model: ticket, version: { channel, number } })
    void Promise.allSettled([kept.then((job) => job.tried).finally(release)])
    return kept
  }

  /** Calls `use` with the version's own ticket. Any other text is passed on as it is. */
  async withTicket<Result>(
    text: string | undefined,
    use: (text: string | undefined) => Promise<Result>,
  ): Promise<Result> {
    if (text === undefined || describeVersion(text) === undefined) return use(text)
    const { ticket, release } = await this.#peer.channels.resolve(text, this.#signal)
    return use(ticket).finally(release)
  }

  /**
   * The root of the version that `rm` means, which with no number is the newest that was added. Peers are asked only if
   * it was not added as a version, since those that people remove are mostly ones that the channel has pruned.
   */
  async rootOf(text: string): Promise<string> {
    const asked = describeVersion(text)
    const added = asked === undefined ? [] : this.#of(asked.channel)
    const held = added.findLast(({ number }) => number === (asked?.number ?? number))?.root
    if (held !== undefined) return held
    try {
      const { root, release } = await this.#peer.channels.resolve(text, this.#signal)
      await release()
      return root
    } catch (thrown) {
      throwIfAborted(this.#signal)
      const numbers = [...new Set(added.map(({ number }) => number))].join(', ')
      const has = numbers === '' ? 'no version of that channel' : `only these versions of that channel: ${numbers}`
      throw new TensorSwapError('NOT_FOUND', `the daemon was told to hold ${has}; ${messageOf(thrown)}`)
    }
  }

  /** The jobs that were added as versions of the channel, lowest number first. */
  #of(channel: string): { order: FetchOrder; number: number; root: string | undefined; isHeld: boolean }[] {
    return this.#jobs.all
      .flatMap(({ record: { order, root, wasHeld = false } }) =>
        order.kind === 'fetch' && order.version?.channel === channel
          ? [{ order, number: order.version.number, root, isHeld: wasHeld }]
          : [],
      )
      .sort((a, b) => a.number - b.number)
  }
}
