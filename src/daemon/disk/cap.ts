// `--max-disk`. Whatever writes a download reserves its room here first, and the least recently used pulls make way.
import { join } from 'node:path'
import { setTimeout as sleep } from 'node:timers/promises'
import { asTensorSwapError, spelledSize, TensorSwapError, throwIfAborted } from '../../errors.js'
import type { DiskNeed } from '../../store/home/disk-need.js'
import type { Home } from '../../store/home/home.js'
import { RetriedTask } from '../../store/retried-task.js'
import type { Log } from '../log.js'
import type { DiskUsage } from '../messages.js'
import { type Evictable, Evictables } from './evictables.js'
import { isWithin, measure, RealPaths, sumOf } from './measure.js'
import { bytesOf, type Reservation, reservationFor, whenWritten } from './reservation.js'
import { type Holder, type Stay, Survey, type SurveyedPull } from './survey.js'

/** How long a download waits for the readers of what would have to be evicted. */
const MAX_ROOM_WAIT_MS = 30_000
const LOOK_AGAIN_MS = 250
/** For this long, downloads that plainly fit are let in without measuring again. */
const MEASURE_LASTS_MS = 2000
/** Measuring takes time for every file, so a slow measurement lasts this many times as long as it took. */
const MEASURE_LASTS_TIMES = 10
/** Lists and other records are written without a reservation, so this much of the cap, or 2%, is left for them. */
const RECORDS_BYTES = 2 ** 20

export interface DiskCapOptions {
  capBytes: number | undefined
  /** The daemon's folder. */
  folder: string
  home: Home
  log: Log
  /** What counts and is never evicted, whether or not it lies in the daemon's folder. */
  holders(): Holder[]
  whyKept(pull: Evictable): 'held' | 'pinned' | undefined
  waitMs?: number
}

/** The refusal of a model that would not fit even on its own, so that removing others is of no use. */
export class LargerThanCap extends TensorSwapError {}

