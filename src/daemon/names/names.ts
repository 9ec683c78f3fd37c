// A daemon's part in what `hf://` names mean: its commands, the names that `add --as` gives, and their list in `status`.
import { setTimeout as sleep } from 'node:timers/promises'
import { asTensorSwapError, TensorSwapError } from '../../errors.js'
import type { Backend } from '../../peer/backend/backend.js'
import { type CatalogEntry, entryJson, newestAnswer } from '../../peer/backend/catalog.js'
import { isOriginName, isS3Name, parseOriginName } from '../../peer/backend/inputs.js'
import type { Pin } from '../../peer/backend/records.js'
import { RetriedTask } from '../../store/retried-task.js'
import type { Job } from '../job.js'
import type { JobList } from '../job-list.js'
import type { Log } from '../log.js'
import type { ModelStatus, NameStatus, Removed, Repointed, Status } from '../messages.js'
import { takes } from '../orders.js'
import { type Branch, parseBranch, spelledBranch } from './branch-name.js'
import { commitOf, listFiles } from './given-entry.js'
import { pin, pinWarnings, unpin } from './pinning.js'

/** `status` asks the team about so many names at most, waits this long for it, and reuses an answer for a while. */
const ASKING = { names: 64, waitMs: 1000, reuseMs: 10_000 }

function hasEntryFor({ record: { entries = [] } }: Job, { repo, commit }: Pick<Pin, 'repo' | 'commit'>): boolean {
  return entries.some((text) => {
    const entry: CatalogEntry = JSON.parse(entryJson(text))
    return entry.commit === commit && entry.repo.toLowerCase() === repo
  })
}

export class DaemonNames {
  readonly #peer: Backend
  readonly #jobs: JobList
  readonly #log: Log
  readonly #signal: AbortSignal
  /** The names whose models have been removed, while the disk has no room to record that. */
  readonly #toWithdraw = new Set<Pin>()
  readonly #withdrawing: RetriedTask
  #asked = { version: -1, at: 0, commits: new Map<string, Promise<string | undefined>>() }

