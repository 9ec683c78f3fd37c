import { TensorSwapError } from '../errors.js'

export interface Filter {
  /** Globs of the paths to take. With none, all are taken. */
  include?: readonly string[]
  /** Globs of the paths to leave out, even if included. */
  exclude?: readonly string[]
}

type Token = '*' | ((character: string) => boolean)

function characterClass(members: string[]): Token {
  const negated = members[0] === '!'
  const ranges: [string, string][] = []
  for (let at = negated ? 1 : 0; at < members.length; at++) {
    const isRange = members[at + 1] === '-' && at + 2 < members.length
    ranges.push([members[at], members[isRange ? at + 2 : at]])
    if (isRange) at += 2
  }
  return (character) => ranges.some(([low, high]) => low <= character && character <= high) !== negated
}

function tokenize(glob: string): Token[] {
  const characters = [...glob]
  const tokens: Token[] = []
  for (let at = 0; at < characters.length; at++) {
    const literal = characters[at]
    const close = literal === '[' ? characters.indexOf(']', at + (characters[at + 1] === '!' ? 3 : 2)) : -1
    if (close > 0) {
      tokens.push(characterClass(characters.slice(at + 1, close)))
      at = close
    } else if (literal === '*') tokens.push('*')
    else tokens.push((character) => literal === '?' || character === literal)
  }
  return tokens
}

/** Python's `fnmatch`, which `hf download` uses: `*` also crosses `/`. No pattern can make it slow. */
export function globMatcher(glob: string): (text: string) => boolean {
  const tokens = tokenize(glob)
  return (text) => {
    const characters = [...text]
    let next = 0
    let star = -1
    let starAt = 0
    for (let at = 0; at < characters.length; ) {
      const token = tokens[next]
      if (token === '*') [star, starAt] = [next++, at]
      else if (token?.(characters[at])) [next, at] = [next + 1, at + 1]
      else if (star < 0) return false
      else [next, at] = [star + 1, ++starAt]
    }
    return tokens.slice(next).every((token) => token === '*')
  }
}

/** A glob that matches this path and no other. */
export function escapeGlob(path: string): string {
  return path.replace(/[*?[]/g, '[$&]')
}

/** The one path that a glob matches, if it has no wildcard and names no folder. */
export function literalOf(glob: string): string | undefined {
  const escaped = /\[([*?[])\]/g
  return /[*?[]|\/$/.test(glob.replace(escaped, '_')) ? undefined : glob.replace(escaped, '$1')
}

/** Literals are looked up, since a Hub repo's pick has one for each of its files. */
function pathMatcher(name: string, globs: readonly string[] = []): (path: string) => boolean {
  if (!Array.isArray(globs) || globs.some((glob) => typeof glob !== 'string')) {
    throw new TensorSwapError('BAD_ARGUMENT', `${name} must be an array of globs`)
  }
  const literals = new Set(globs.map(literalOf))
  const patterns = globs
    .filter((glob) => literalOf(glob) === undefined)
    .map((glob) => globMatcher(glob.endsWith('/') ? `${glob}*` : glob))
  return (path) => literals.has(path) || patterns.some((matches) => matches(path))
}

export function pathFilter(filter: Filter): (path: string) => boolean {
  const isIncluded = pathMatcher('include', filter.include)
  const isExcluded = pathMatcher('exclude', filter.exclude)
  return (path) => (!filter.include?.length || isIncluded(path)) && !isExcluded(path)
}
