import { TensorSwapError } from '../errors.js'
import { spelledDuration } from '../session/peer-errors.js'
import { Changes } from './changes.js'
import { type ChannelMesh, type ChannelSession, NO_STANDING, type Participant } from './mesh.js'
import type { VersionRecord } from './record.js'
import type { ChannelStanding } from './wire.js'

/**
 * How long to wait after the last peer's answer for another's. Only the publisher's word on the newest version needs no
 * such wait: a follower may be behind, and any peer may keep a version that the others have pruned.
 */
const SETTLE_MS = 1500

export interface SearchOptions {
  signal: AbortSignal
  waitMs: number
  /** Whether a follower is searching. Its own standing is then no answer. */
  isFollower?: boolean
}

/** As `1, 4-7`. */
function spelledNumbers(numbers: number[]): string {
  const runs: [first: number, last: number][] = []
  for (const number of [...new Set(numbers)].sort((a, b) => a - b)) {
    const run = runs.at(-1)
    if (run?.[1] === number - 1) run[1] = number
    else runs.push([number, number])
  }
  return runs
    .map(([first, last]) => (last - first > 1 ? `${first}-${last}` : [...new Set([first, last])].join(', ')))
    .join(', ')
}

/**
 * Finds the signed record of one version, and a peer that serves it. While it is in the mesh it lists that version as
 * needed, so that the publisher does not prune it.
 */
export class VersionSearch implements Participant {
  isSeeking = true
  /** Undefined for the newest version. */
  readonly #wanted: number | undefined
  readonly #onChange: (() => void) | undefined
  readonly #changes = new Changes()
  readonly #asked = new WeakSet<ChannelSession | Participant>()
  #number: number | undefined
  #record: VersionRecord | undefined
  #changeCount = 0

  /** `onChange` is called whenever anyone's standing may have changed. */
  constructor(wanted: number | undefined, onChange?: () => void) {
    this.#wanted = wanted
    this.#number = wanted
    this.#onChange = onChange
  }

  get standing(): ChannelStanding {
    return { ...NO_STANDING, pinned: true, reading: true, needs: this.#number === undefined ? [] : [this.#number] }
  }

  changed(): void {
    this.#changeCount++
    this.#changes.wake()
    this.#onChange?.()
  }

  heard(record: VersionRecord): void {
    if (record.number !== this.#wanted) return
    this.#record = record
    this.changed()
  }

  /** Call it once this has joined the mesh. Its error is `retryable` if the version may yet appear. */
  async run(mesh: ChannelMesh, { signal, waitMs, isFollower = false }: SearchOptions): Promise<VersionRecord> {
    const deadline = performance.now() + waitMs
    let [mostAnswers, settlesAt] = [0, deadline]
    for (;;) {
      this.#ask(mesh)
      const [now, { standings }] = [performance.now(), mesh]
      const answers = standings.length - (isFollower ? 1 : 0)
      if (answers > mostAnswers) [mostAnswers, settlesAt] = [answers, Math.min(now + SETTLE_MS, deadline)]
      const isSettled = now >= settlesAt
      const number = this.#number ?? 0
      const isHeld = standings.some(({ holds }) => holds.includes(number))
      const isKnown = this.#wanted !== undefined || isSettled || standings.some(({ publishing }) => publishing)
      if (this.#record !== undefined && isHeld && isKnown) {
        this.isSeeking = false
        return this.#record
      }
      const isComing = isHeld || standings.some(({ keeps }) => keeps.includes(number))
      if (now >= deadline && isComing) {
        const problem = `a peer keeps version ${number} of the channel, but has not served it within ${spelledDuration(waitMs)}`
        throw new TensorSwapError('TIMEOUT', `${problem}; it may still be checking its files, so try again`)
      }
      if (now >= deadline && answers === 0) {
        const here = isFollower ? `version ${number} is not in the folder (${this.#listed(mesh)}), and ` : ''
        throw mesh.peerErrors.explain(
          `${here}no peer of the channel has answered within ${spelledDuration(waitMs)}`,
          'UNREACHABLE',
        )
      }
      if (isSettled && answers > 0 && !isComing) throw this.#missing(mesh)
      const seen = this.#changeCount
      await this.#changes.until(() => this.#changeCount > seen, signal, (isSettled ? deadline : settlesAt) - now)
    }
  }

  #ask(mesh: ChannelMesh): void {
    const { latest } = mesh
    if (latest !== undefined && (this.#wanted ?? latest.number) === latest.number) this.#record = latest
    if (this.#wanted === undefined && this.#number !== latest?.number) {
      this.#number = latest?.number
      mesh.sendStanding()
    }
    const number = this.#number
    if (number === undefined) return
    const isHeld = mesh.standings.some(({ holds }) => holds.includes(number))
    // A follower that is asked hashes its copy, which is wasted if another peer serves the version already.
    const isOfUse = (standing: ChannelStanding | undefined): boolean =>
      !!(isHeld ? this.#record === undefined && standing?.holds.includes(number) : standing?.keeps.includes(number))
    for (const each of [...mesh.participants, ...mesh.sessions]) {
      if (this.#asked.has(each) || !isOfUse('state' in each ? each.state.standing : each.standing)) continue
      this.#asked.add(each)
      if ('state' in each) mesh.ask(each, number)
      else this.#record = each.asked?.(number) ?? this.#record
    }
  }

  #listed({ standings }: ChannelMesh): string {
    const numbers = spelledNumbers(standings.flatMap(({ holds, keeps }) => [...holds, ...keeps]))
    return numbers === '' ? 'no version is kept' : `the versions that are kept: ${numbers}`
  }

  #missing(mesh: ChannelMesh): TensorSwapError {
    const [number, newest, listed] = [this.#number, mesh.latest?.number ?? 0, this.#listed(mesh)]
    const version = number === undefined ? 'a version' : `version ${number}`
    if (!mesh.standings.some(({ publishing }) => publishing)) {
      const problem = `the channel's publisher is out of reach, and no follower in reach has ${version}`
      return new TensorSwapError(
        'UNREACHABLE',
        `${problem}${number === newest ? ', which is the newest' : ''}; ${listed}`,
      )
    }
    if (number === undefined)
      return new TensorSwapError('NOT_FOUND', 'the channel has no version yet', { retryable: true })
    const isFuture = number > newest
    const problem = `${version} of the channel ${isFuture ? 'has not been published yet' : 'is no longer kept'}`
    return new TensorSwapError('NOT_FOUND', `${problem}; ${listed}`, { retryable: isFuture })
  }
}