  /** `signal` aborts when the daemon stops. */
  constructor(peer: Backend, jobs: JobList, log: Log, signal: AbortSignal) {
    this.#peer = peer
    this.#jobs = jobs
    this.#log = log
    this.#signal = signal
    this.#withdrawing = new RetriedTask(
      async () => {
        for (const name of this.#toWithdraw) await peer.pins.withdraw(name).then(() => this.#toWithdraw.delete(name))
      },
      ({ code, message }) => log('warning', `${message}; it is tried again later`, { code }),
    )
    signal.addEventListener('abort', () => void this.#withdrawing.stop())
  }

  /** Reads the team's records from the daemon's folder. From then on it logs each change of a name, whoever has made it. */
  open(folder: string): Promise<void> {
    this.#peer.records.events.on('change', ({ kind, key, value, signer }) => {
      if (kind !== 'pin' && kind !== 'name') return
      const commit = (value as { commit?: unknown } | undefined)?.commit
      const event = `${value === undefined ? 'un' : ''}${kind === 'pin' ? 'pinned' : 'named'}`
      this.#log('info', event, { name: `hf://${key}`, commit, signer })
    })
    return this.#peer.records.open(folder)
  }

  pin(name: string, commit: string): Promise<Repointed> {
    return pin(this.#peer, name, commit)
  }

  unpin(name: string): Promise<Repointed> {
    return unpin(this.#peer, name)
  }

  /** Runs a removal, and warns of each pinned commit of which it has taken files. */
  async warnOfPins(remove: () => Promise<Removed>): Promise<Removed> {
    const { repos, pins } = this.#peer
    const before = repos.listed
    const removed = await remove()
    const left = new Set(repos.listed.map(({ root }) => root))
    const gone = before.filter(({ root }) => !left.has(root))
    const isGone = ({ kind, repo, commit }: Pin): boolean =>
      kind === 'pin' && gone.some((entry) => entry.commit === commit && entry.repo.toLowerCase() === repo)
    return { ...removed, warnings: pinWarnings(pins.list().filter(isGone)) }
  }

  /** Tells what `add --as` has called an entry. A version that the name no longer means goes by its repo and commit. */
  namer(): (entry: CatalogEntry) => string | undefined {
    const { pins } = this.#peer
    const { names } = pins
    return ({ repo, commit }) => {
      const ofRepo = names.filter((name) => name.repo === repo.toLowerCase())
      const given = ofRepo.find((name) => name.commit === commit)
      if (given !== undefined) return spelledBranch({ repo, branch: given.branch })
      return ofRepo.length > 0 && pins.givenCommits(repo).includes(commit) ? `hf://${repo}@${commit}` : undefined
    }
  }

  /** Gives a job that is held a name. The entry is listed and stored first, so that the name never leads nowhere. */
  async give(job: Job, text: string): Promise<Repointed> {
    const { repos, pins, records } = this.#peer
    const { repo, branch } = parseBranch(text)
    const name = spelledBranch({ repo, branch })
    if (!takes(job.record))
      throw new TensorSwapError('BAD_ARGUMENT', `the daemon holds only part of the model, so it is not named ${name}`)
    const entry = await this.#entryFor(job, repo)
    const { commit } = entry
    // This brings the team's newest records, above which the name must be numbered.
    await repos.lookUp(repo, branch)
    job.adopt(await repos.sign(entry))
    await Promise.all([job.list(), this.#jobs.store()])
    if (!this.#jobs.has(job)) throw new TensorSwapError('CLOSED', `the model was removed before it was named ${name}`)
    const confirmed = await records.confirm(await pins.give(repo, branch, commit))
    const pinned = pins.get('pin', repo, branch) ?? commit
    const warnings = pinned === commit ? [] : [`${name} is pinned, and means ${pinned} until: tensorswap unpin ${name}`]
    return { name, commit, ...confirmed, warnings }
  }

  /** The jobs of the commits that a given name has meant, without those that another of this daemon's names means now. */
  jobsOf(model: string): Job[] {
    if (!isOriginName(model)) return []
    const { pins } = this.#peer
    const { repo: spelled, revision } = parseOriginName(model)
    const repo = spelled.toLowerCase()
    if (pins.givenCommits(repo).includes(revision))
      return this.#jobs.all.filter((job) => hasEntryFor(job, { repo, commit: revision }))
    const others = pins.names.filter((name) => pins.isGiver(name) && (name.repo !== repo || name.branch !== revision))
    const commits = pins.historyOf(repo, revision)
    const named = this.#jobs.all.filter((job) => commits.some((commit) => hasEntryFor(job, { repo, commit })))
    return named.filter((job) => !others.some((name) => hasEntryFor(job, name)))
  }

  /**
   * Takes back the names that this daemon gave to the jobs that `rm` is removing, and the name that `rm` was given.
   * With `force` and no jobs, that may be one that another member gave. Resolves to whether there was any.
   */
  async takeBack(model: string, jobs: Job[], force: boolean): Promise<boolean> {
    const { pins } = this.#peer
    const asked = isOriginName(model) ? parseOriginName(model) : undefined
    const isAsked = ({ repo, branch }: Pin): boolean => repo === asked?.repo.toLowerCase() && branch === asked.revision
    const foreign = force && jobs.length === 0 ? pins.names.filter(isAsked) : []
    for (const { repo, branch } of foreign) await pins.removeName(repo, branch)
    const isLeft = (name: Pin): boolean => this.#jobs.all.some((job) => !jobs.includes(job) && hasEntryFor(job, name))
    const isOrphaned = (name: Pin): boolean => jobs.some((job) => hasEntryFor(job, name)) && !isLeft(name)
    const own = pins.names.filter((name) => pins.isGiver(name) && (isAsked(name) || isOrphaned(name)))
    for (const name of own) this.#toWithdraw.add(name)
    if (own.length > 0) await this.#withdrawing.run()
    return foreign.length + own.length > 0
  }

  /** Adds each model's commit, and what each name means. */
  async addTo(status: Status): Promise<Status & { names: NameStatus[] }> {
    const nameOf = this.namer()
    const models = status.models.map((model) => {
      const entry = this.#entryOf(model)
      return { ...model, name: model.name ?? (entry && nameOf(entry)), commit: entry?.commit }
    })
    return { ...status, models, names: await this.#meanings() }
  }

  #entryOf({ root, name }: ModelStatus): CatalogEntry | undefined {
    if (name !== undefined && isS3Name(name)) return undefined
    const { repo, revision = 'main' } = name === undefined ? {} : parseOriginName(name)
    const isOfRepo = (entry: CatalogEntry): boolean =>
      repo === undefined ? !isS3Name(entry.repo) : entry.repo.toLowerCase() === repo.toLowerCase()
    const entries = this.#peer.repos.listed.filter((entry) => entry.root === root && isOfRepo(entry))
    return newestAnswer(entries, revision) ?? entries.at(-1)
  }

  /** The team's pins and given names, and each branch of which this daemon holds some commit. */
  async #meanings(): Promise<NameStatus[]> {
    const { repos, pins } = this.#peer
    const own = new Map<string, Branch>()
    const listed = repos.listed.filter(({ repo }) => !isS3Name(repo))
    for (const { repo, refs } of listed)
      for (const branch of refs) own.set(spelledBranch({ repo: repo.toLowerCase(), branch }), { repo, branch })
    const done = new AbortController()
    const late = sleep(ASKING.waitMs, undefined, { signal: done.signal }).catch(() => undefined)
    const ofHub = [...own].map(async ([name, { repo, branch }], index): Promise<[string, NameStatus]> => {
      const ofRepo = listed.filter((entry) => entry.repo.toLowerCase() === repo.toLowerCase())
      const ofTeam = index < ASKING.names ? await Promise.race([this.#askTeam({ repo, branch }), late]) : undefined
      const commit = ofTeam ?? newestAnswer(ofRepo, branch)?.commit ?? ''
      return [name, { name: spelledBranch({ repo, branch }), commit, source: 'hub' }]
    })
    const names = new Map(await Promise.all(ofHub).finally(() => done.abort()))
    for (const each of pins.list()) {
      const name = names.get(spelledBranch(each))?.name ?? spelledBranch(each)
      names.set(spelledBranch(each), { name, commit: each.commit, source: each.kind === 'pin' ? 'pin' : 'add' })
    }
    return [...names].sort(([a], [b]) => (a < b ? -1 : 1)).map(([, status]) => status)
  }

  #askTeam(name: Branch): Promise<string | undefined> {
    const { repos } = this.#peer
    if (this.#asked.version !== repos.version || performance.now() - this.#asked.at > ASKING.reuseMs)
      this.#asked = { version: repos.version, at: performance.now(), commits: new Map() }
    const { commits } = this.#asked
    const key = spelledBranch(name)
    const asking =
      commits.get(key) ??
      repos.lookUp(name.repo, name.branch).then(
        ({ entries, ofAbsent }) => (ofAbsent ?? entries.at(0))?.commit,
        (error) => void this.#log('warning', asTensorSwapError(error).message),
      )
    commits.set(key, asking)
    return asking
  }

  /** The files are hashed only if this root has not been given a name before. */
  async #entryFor(job: Job, repo: string): Promise<CatalogEntry> {
    const { root = '' } = job.record
    const known = this.#peer.repos.listed.find((each) => each.root === root && each.commit === commitOf(each.files))
    if (known?.repo === repo) return known
    const options = {
      peer: this.#peer,
      signal: this.#signal,
      onProgress: (progress: Job['progress']): void => {
        job.progress = progress
      },
    }
    const files = known?.files ?? (await listFiles((await job.read()).model, options))
    // Only the record says which branch leads here, so no holder of a copy can bring the name back.
    return { repo, commit: commitOf(files), refs: [], resolvedAt: Date.now(), root, files }
  }
}
