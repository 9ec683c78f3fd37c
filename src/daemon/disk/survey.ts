// Works out from one measurement what could be evicted, and what holds the rest of the space. It does no I/O.
import { spelledSize } from '../../errors.js'
import { isWithin, type Sizes, sumOf } from './measure.js'

const MAX_HOLDERS_NAMED = 6

/** Why a pull must stay. One that is `in use` may go once its readers have finished. */
export type Stay = 'held' | 'pinned' | 'in use' | 'the same model' | 'cannot be deleted'

export interface SurveyedPull {
  id: string
  name: string
  /** The real paths of its files. Another pull may have some of them too. */
  paths: string[]
  stays: Stay | undefined
}

/** Something that is never evicted. Its real paths may be folders. */
export interface Holder {
  name: string
  paths: string[]
}

export class Survey {
  readonly usedBytes: number
  readonly #sizes: Sizes
  /** The least recently used comes first. */
  readonly #pulls: SurveyedPull[]
  readonly #holders: Holder[]

  constructor(sizes: Sizes, pulls: SurveyedPull[], holders: Holder[]) {
    this.usedBytes = sumOf(sizes)
    this.#sizes = sizes
    // A blob that an add has too outlasts the pull.
    const held = new Set(holders.flatMap(({ paths }) => paths))
    this.#pulls = pulls.map((pull) => ({ ...pull, paths: pull.paths.filter((path) => !held.has(path)) }))
    this.#holders = holders
  }

  /** What eviction could free once all readers have finished. */
  get evictableBytes(): number {
    return this.#freedBy(({ stays }) => stays === undefined || stays === 'in use')
  }

  /** What it could free now. */
  get idleBytes(): number {
    return this.#freedBy(({ stays }) => stays === undefined)
  }

  /** The least recently used pulls that together free so much, or all that could go if they free less. */
  victimsFor(bytes: number): SurveyedPull[] {
    const users = new Map<string, number>()
    for (const path of this.#pulls.flatMap(({ paths }) => paths)) users.set(path, (users.get(path) ?? 0) + 1)
    const freed = new Set<string>()
    const victims: SurveyedPull[] = []
    let freedBytes = 0
    for (const pull of this.#pulls.filter(({ stays }) => stays === undefined)) {
      if (freedBytes >= bytes) break
      victims.push(pull)
      for (const path of pull.paths) users.set(path, (users.get(path) as number) - 1)
      const its = pull.paths.filter((path) => users.get(path) === 0)
      for (const path of its) freed.add(path)
      freedBytes += sumOf(this.#sizes, its)
    }
    // A pull whose files all stay, as the user's or another commit's, would be lost for nothing.
    return victims.filter(({ paths }) => paths.some((path) => freed.has(path)))
  }

  /** Names the largest of what cannot be evicted now, each with its size. The files that are `wanted` are left out. */
  describeHolders(wanted: string[] = []): string {
    const left = new Map(this.#sizes)
    for (const path of wanted) left.delete(path)
    const take = (paths: string[]): number => {
      const bytes = sumOf(left, paths)
      for (const path of paths) left.delete(path)
      return bytes
    }
    const within = (folders: string[]): string[] =>
      [...left.keys()].filter((path) => folders.some((folder) => isWithin(path, folder)))
    const staying = this.#pulls.filter(({ stays }) => stays !== undefined)
    const shares = [
      ...staying.map(({ name, stays, paths }) => ({ name: `${name} (${stays})`, bytes: take(paths) })),
      ...this.#holders.map(({ name, paths }) => ({ name, bytes: take(within(paths)) })),
    ]
    for (const { paths } of this.#pulls) take(paths)
    const named = shares.filter(({ bytes }) => bytes > 0).sort((a, b) => b.bytes - a.bytes)
    const restBytes = named.splice(MAX_HOLDERS_NAMED).reduce((sum, { bytes }) => sum + bytes, sumOf(left))
    return [...named, { name: 'other files', bytes: restBytes }]
      .map(({ name, bytes }) => `${spelledSize(bytes)} for ${name}`)
      .join(', ')
  }

  #freedBy(goes: (pull: SurveyedPull) => boolean): number {
    const freed = new Set(this.#pulls.filter(goes).flatMap(({ paths }) => paths))
    for (const pull of this.#pulls) if (!goes(pull)) for (const path of pull.paths) freed.delete(path)
    return sumOf(this.#sizes, freed)
  }
}
