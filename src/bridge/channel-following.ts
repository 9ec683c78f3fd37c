// The follower of one client.
import { setTimeout as sleep } from 'node:timers/promises'
import { checkDuration, checkInteger } from '../arguments.js'
import { TensorSwapError } from '../errors.js'
import type { FollowOptions, Progress, Version } from '../index.js'
import type { BackendChannels, ChannelFollower } from '../peer/backend/backend.js'

/** How long `pulse` takes. The client calls it again at once, for as long as it runs. */
const PULSE_MS = 2000

export interface VersionWait {
  atLeast?: number
  timeoutMs?: number
}

export class FollowerHandle {
  readonly follower: ChannelFollower
  /** How far the latest fetch has come. It stands still while no peer sends, also if the fetch is tried again. */
  progress = { version: 0, doneBytes: 0 }
  readonly #pinnedTo: number | undefined
  /** One for each call that is waiting. */
  readonly #onProgress = new Set<(progress: Progress) => void>()
  #last: Version<object> | undefined

  constructor(channels: BackendChannels, ticket: string, { number, ...options }: FollowOptions & { number?: number }) {
    const onProgress = (progress: Progress): void => {
      this.#progressed(progress.doneBytes)
      for (const tell of this.#onProgress) tell(progress)
    }
    this.follower = channels.follow(ticket, { ...options, onProgress }, { number, listsChanges: true })
    this.#pinnedTo = number
  }

  /** Waits for a version but leaves it for `poll` to take, so that a wait that is cancelled or late loses no version. */
  async wait(
    { atLeast, timeoutMs }: VersionWait,
    signal: AbortSignal,
    onProgress: (progress: Progress) => void,
  ): Promise<void> {
    if (atLeast !== undefined) checkInteger('at_least', atLeast, 0)
    if (timeoutMs !== undefined) checkDuration('timeout', timeoutMs, 0)
    if ((atLeast ?? 0) > (this.#pinnedTo ?? Number.POSITIVE_INFINITY)) {
      const problem = `this follower is pinned to version ${this.#pinnedTo}, so it will never have version ${atLeast}`
      throw new TensorSwapError('BAD_ARGUMENT', `${problem}; follow without a number`)
    }
    const late = new AbortController()
    const timer = timeoutMs === undefined ? undefined : setTimeout(() => late.abort(), timeoutMs)
    this.#onProgress.add(onProgress)
    await this.follower.whenReady(AbortSignal.any([signal, late.signal]), atLeast).finally(() => {
      clearTimeout(timer)
      this.#onProgress.delete(onProgress)
    })
    if (!late.signal.aborted) return
    const { holds, needs } = this.follower.standing
    const wanted = atLeast === undefined ? 'a new version' : `version ${atLeast} or a later one`
    const held = holds.length === 0 ? 'holds no version' : `holds version ${Math.max(...holds)}`
    const doing = needs.length === 0 ? 'no peer in reach offers a newer one' : `is fetching version ${needs[0]}`
    throw new TensorSwapError('TIMEOUT', `${wanted} has not come in time; this follower ${held}, and ${doing}`)
  }

  /** With `atLeast`, the last version is given again if it is high enough and there is no newer one. */
  poll(atLeast: number | undefined): Version<object> | undefined {
    const taken = this.follower.poll()
    if (taken !== undefined) this.#last = { ...taken, metadata: this.follower.spelledMetadata(taken) }
    const version = taken === undefined && atLeast === undefined ? undefined : this.#last
    if (version === undefined || version.version < (atLeast ?? 0)) return undefined
    return version
  }

  #progressed(doneBytes: number): void {
    const { needs, holds } = this.follower.standing
    const version = needs[0] ?? Math.max(0, ...holds) + 1
    if (version !== this.progress.version || doneBytes > this.progress.doneBytes) this.progress = { version, doneBytes }
  }

  /** The peer runs on while its client is frozen, and only the lack of these calls shows that. */
  async pulse(signal: AbortSignal): Promise<void> {
    this.follower.consumer.heard()
    await sleep(PULSE_MS, undefined, { signal })
  }

  close(): Promise<void> {
    return this.follower.close()
  }
}
