import { TensorSwapError } from '../../errors.js'
import { cleanWord } from '../../store/saved-text.js'

const PART = /^\w([\w.-]{0,94}\w)?$/

export interface HubName {
  repo: string
  revision: string
}

export function isHubName(text: unknown): boolean {
  return typeof text === 'string' && /^hf:/i.test(cleanWord(text))
}

function decoded(text: string): string {
  try {
    return decodeURIComponent(text)
  } catch {
    return text
  }
}

/** Both parts become paths in the cache, so they are held to the Hub's and git's own rules. */
export function parseHubName(text: string): HubName {
  const word = cleanWord(text)
  const bad = (problem: string): TensorSwapError => new TensorSwapError('BAD_ARGUMENT', `${word} ${problem}`)
  const [, repo = '', given = 'main'] = /^hf:\/\/(?:models\/(?=[^/@]+\/[^/@]))?([^@]*?)\/?(?:@(.*))?$/i.exec(word) ?? []
  const parts = repo.split('/')
  if (parts.length > 2 && /^(datasets|spaces)$/.test(parts[0])) throw bad('is no model, and only models can be named')
  if (parts.length > 2 || !parts.every((part) => PART.test(part)) || /--|\.\./.test(repo))
    throw bad('is not of the form hf://org/name[@revision]; to take some files only, use --include')
  const revision = decoded(given)
  if (!revision.split('/').every((part) => /^[^.\\\p{Cc}][^\\\p{Cc}]{0,199}$/u.test(part)))
    throw bad('has no branch, tag or commit after its @')
  return { repo, revision }
}
