// What the commands print of pins and given names.
import type { NameStatus, Repointed } from '../daemon/messages.js'
import type { Member } from '../peer/backend/records.js'
import type { Run } from './output.js'
import { counted } from './units.js'

function spelledMembers(members: Member[]): string {
  return members.map(({ id, name }) => `${name} (${id})`).join(', ')
}

/** Says how far a change has spread. `what` is that change, such as `the pin`. */
export function reportSpread({ stored, failed, away, warnings }: Repointed, what: string, output: Run['output']): void {
  for (const warning of warnings) output.warn(warning)
  const all = 1 + stored.length + failed.length + away.length
  output.note(`${what} is stored on ${1 + stored.length} of ${counted(all, 'daemon')}`)
  if (failed.length > 0)
    output.warn(`${spelledMembers(failed)} did not confirm ${what}; see the log there, and the room on its disk`)
  if (away.length > 0) output.note(`away, and told on return: ${spelledMembers(away)}`)
}

export function nameLine({ name, commit, source }: NameStatus): string {
  if (source === 'pin') return `${name} is pinned to ${commit}`
  return `${name} means ${commit}${source === 'add' ? ', named with add --as' : ''}`
}
