import { isWeightsOrState } from '../safetensors/file-roles.js'
import { escapeGlob, type Filter, pathFilter } from '../store/glob.js'
import { noFileMatches } from '../store/glob-warnings.js'
import { duplicatesAmong } from './duplicates.js'

const MAX_PATHS_SHOWN = 20

export interface PickOptions extends Filter {
  /** A glob that narrows the pick. Unlike `include`, it still leaves out other forms of the same weights. */
  within?: string
  /** Leaves out weights in every format, and a trainer's state. */
  withoutWeights?: boolean
  /** A converted file may be named after its repo. */
  repo?: string
  /** A bucket has only what its owner put there, so nothing in it counts as a duplicate. */
  takesDuplicates?: boolean
  /** Earlier picks, whose files are taken too. */
  also?: Filter[]
}

export interface RepoPick {
  picked: Set<string>
  /** They name the files that match the globs but are left out. */
  warnings: string[]
}

/** `share` always leaves these paths out. */
export function isNeverShared(path: string): boolean {
  return /(^|\/)\.(git|cache|env|tensorswap)(\/|$)/.test(path)
}

/** Lists the paths for a message, and cuts a long list short. */
export function spelledPaths(paths: string[]): string {
  const more = paths.length - MAX_PATHS_SHOWN
  return paths.slice(0, MAX_PATHS_SHOWN).join(', ') + (more > 0 ? ` and ${more} more` : '')
}

/** With no `include`, weights that are also taken as safetensors are left out. */
export function pickFiles(paths: string[], options: PickOptions): RepoPick {
  const { repo = '', include } = options
  const within = { include: [options.within ?? '*'] }
  const inFolder = paths.filter(pathFilter(within))
  if (inFolder.length === 0) throw noFileMatches(within, paths)
  const matching = inFolder
    .filter(pathFilter(options))
    .filter((path) => !(options.withoutWeights && isWeightsOrState(path)))
  const picked = new Set(matching.filter((path) => !isNeverShared(path)))
  const unshared = matching.filter((path) => !picked.has(path))
  const duplicates = include?.length || options.takesDuplicates ? [] : [...duplicatesAmong(picked, paths, repo)]
  for (const path of duplicates) picked.delete(path)
  if (picked.size === 0) throw noFileMatches({ ...options, include: include ?? within.include }, inFolder)
  for (const { include, exclude } of options.also ?? []) {
    // A new version may have no file of an earlier pick.
    if (inFolder.filter(pathFilter({ include, exclude })).every(isNeverShared)) continue
    for (const path of pickFiles(paths, { ...options, include, exclude, also: undefined }).picked) picked.add(path)
  }
  const warning = (left: string[], why: string): string[] =>
    left.length === 0 ? [] : [`left out of ${repo}, ${why}: ${spelledPaths(left)}`]
  const warnings = [
    ...warning(
      duplicates.filter((path) => !picked.has(path)),
      "as other forms of its safetensors weights (--include '*' takes them)",
    ),
    ...warning(unshared, 'since no model has files of such names'),
  ]
  return { picked, warnings }
}

/** Globs that match these paths and no other. */
export function exactly(paths: Iterable<string>): string[] {
  return [...paths].map(escapeGlob)
}
