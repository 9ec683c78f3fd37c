import { readdirSync, readlinkSync } from 'node:fs'

/** How many sockets a process has open. */
export function socketCount(pid) {
  const isSocket = (descriptor) => {
    try {
      return readlinkSync(`/proc/${pid}/fd/${descriptor}`).startsWith('socket:')
    } catch (error) {
      if (error.code === 'ENOENT') return false
      throw error
    }
  }
  return readdirSync(`/proc/${pid}/fd`).filter(isSocket).length
}
