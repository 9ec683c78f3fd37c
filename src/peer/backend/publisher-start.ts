// A Python publisher with a peer of its own comes back under the same id and port, so that its ticket stays the same.
import { createHash } from 'node:crypto'
import { mkdir } from 'node:fs/promises'
import { hostname } from 'node:os'
import { dirname, join } from 'node:path'
import { messageOf } from '../../errors.js'
import { writeAtomically } from '../../store/durable.js'
import { FORMAT, parseRecord, readRecordText } from '../../store/record.js'
import type { Backend, StartOptions } from './backend.js'

/** Each port that turns out to be taken costs an attempt at start. */
const MAX_PORTS = 4

/** A record that cannot be read is the same as none, since it only makes the publisher easier to find. */
async function earlierPorts(path: string): Promise<number[]> {
  try {
    const { ports } = parseRecord((await readRecordText(path)) ?? '', path)
    return Array.isArray(ports) ? ports.filter(Number.isInteger) : []
  } catch {
    return []
  }
}

/** `channel` is any text that tells this channel from the others of the home. */
export async function publisherStart({ home, onWarning }: Backend['settings'], channel: string): Promise<StartOptions> {
  const path = join(home.path, 'ports', `${createHash('sha256').update(channel).digest('hex')}.json`)
  const [key, earlier] = await Promise.all([home.identitySeed(), earlierPorts(path)])
  const remember = async (port: number): Promise<void> => {
    if (earlier.length > 0 && port !== earlier[0]) {
      const remedy = 'followers that have only its earlier ticket need the new one'
      onWarning(`this publisher's port ${earlier[0]} is taken, so it listens on ${port}; ${remedy}`)
    }
    if (earlier.includes(port)) return
    // The first port stays first, since the ticket that has been around the longest names it.
    const ports = [...earlier.slice(0, MAX_PORTS - 1), port]
    try {
      await mkdir(dirname(path), { recursive: true, mode: 0o700 })
      await writeAtomically(path, `${JSON.stringify({ format: FORMAT, ports })}\n`, { mode: 0o600 })
    } catch (error) {
      onWarning(`cannot write ${path}, so this publisher may have another port after a restart: ${messageOf(error)}`)
    }
  }
  return { identity: { key, name: `publisher ${channel} ${hostname()}` }, ports: { earlier, remember } }
}
