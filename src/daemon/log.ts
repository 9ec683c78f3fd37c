import type { Writable } from 'node:stream'
import { printable, withoutSecrets } from '../printable.js'

export type Log = (level: 'info' | 'warning', message: string, fields?: object) => void

/** Writes JSON lines. Those that the stream refuses, as on a full disk, are counted, and the next that it takes says so. */
export function logTo(stream: Writable): Log {
  let lost = 0
  return (level, message, fields) => {
    const lostLines = lost
    lost = 0
    const entry = { time: new Date().toISOString(), level, message, ...fields, lostLines: lostLines || undefined }
    const line = JSON.stringify(entry, (_, value) => (typeof value === 'string' ? withoutSecrets(value) : value))
    // The last line before the gap may have been cut short.
    stream.write(`${lostLines > 0 ? '\n' : ''}${printable(line)}\n`, (error) => {
      if (error) lost += lostLines + 1
    })
  }
}
