import { python } from './tools.js'

/** The folder in the Hub cache that holds a model's matching files, and any that were downloaded before. */
export function snapshot(repo, allowPatterns) {
  return python(new URL('./hub.py', import.meta.url), { repo, allowPatterns })
}
