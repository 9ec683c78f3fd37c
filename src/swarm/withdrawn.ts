import type { Contacts } from '../session/contacts.js'
import type { Fetcher } from './fetcher.js'
import type { ModelSession } from './model-session.js'

/**
 * A changed file does not change back, and one that is long missing seldom returns in time, so a block that every
 * known peer has withdrawn is not worth the timeout.
 */
export function giveUpOnWithdrawn({ scheduler }: Fetcher, neighbours: ModelSession[], contacts: Contacts): void {
  if (neighbours.length === 0 || neighbours.some(({ withdrawn }) => withdrawn.size === 0)) return
  if (contacts.areAllTried) scheduler.giveUpOnLost((block) => neighbours.every(({ withdrawn }) => withdrawn.has(block)))
}
