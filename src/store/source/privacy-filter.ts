import type { Dirent } from 'node:fs'
import { realpath } from 'node:fs/promises'
import { join, relative, sep } from 'node:path'
import { TensorSwapError } from '../../errors.js'
import { isReadByLoaders, isStandardPickle } from '../../safetensors/file-roles.js'
import { groupBy } from '../../safetensors/variants.js'
import { type Filter, literalOf } from '../glob.js'
import { defaultHome } from '../home/home.js'
import { spelledPaths } from '../paths.js'
import { codeForLoaders } from './loader-code.js'
import { OWN_KEY, privateKindOf } from './private-files.js'
import { findSecrets, searchIfSmall } from './secret-search.js'
import type { SourceFile } from './source-file.js'

const IDENTITY = 'identity.json'
/** All that a home holds. It matters only where a model's own files lie beside them. */
const HOME_ENTRIES = new Set([IDENTITY, 'secrets', 'hashes', 'channels', 'follows', 'daemons'])

/** Keeps secrets out of one share, and remembers what it has left out. */
export class PrivacyFilter {
  readonly #root: string
  readonly #homes: (string | undefined)[]
  /** The paths that `include` spells out in full. That is how a user says that a file is to be shared all the same. */
  readonly #spelledOut: Set<string>
  readonly #leftOut: { name: string; why: string }[] = []
  readonly #partlySearched: string[] = []

  private constructor(root: string, homes: (string | undefined)[], { include = [] }: Filter) {
    this.#root = root
    this.#homes = homes
    this.#spelledOut = new Set(include.map(literalOf).filter((path) => path !== undefined))
  }

  static async of(root: string, home: string | undefined, filter: Filter): Promise<PrivacyFilter> {
    // A home that cannot be reached cannot be walked into either.
    const realHome = async (path?: string): Promise<string> => realpath(path ?? defaultHome())
    const homes = [realHome(home), realHome()].map((real) => real.catch(() => undefined))
    return new PrivacyFilter(root, await Promise.all(homes), filter)
  }

  /** Those of a folder's entries that are no part of a home: this peer's, or that of a peer with another `--home`. */
  async outsideHome(folder: string, prefix: string, entries: Dirent[]): Promise<Dirent[]> {
    const identity = entries.find((entry) => entry.name === IDENTITY && entry.isFile())
    const holdsIdentity = async (): Promise<boolean> =>
      (await searchIfSmall({ name: prefix + IDENTITY, path: join(folder, IDENTITY) })).secret === OWN_KEY
    if (!this.#homes.includes(folder) && !(identity !== undefined && (await holdsIdentity()))) return entries
    const own = prefix === '' ? entries.map(({ name }) => name).filter((name) => HOME_ENTRIES.has(name)) : [prefix]
    for (const name of own) this.note(name, "TensorSwap's home")
    return prefix === '' ? entries.filter(({ name }) => !HOME_ENTRIES.has(name)) : []
  }

  /** Whether an entry is left out for its name, or for the name of what it links to. A folder's `name` ends in a slash. */
  leavesOut({ name, path }: SourceFile): boolean {
    const names = [...name.split('/'), ...relative(this.#root, path).split(sep)]
    const why = names.map(privateKindOf).find((kind) => kind !== undefined)
    const isSpelledOut = (): boolean =>
      name.endsWith('/') ? [...this.#spelledOut].some((each) => each.startsWith(name)) : this.#spelledOut.has(name)
    if (why === undefined || isSpelledOut()) return false
    this.note(name, why)
    return true
  }

  /** Those of the files that hold no secret. `isAlwaysShared` names more that are shared whatever they hold. */
  async withoutSecrets(files: SourceFile[], isAlwaysShared: (file: SourceFile) => boolean): Promise<SourceFile[]> {
    const isSharedAnyway = (file: SourceFile): boolean => this.#spelledOut.has(file.name) || isAlwaysShared(file)
    const findings = await findSecrets(files, isSharedAnyway)
    const hasSecretCode = files.some(({ name }, index) => name.endsWith('.py') && findings[index].secret)
    const code = hasSecretCode ? await codeForLoaders(files) : new Set()
    return files.filter((file, index) => {
      const [{ name }, { secret: why, isPartial }] = [file, findings[index]]
      if (why === undefined && isPartial) this.#partlySearched.push(name)
      if (why === undefined || isSharedAnyway(file)) return true
      if (isReadByLoaders(name) || code.has(name) || isStandardPickle(name)) {
        const advice = `take that out of the file, or share it all the same with --include '*' --include '${name}'`
        throw new TensorSwapError('BAD_PATH', `${name} holds ${why}, and the model needs the file; ${advice}`)
      }
      this.note(name, `it holds ${why}`)
      return false
    })
  }

  note(name: string, why: string): void {
    this.#leftOut.push({ name, why })
  }

  /** One warning for each reason that files were left out, and one for the files that were searched only in part. */
  get warnings(): string[] {
    const leftOut = [...groupBy(this.#leftOut, ({ why }) => why)].map(
      ([why, files]) => `left out as private (${why}): ${spelledPaths(files.map(({ name }) => name))}`,
    )
    if (this.#partlySearched.length === 0) return leftOut
    const problem = 'shared, but too large to be searched for secrets except at the start and the end'
    return [...leftOut, `${problem}: ${spelledPaths(this.#partlySearched)}`]
  }
}
