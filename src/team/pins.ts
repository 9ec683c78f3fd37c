// The team records that say which commit a branch means: pins, the names that `add --as` gives, and moves at the Hub.
import { isHex, type LookUp, repoKey } from './catalog-entry.js'
import type { TeamRecords } from './records.js'
import { hasValidTimes, newestFirst, type Resolution } from './resolution.js'
import { oldestFirst, type TeamRecord } from './team-record.js'
import type { SignedEntry } from './wire.js'

/** The commits that a given name meant before. They are known to be the team's own, and can be pinned. */
const MAX_EARLIER_COMMITS = 64
const MAX_GIVERS = 32
/** A move matters only while the answer that it replaces would count as recent, so old ones may go. */
const MAX_MOVES = 512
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
  /** The peer ids of the daemons that have given the name to this commit. */
  givers?: string[]
}

/** A repo's name has no `@`. */
function keyOf(repo: string, branch: string): string {
  return `${repoKey(repo)}@${branch}`
}

function isOfPins({ kind }: TeamRecord): boolean {
  return kind === 'pin' || kind === 'name' || kind === 'moved'
}

/** The commit that the record gives, and then those that it gave before. A removal has none, nor has a malformed record. */
function commitsOf(record: TeamRecord | undefined): string[] {
  const { commit, earlier } = (record?.value ?? {}) as Partial<Meaning>
  return isHex(commit, 40) ? [commit, ...(Array.isArray(earlier) ? earlier : []).filter((each) => isHex(each, 40))] : []
}

function giversOf(record: TeamRecord | undefined): string[] {
  const { givers } = (record?.value ?? {}) as Partial<Meaning>
  return Array.isArray(givers) ? givers.filter((id) => typeof id === 'string') : []
}

export class Pins {
  readonly #records: TeamRecords
  readonly #ownId: string

  constructor(records: TeamRecords, ownId: string) {
    this.#records = records
    this.#ownId = ownId
  }

  /** The names that `add --as` has given, pinned or not. */
  get names(): Pin[] {
    return this.#ofKind('name')
  }

  /** One for each branch, of one repo or of all. A pin hides the given name that it overrides. */
  list(repo?: string): Pin[] {
    const byKey = new Map([...this.names, ...this.#ofKind('pin')].map((pin) => [keyOf(pin.repo, pin.branch), pin]))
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

  /** The commit that a given name means, and then those that it meant before. */
  historyOf(repo: string, branch: string): string[] {
    return commitsOf(this.#records.get('name', keyOf(repo, branch)))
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

  /** The Hub's answer by which the branch was last seen to move. It outlasts the entries of that commit. */
  lastMove(repo: string, branch: string): Resolution | undefined {
    const move = this.#records.get('moved', keyOf(repo, branch))?.value as Resolution | undefined
    return isHex(move?.commit, 40) && hasValidTimes(move) ? move : undefined
  }

  /** Whether the Hub has since been seen to give another commit for the branch. */
  hasMovedFrom(answer: Resolution, repo: string, branch: string): boolean {
    const move = this.lastMove(repo, branch)
    return move !== undefined && move.commit !== answer.commit && newestFirst(move, answer) < 0
  }

  /** Records a new answer of the Hub's, if it replaces the last move or one of the `known` answers. */
  async noteAnswer(answer: Resolution, known: Resolution[], repo: string, branch: string): Promise<void> {
    const { commit, resolvedAt, order } = answer
    const move = this.lastMove(repo, branch)
    const isReplaced = (each: Resolution): boolean => each.commit !== commit && newestFirst(answer, each) < 0
    const isNews = (each: Resolution): boolean => isReplaced(each) && !this.hasMovedFrom(each, repo, branch)
    if (![...known, ...(move ? [move] : [])].some(isNews)) return
    await this.#records.put('moved', keyOf(repo, branch), { commit, resolvedAt, order })
    for (const { key } of this.#records.list('moved').slice(0, -MAX_MOVES)) await this.#records.remove('moved', key)
  }

  /** What goes with an answer about a revision: its own records, and then the repo's newest. */
  recordsOf(repo: string, revision: string): SignedEntry[] {
    const rank = ({ key }: TeamRecord): number => Number(key === keyOf(repo, revision))
    const sorted = this.#of(repo).sort((a, b) => rank(b.record) - rank(a.record) || oldestFirst(b, a))
    return sorted.slice(0, MAX_RECORDS_IN_ANSWER).map(({ signed }) => signed)
  }

  pin(repo: string, branch: string, commit: string): Promise<TeamRecord> {
    return this.#records.put('pin', keyOf(repo, branch), { commit })
  }

  unpin(repo: string, branch: string): Promise<TeamRecord> {
    return this.#records.remove('pin', keyOf(repo, branch))
  }

  /** Has the branch mean a commit that this daemon has made. */
  give(repo: string, branch: string, commit: string): Promise<TeamRecord> {
    const record = this.#records.get('name', keyOf(repo, branch))
    const before = commitsOf(record)
    const earlier = before.filter((each) => each !== commit).slice(0, MAX_EARLIER_COMMITS)
    const givers = [...new Set([this.#ownId, ...(before[0] === commit ? giversOf(record) : [])])].slice(0, MAX_GIVERS)
    return this.#records.put('name', keyOf(repo, branch), { commit, earlier, givers } satisfies Meaning)
  }

  /** Whether this daemon is one of those that have given the name to that commit. */
  isGiver({ repo, branch, commit }: Pin): boolean {
    const record = this.#records.get('name', keyOf(repo, branch))
    return commitsOf(record)[0] === commit && giversOf(record).includes(this.#ownId)
  }

  /** This daemon no longer stands for the name, which goes with the last that does. */
  async withdraw(name: Pin): Promise<void> {
    if (!this.isGiver(name)) return
    const key = keyOf(name.repo, name.branch)
    const record = this.#records.get('name', key)
    const [commit, ...earlier] = commitsOf(record)
    const givers = giversOf(record).filter((id) => id !== this.#ownId)
    await this.#records.put('name', key, givers.length > 0 ? { commit, earlier, givers } : undefined)
  }

  removeName(repo: string, branch: string): Promise<TeamRecord> {
    return this.#records.remove('name', keyOf(repo, branch))
  }

  #ofKind(kind: Pin['kind']): Pin[] {
    return this.#records.list(kind).flatMap((record) => {
      const [commit] = commitsOf(record)
      const [, repo, branch] = /^([^@]+)@(.+)$/.exec(record.key) ?? []
      return commit === undefined || repo === undefined ? [] : [{ kind, repo, branch, commit }]
    })
  }

  #of(repo: string): ReturnType<TeamRecords['select']> {
    const prefix = keyOf(repo, '')
    return this.#records.select((record) => isOfPins(record) && record.key.startsWith(prefix))
  }
}
