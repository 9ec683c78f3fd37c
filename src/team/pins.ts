// The two kinds of team record that say which commit a branch means: pins, and the names that `add --as` gives.
import { isHex, type LookUp, repoKey } from './catalog-entry.js'
import type { TeamRecords } from './records.js'
import { oldestFirst, type TeamRecord } from './team-record.js'
import type { SignedEntry } from './wire.js'

/** The commits that a given name meant before. They are known to be the team's own, and can be pinned. */
const MAX_EARLIER_COMMITS = 64
/** So many records of the largest size fit in an answer beside its entries. */
const MAX_RECORDS_IN_ANSWER = 96

export interface Pin {
  /** A `name` was given with `add --as`. */
  kind: 'pin' | 'name'
  /** In lower case. */
  repo: string
  branch: string
  commit: string
}

interface Meaning {
  commit: string
  earlier?: string[]
}

/** A repo's name has no `@`. */
function keyOf(repo: string, branch: string): string {
  return `${repoKey(repo)}@${branch}`
}

function isOfPins({ kind }: TeamRecord): boolean {
  return kind === 'pin' || kind === 'name'
}

/** The commit that the record gives, and then those that it gave before. A removal has none, nor has a malformed record. */
function commitsOf(record: TeamRecord | undefined): string[] {
  const { commit, earlier } = (record?.value ?? {}) as Partial<Meaning>
  return isHex(commit, 40) ? [commit, ...(Array.isArray(earlier) ? earlier : []).filter((each) => isHex(each, 40))] : []
}

export class Pins {
  readonly #records: TeamRecords

  constructor(records: TeamRecords) {
    this.#records = records
  }

  /** One for each branch, of one repo or of all. A pin hides the given name that it overrides. */
  list(repo?: string): Pin[] {
    const byKey = new Map<string, Pin>()
    for (const kind of ['name', 'pin'] as const)
      for (const record of this.#records.list(kind)) {
        const [commit] = commitsOf(record)
        const [, name, branch] = /^([^@]+)@(.+)$/.exec(record.key) ?? []
        if (commit !== undefined && name !== undefined) byKey.set(record.key, { kind, repo: name, branch, commit })
      }
    return [...byKey.values()].filter((pin) => repo === undefined || pin.repo === repoKey(repo))
  }

  /** Whether `pin` has some branch of the repo mean that commit. */
  isPinned(repo: string, commit: string): boolean {
    return this.#of(repo).some(({ record }) => record.kind === 'pin' && commitsOf(record)[0] === commit)
  }

  onChange(listener: () => void): void {
    this.#records.events.on('change', (record) => isOfPins(record) && listener())
  }

  get(kind: Pin['kind'], repo: string, branch: string): string | undefined {
    return commitsOf(this.#records.get(kind, keyOf(repo, branch))).at(0)
  }

  /** The commits of the repo that `add --as` has made. */
  givenCommits(repo: string): string[] {
    return this.#of(repo).flatMap(({ record }) => (record.kind === 'name' ? commitsOf(record) : []))
  }

  /** What the records that this peer has say of a revision. A look-up brings the team's first. */
  meaningOf(repo: string, revision: string): Pick<LookUp, 'pinned' | 'isTeamOnly'> {
    const isCommit = isHex(revision, 40)
    const pinned = isCommit ? undefined : (this.get('pin', repo, revision) ?? this.get('name', repo, revision))
    const isTeamOnly = (isCommit || pinned !== undefined) && this.givenCommits(repo).includes(pinned ?? revision)
    return { ...(pinned && { pinned }), ...(isTeamOnly && { isTeamOnly }) }
  }

  /** What goes with an answer about a revision: its own records, and then the repo's newest. */
  recordsOf(repo: string, revision: string): SignedEntry[] {
    const rank = ({ key }: TeamRecord): number => Number(key === keyOf(repo, revision))
    const sorted = this.#of(repo).sort((a, b) => rank(b.record) - rank(a.record) || oldestFirst(b, a))
    return sorted.slice(0, MAX_RECORDS_IN_ANSWER).map(({ signed }) => signed)
  }

  set({ kind, repo, branch, commit }: Pin): Promise<TeamRecord> {
    const key = keyOf(repo, branch)
    const before = kind === 'name' ? commitsOf(this.#records.get(kind, key)) : []
    const earlier = before.filter((each) => each !== commit).slice(0, MAX_EARLIER_COMMITS)
    const meaning: Meaning = earlier.length > 0 ? { commit, earlier } : { commit }
    return this.#records.put(kind, key, meaning)
  }

  remove(kind: Pin['kind'], repo: string, branch: string): Promise<TeamRecord> {
    return this.#records.remove(kind, keyOf(repo, branch))
  }

  #of(repo: string): ReturnType<TeamRecords['select']> {
    const prefix = keyOf(repo, '')
    return this.#records.select((record) => isOfPins(record) && record.key.startsWith(prefix))
  }
}
