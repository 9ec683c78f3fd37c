// Tells whether the machine that uses a home now is the one that used it before, whatever its host name.
import { createHash } from 'node:crypto'
import { readdir, readFile, stat } from 'node:fs/promises'
import { ifPresent, onDisk } from '../disk-error.js'
import { isOnLocalDisk } from '../file-system.js'

export interface MachineIdentity {
  /** Whether the home lies on a disk of this machine's own. */
  hasLocalHome: boolean
  /** Undefined where nothing tells this machine from others that may share the home. */
  id: string | undefined
}

/** Empty where the system has no such file, or hides it. */
async function lineIn(path: string): Promise<string> {
  const text = await readFile(path, 'utf8').catch((error: NodeJS.ErrnoException) => {
    if (error.code === 'ENOENT' || error.code === 'EACCES' || error.code === 'EINVAL') return ''
    throw error
  })
  return text.trim()
}

async function isLocal(path: string): Promise<boolean> {
  if (process.platform === 'linux') return isOnLocalDisk(path)
  // Elsewhere the numbers of file systems are not fixed, but the system's own disk is sure to be local.
  return (await stat(path)).dev === (await ifPresent(stat('/var/tmp')))?.dev
}

/** The addresses of the network cards, without bridges and tunnels, whose addresses come and go. */
async function cardAddresses(): Promise<string> {
  const addresses: string[] = []
  for (const name of (await ifPresent(readdir('/sys/class/net'))) ?? []) {
    const folder = `/sys/class/net/${name}`
    if (await ifPresent(stat(`${folder}/device`))) addresses.push(await lineIn(`${folder}/address`))
  }
  return addresses.sort().join(' ')
}

export function machineOf(home: string): Promise<MachineIdentity> {
  return onDisk('tell which machine this is', async () => {
    const [hasLocalHome, installation] = await Promise.all([isLocal(home), lineIn('/etc/machine-id')])
    // Machines that were cloned from one image have the same id, so a home that they may share needs more.
    const hardware = hasLocalHome
      ? 'local'
      : (await cardAddresses()) || (await lineIn('/proc/sys/kernel/random/boot_id'))
    if (!hasLocalHome && (installation === '' || hardware === '')) return { hasLocalHome, id: undefined }
    // systemd asks that its id be kept secret.
    return { hasLocalHome, id: createHash('sha256').update(`tensorswap ${installation} ${hardware}`).digest('hex') }
  })
}