export class DiskCap {
  readonly pulls: Evictables
  readonly #options: DiskCapOptions
  readonly #reservations = new Set<Reservation>()
  readonly #counts = { evictions: 0, evictedBytes: 0, refusals: 0 }
  readonly #started = Promise.withResolvers<void>()
  /** Decisions are made one after another, and none before `start`. */
  #turn: Promise<unknown> = this.#started.promise
  /** The last measurement, with all that has been reserved since. */
  #ceiling = { bytes: 0, until: Number.NEGATIVE_INFINITY }
  /** What could not go at the start may go later, when it has been checked, read or unpinned. */
  readonly #trimming = new RetriedTask(
    () => this.#inTurn(() => this.#trim()),
    (error) => this.#warn(error),
  )
  #wasOver = false
  #measuredInMs = 0

  constructor(options: DiskCapOptions) {
    this.#options = options
    this.pulls = new Evictables(options.folder, options.log)
  }

  /** The most that downloads may bring the files to. */
  get #limitBytes(): number {
    const { capBytes = Number.POSITIVE_INFINITY } = this.#options
    return capBytes - Math.min(RECORDS_BYTES, Math.floor(capBytes / 50))
  }

  /** Call it once the stored pulls have been registered. */
  async start(): Promise<void> {
    await this.pulls.start()
    const trimmed = this.#trimming.run()
    this.#started.resolve()
    await trimmed
  }

  async stop(): Promise<void> {
    this.#started.resolve()
    await Promise.all([this.#trimming.stop(), this.#turn])
    await this.pulls.stop()
  }

  /** Makes room for the files, wherever they lie, and keeps it until the result is called. */
  async reserve(need: DiskNeed): Promise<() => void> {
    const { capBytes, waitMs = MAX_ROOM_WAIT_MS } = this.#options
    if (need.id !== undefined) this.pulls.touch(need.id)
    if (capBytes === undefined || need.files.length === 0) return () => {}
    const wanted = await reservationFor(need)
    const deadline = performance.now() + (need.mayWait === false ? 0 : waitMs)
    while (!(await this.#inTurn(() => this.#admit(wanted, performance.now() >= deadline))))
      await sleep(LOOK_AGAIN_MS, undefined, { signal: need.signal }).catch(() => {})
    return () => void this.#reservations.delete(wanted)
  }

  /** Throws what `reserve` would if the files could not fit even after every eviction. It evicts and keeps nothing. */
  async checkFit(need: DiskNeed): Promise<void> {
    if (this.#options.capBytes === undefined) return
    const wanted = await reservationFor(need)
    await this.#inTurn(async () => {
      const survey = this.#plainlyFits(wanted) ? undefined : await this.#survey(wanted)
      if (survey && !this.#couldFit(survey)) throw this.#refusal(wanted, survey, false)
    })
  }

  /** `reserve` for any download of the daemon's peer. One into a folder that does not count is let through. */
  async reserveIfCounted(need: DiskNeed): Promise<() => void> {
    if (this.#options.capBytes === undefined || need.files.length === 0) return () => {}
    const real = new RealPaths()
    const [path, counted] = [await real.ofFile(need.files[0].path), await this.#countedPaths(real)]
    return counted.some((folder) => isWithin(path, folder)) ? this.reserve(need) : () => {}
  }

  async usage(): Promise<DiskUsage> {
    const { usedBytes, evictableBytes } = await this.#survey()
    return { usedBytes, evictableBytes, capBytes: this.#options.capBytes, ...this.#counts }
  }

  /** Runs `remove`, and gives the size of those of the files that have gone. Their cached hashes go too. */
  async deleting(paths: string[], remove: () => Promise<unknown>): Promise<number> {
    const before = await measure(await new RealPaths().ofFiles(paths))
    await remove()
    const after = await measure([...before.keys()])
    const gone = [...before.keys()].filter((path) => !after.has(path))
    await this.#options.home.forgetFiles(gone).catch((error) => this.#warn(error))
    return sumOf(before, gone)
  }

  /** Evicts until the files are within the cap, as they may not be after it was lowered. Resolves to whether they are. */
  async #trim(): Promise<boolean> {
    const { capBytes, log } = this.#options
    if (capBytes === undefined) return true
    const { usedBytes } = await this.#survey()
    if (usedBytes <= capBytes) return true
    const isFirst = !this.#wasOver
    this.#wasOver = true
    const over = `${spelledSize(usedBytes)}, which is over --max-disk ${spelledSize(capBytes)}`
    if (isFirst) log('warning', `the daemon's files take ${over}, so it evicts what it may`, { usedBytes, capBytes })
    const survey = await this.#evictFor(undefined, () => true)
    if (survey.usedBytes <= capBytes) return true
    const still = `the daemon's files still take ${spelledSize(survey.usedBytes)}, so it downloads nothing more`
    if (isFirst) log('warning', `${still}: ${survey.describeHolders()}`, { code: 'OVER_DISK_CAP' })
    return false
  }

  #inTurn<Result>(decide: () => Promise<Result>): Promise<Result> {
    const decided = this.#turn.then(decide)
    this.#turn = Promise.allSettled([decided])
    return decided
  }

  #countedPaths(real: RealPaths): Promise<string[]> {
    const { folder, home, holders } = this.#options
    // The folder of models may be a link to another disk.
    const folders = [folder, join(folder, 'models'), join(folder, 'hub'), join(home.path, 'hashes')]
    return Promise.all([...folders, ...holders().flatMap(({ paths }) => paths)].map((path) => real.ofFolder(path)))
  }

  #whyStays(pull: Evictable, wanted: Reservation | undefined): Stay | undefined {
    if (pull.id === wanted?.id) return 'the same model'
    const isWritten = [...this.#reservations].some(({ id }) => id === pull.id)
    return this.#options.whyKept(pull) ?? (isWritten || this.pulls.isInUse(pull) ? 'in use' : undefined)
  }

  /** What the disk would be like with `wanted` too. */
  async #survey(wanted?: Reservation, failed = new Set<string>()): Promise<Survey> {
    // A file that is renamed meanwhile may be missed, so a reservation that ends meanwhile still counts.
    const reservations = [...this.#reservations, ...(wanted ? [wanted] : [])]
    const [real, startedAt] = [new RealPaths(), performance.now()]
    const pulled = await real.ofFiles(this.pulls.paths)
    const sizes = whenWritten(await measure([...(await this.#countedPaths(real)), ...pulled]), reservations)
    this.#measuredInMs = performance.now() - startedAt
    const surveyed = async (pull: Evictable): Promise<SurveyedPull> => {
      const { id, name } = pull
      const coming = reservations.flatMap((each) => (each.id === id && each !== wanted ? each.files : []))
      const paths = new Set([...(await real.ofFiles(pull.paths())), ...coming.map(({ path }) => path)])
      const stays = failed.has(id) ? 'cannot be deleted' : this.#whyStays(pull, wanted)
      return { id, name, paths: [...paths].filter((path) => sizes.has(path)), stays }
    }
    const pulls = await Promise.all(this.pulls.all.map(surveyed))
    const resolved = async ({ name, paths }: Holder): Promise<Holder> => ({
      name,
      paths: await Promise.all(paths.map((path) => real.ofFolder(path))),
    })
    return new Survey(sizes, pulls, await Promise.all(this.#options.holders().map(resolved)))
  }

  #plainlyFits(wanted: Reservation): boolean {
    const { bytes, until } = this.#ceiling
    return performance.now() < until && bytes + bytesOf(wanted) + wanted.extraBytes <= this.#limitBytes
  }

  #couldFit({ usedBytes, evictableBytes }: Survey): boolean {
    return usedBytes - evictableBytes <= this.#limitBytes
  }

  /** Resolves to false if it has to wait for readers. */
  async #admit(wanted: Reservation, isLastTry: boolean): Promise<boolean> {
    throwIfAborted(wanted.signal)
    const reserved = whenWritten(new Map(), this.#reservations)
    if (this.#plainlyFits(wanted) || wanted.files.every(({ path, bytes }) => bytes <= (reserved.get(path) ?? -1))) {
      this.#ceiling.bytes += bytesOf(wanted) + wanted.extraBytes
    } else {
      const mayEvict = wanted.mayEvict !== false
      const isEnough = ({ usedBytes, idleBytes }: Survey): boolean => usedBytes - idleBytes <= this.#limitBytes
      const survey = await this.#evictFor(wanted, (each) => mayEvict && isEnough(each))
      if (survey.usedBytes > this.#limitBytes) {
        if (!mayEvict) throw new TensorSwapError('OVER_DISK_CAP', `--max-disk has no free room for ${wanted.name}`)
        if (!this.#couldFit(survey)) throw this.#refusal(wanted, survey, false)
        if (isLastTry) throw this.#refusal(wanted, survey, true)
        return false
      }
      const lastsMs = Math.max(MEASURE_LASTS_MS, MEASURE_LASTS_TIMES * this.#measuredInMs)
      this.#ceiling = { bytes: survey.usedBytes, until: performance.now() + lastsMs }
    }
    this.#reservations.add(wanted)
    return true
  }

  /** Evicts while there is too little room and that `isWorthIt`, and gives the last survey. */
  async #evictFor(wanted: Reservation | undefined, isWorthIt: (survey: Survey) => boolean): Promise<Survey> {
    const failed = new Set<string>()
    for (;;) {
      const survey = await this.#survey(wanted, failed)
      const victims = isWorthIt(survey) ? survey.victimsFor(survey.usedBytes - this.#limitBytes) : []
      if (victims.length === 0) return survey
      for (const victim of victims) {
        const isEvicted = await this.#evict(victim, wanted).catch((error) => {
          failed.add(victim.id)
          this.#warn(error)
        })
        if (!isEvicted) break
      }
    }
  }

  /** Resolves to false if the pull has come into use since it was chosen. */
  async #evict({ id, paths }: SurveyedPull, wanted: Reservation | undefined): Promise<boolean> {
    const pull = this.pulls.get(id)
    let isEvicted = false
    const bytes = await this.deleting(paths, async () => {
      if (pull === undefined || this.pulls.get(id) !== pull || this.#whyStays(pull, wanted) !== undefined) return
      await pull.evict()
      this.pulls.unregister(pull)
      isEvicted = true
    })
    if (!isEvicted) return false
    this.#counts.evictions++
    this.#counts.evictedBytes += bytes
    this.#options.log('info', 'evicted', { name: pull?.name, bytes, for: wanted?.name })
    return true
  }

  #refusal(wanted: Reservation, survey: Survey, retryable: boolean): TensorSwapError {
    this.#counts.refusals++
    const needs = `${wanted.name} needs ${spelledSize(bytesOf(wanted))}, and --max-disk is ${spelledSize(this.#options.capBytes ?? 0)}`
    if (bytesOf(wanted) + wanted.extraBytes > this.#limitBytes) {
      const records = bytesOf(wanted) > (this.#options.capBytes ?? 0) ? '' : ', with a little of that kept for records'
      return new LargerThanCap('OVER_DISK_CAP', `${needs}${records}; raise it, or pick fewer files`)
    }
    const holders = survey.describeHolders(wanted.files.map(({ path }) => path))
    const advice = retryable ? 'try again when its readers have finished' : 'rm a model, or raise --max-disk'
    return new TensorSwapError('OVER_DISK_CAP', `${needs}, of which this must stay: ${holders}; ${advice}`, {
      retryable,
    })
  }

  #warn(thrown: unknown): void {
    const { code, message } = asTensorSwapError(thrown)
    this.#options.log('warning', message, { code })
  }
}
