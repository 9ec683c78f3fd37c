// The names of models at an origin. Every command imports this file, so it imports nothing heavy.
import { type HubName, isHubName, parseHubName } from './hub/name.js'
import { formatS3Name, isS3Name, parseS3Name } from './s3/name.js'

export function isOriginName(text: unknown): boolean {
  return isHubName(text) || isS3Name(text)
}

/** For S3, `repo` is the whole name in its one spelling. A bucket has no branches, so `revision` is always `main`. */
export function parseOriginName(text: string): HubName {
  return isS3Name(text) ? { repo: formatS3Name(parseS3Name(text)), revision: 'main' } : parseHubName(text)
}
