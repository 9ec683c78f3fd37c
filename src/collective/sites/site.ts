// A site is the ranks of one job, which count as one member. A lone worker is a site of one.
import { createHash } from 'node:crypto'
import { badArgument, checkInteger, checkKeys } from '../../arguments.js'

/** The embedded coordinator takes no more links than this. */
const MAX_SHARDS = 1024
const MAX_ID_CHARACTERS = 256
const KEY_CHARACTERS = 10

/** A worker's place in its site. */
export interface Place {
  /** Its rank in the site. Shard 0 is the site's head. */
  shard: number
  shards: number
}

export interface Site extends Place {
  /** The same on all ranks, and new for each stay in the group. */
  id: string
}

export const ALONE: Place = { shard: 0, shards: 1 }

export function checkSite(site: Site): Site {
  checkKeys('the site', site, ['id', 'shard', 'shards'])
  const { id } = site
  if (typeof id !== 'string' || id === '' || id.length > MAX_ID_CHARACTERS)
    throw badArgument("the site's id", `a string of 1 to ${MAX_ID_CHARACTERS} characters`, id)
  const shards = checkInteger("the site's size", site.shards, 1, MAX_SHARDS)
  return { id, shard: checkInteger('the rank in the site', site.shard, 0, shards - 1), shards }
}

/** A seat's name says where it belongs, so the coordinator's list of seats shows which ranks of a site have come. */
export function seatName(unique: string, site: Site | undefined): string {
  if (site === undefined || site.shards === 1) return unique
  const key = createHash('sha256').update(site.id).digest('base64url').slice(0, KEY_CHARACTERS)
  return [key, site.shard, site.shards, unique].join('.')
}

export function parseSeatName(seat: string): Place & { key: string } {
  const [key, shard = 0, shards = 1] = seat.split('.')
  return { key, shard: Number(shard), shards: Number(shards) }
}

/** Such as "rank 1" or "ranks 1, 3". */
export function spelledRanks(shards: number[]): string {
  return `${shards.length === 1 ? 'rank' : 'ranks'} ${shards.join(', ')}`
}

/** How a reason for a site's removal refers to one of its seats. */
export function subjectOf({ shard, shards }: Place): string {
  return shards === 1 ? 'it' : `its rank ${shard}`
}
