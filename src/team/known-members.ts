// The daemons of the team that this one has met, which it remembers across restarts so as to tell which are away.
import { multiaddr } from '@multiformats/multiaddr'
import { type Contact, nameOf } from '../host/address.js'
import type { MeshSession } from '../session/mesh.js'

const DAY_MS = 86_400_000
/** A member that has not been seen for this long has left the team. Nothing but reports depends on this clock. */
const AWAY_DAYS = 7
const MAX_KNOWN_MEMBERS = 1024

export interface Member {
  id: string
  /** `host:port`. */
  name: string
}

export interface StoredMember extends Member {
  addresses: string[]
  /** The last day on which it had a session, counted from 1970. */
  day: number
}

const today = (): number => Math.floor(Date.now() / DAY_MS)

export function memberOf({ session, contact }: MeshSession<unknown>): Member {
  const address = contact?.addresses.at(0)
  return { id: session.remoteId, name: address === undefined ? session.name : nameOf(address) }
}

export class KnownMembers {
  readonly #members = new Map<string, StoredMember>()

  get all(): StoredMember[] {
    return [...this.#members.values()].filter(({ day }) => today() - day <= AWAY_DAYS)
  }

  get contacts(): Contact[] {
    return this.all.map(({ id, addresses }) => ({ id, addresses: addresses.map((address) => multiaddr(address)) }))
  }

  /** It throws if the list is not what `all` gave. */
  load(stored: StoredMember[]): void {
    for (const { id, name, addresses, day } of stored) {
      if (typeof id !== 'string' || typeof name !== 'string' || typeof day !== 'number')
        throw new Error('a member has no id, name or day')
      this.#members.set(id, { id, name, addresses: addresses.map((address) => String(multiaddr(address))), day })
    }
  }

  /** Returns whether there is anything new to store. */
  note(present: MeshSession<unknown>[]): boolean {
    let isChanged = false
    for (const each of present) {
      const known = this.#members.get(each.session.remoteId)
      if (known !== undefined && each.contact === undefined) continue
      const now = { ...memberOf(each), addresses: each.contact?.addresses.map(String) ?? [], day: today() }
      if (JSON.stringify(now) === JSON.stringify(known)) continue
      this.#members.delete(now.id)
      this.#members.set(now.id, now)
      isChanged = true
    }
    for (const id of [...this.#members.keys()].slice(0, -MAX_KNOWN_MEMBERS)) this.#members.delete(id)
    return isChanged
  }
}
