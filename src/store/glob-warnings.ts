// What to tell a user whose globs do not do what they seem meant to.
import { TensorSwapError } from '../errors.js'
import { escapeGlob, type Filter, literalOf, pathFilter } from './glob.js'

function matchesAny(glob: string, paths: Set<string>): boolean {
  const literal = literalOf(glob)
  return literal === undefined ? [...paths].some(pathFilter({ include: [glob] })) : paths.has(literal)
}

/** Advice, if the glob spells a file or a folder that it does not match. Otherwise it is empty. */
function adviceOn(glob: string, paths: Set<string>): string {
  const literal = literalOf(glob)
  if (literal !== undefined && paths.has(literal)) return ''
  const name = glob.replace(/^\.?\/|\/$/g, '')
  const isMatched = pathFilter({ include: [glob] })
  const missed = [...paths].filter((path) => !isMatched(path))
  if (missed.some((path) => path.startsWith(`${name}/`))) return `; for the folder, write '${escapeGlob(name)}/'`
  const file = missed.find((path) => path === name) ?? (literal && missed.find((path) => path.endsWith(`/${name}`)))
  if (file) return `; for ${file}, write '${escapeGlob(file)}'`
  return name.includes(',') && missed.length === paths.size ? '; a comma does not part globs, so give each alone' : ''
}

/** Warns of an include that takes none of the paths, and of any glob that spells a path which it does not match. */
export function globWarnings({ include = [], exclude = [] }: Filter, paths: string[]): string[] {
  if (include.length + exclude.length === 0) return []
  const [all, left] = [new Set(paths), new Set(paths.filter(pathFilter({ exclude })))]
  const warningsOf = (kind: string, glob: string, takesNothing: boolean): string[] => {
    const advice = adviceOn(glob, all)
    if (takesNothing) return [`${kind} '${glob}' takes no file${advice}`]
    return advice === '' ? [] : [`${kind} '${glob}' may not do what is meant${advice}`]
  }
  return [
    ...include.flatMap((glob) => warningsOf('include', glob, !matchesAny(glob, left))),
    ...exclude.flatMap((glob) => warningsOf('exclude', glob, false)),
  ]
}

/** Warns of any other exclude that matches no path, since the user may be sharing a file that was meant to stay out. */
export function unusedExcludeWarnings({ exclude = [] }: Filter, paths: string[]): string[] {
  const all = new Set(exclude.length > 0 ? paths : [])
  const unused = exclude.filter((glob) => !matchesAny(glob, all) && adviceOn(glob, all) === '')
  return unused.map((glob) => `exclude '${glob}' leaves out no file`)
}

export function noFileMatches(filter: Filter & { withoutWeights?: boolean }, paths: string[]): TensorSwapError {
  const { include = [], exclude = [] } = filter
  const patterns = [...include.map((glob) => `include '${glob}'`), ...exclude.map((glob) => `exclude '${glob}'`)]
  if (filter.withoutWeights) patterns.push('weights=False')
  const shown = paths.slice(0, 5).join(', ') + (paths.length > 5 ? ` and ${paths.length - 5} more` : '')
  const advice = include.length > 0 ? adviceOn(include[0], new Set(paths)) : ''
  return new TensorSwapError('NO_MATCH', `no file is left by ${patterns.join(', ')}; the files are ${shown}${advice}`)
}
