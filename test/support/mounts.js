// File systems that go with the test. Mounting needs root.
import { execFileSync } from 'node:child_process'
import { appendFileSync, rmSync } from 'node:fs'
import { join } from 'node:path'
import { expect, onTestFinished } from 'vitest'
import { MIB } from './folders.js'
import { scratch } from './scratch.js'

function mounted(program, args) {
  const path = scratch()
  execFileSync(program, [...args, path])
  onTestFinished(() => execFileSync('umount', ['--lazy', path]))
  return path
}

/** `fill` takes all the space that is left, and `clear` gives it back. */
export function smallDisk(mebibytes) {
  const path = mounted('mount', ['-t', 'tmpfs', '-o', `size=${mebibytes}m`, 'small'])
  const ballast = join(path, 'ballast')
  const fill = () => expect(() => appendFileSync(ballast, Buffer.alloc(mebibytes * MIB + 1))).toThrow('ENOSPC')
  return { path, fill, clear: () => rmSync(ballast) }
}

/** As NFS does, it keeps a deleted file under a hidden name for as long as that is open. */
export function fuseFolder() {
  return mounted('bindfs', [scratch()])
}
