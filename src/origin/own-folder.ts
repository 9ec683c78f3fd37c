// Where a model from S3 is stored when the user names no folder. A Hub repo has the Hub cache instead.
import { createHash } from 'node:crypto'
import type { FileFilter } from '../model/api.js'
import { parseOriginName } from './name.js'

/** The folder in the home that holds these folders, unless the peer is started with another. */
export const ORIGINS_FOLDER = 'origins'

const OWN_FOLDER = /^s3-[\w.-]+$/
const MAX_LABEL_CHARS = 48
const HASH_CHARS = 16

export function isOwnFolderName(name: string): boolean {
  return OWN_FOLDER.test(name)
}

/** The same name and pick always give the same folder, so a new version upgrades the one that is there. */
export function ownFolderName(name: string, { include = [], exclude = [] }: FileFilter): string {
  const { repo } = parseOriginName(name)
  const identity = JSON.stringify([repo, ...[include, exclude].map((globs) => [...new Set(globs)].sort())])
  const label = repo
    .slice('s3://'.length)
    .replace(/[^\w.]+/g, '-')
    .slice(-MAX_LABEL_CHARS)
  return `s3-${label}-${createHash('sha256').update(identity).digest('hex').slice(0, HASH_CHARS)}`
}
