// The user of a receiving host, who keeps files in the destination and works on them while a fetch runs.
import { existsSync, mkdirSync, readFileSync, renameSync, rmSync, writeFileSync } from 'node:fs'
import { dirname, join } from 'node:path'
import { seededBytes } from '../support/random.js'
import { checkKept, ifPresent } from './oracles.js'

export class User {
  /** The bytes of each file of the user's, by where the user put it. */
  files = new Map()
  #stage
  #host

  constructor(stage, host) {
    this.#stage = stage
    this.#host = host
    this.dir = join(host.disk, 'out')
    stage.watch(() => checkKept(this.dir, this.files))
  }

  /** As paths on the host's disk: every place where one of the files may be. */
  get places() {
    const aside = (path) => new RegExp(`^out/\\.tensorswap/moved-aside/[^/]+/${path}$`)
    return [...this.files.keys()].flatMap((path) => [`out/${path}`, aside(path)])
  }

  /** The same every time, so that an oracle can know them beforehand. */
  bytesOf(path) {
    return seededBytes(3000, `${this.#stage.plan.seed} own ${path}`)
  }

  /** Saves a file as an editor does, by a rename. False if the disk is full. */
  save(path) {
    const temporary = join(this.#host.disk, 'tmp/unsaved')
    mkdirSync(dirname(join(this.dir, path)), { recursive: true })
    try {
      writeFileSync(temporary, this.bytesOf(path))
    } catch (error) {
      if (error.code !== 'ENOSPC') throw error
      rmSync(temporary, { force: true })
      return false
    }
    renameSync(temporary, join(this.dir, path))
    this.files.set(path, this.bytesOf(path))
    return true
  }

  /** Does what a refusal asks. It must name a file of the user's that is still in place. */
  moveAway({ message }) {
    const isInPlace = (path) => ifPresent(() => readFileSync(join(this.dir, path)))?.equals(this.files.get(path))
    const named = [...this.files.keys()].filter((path) => message.includes(` ${path}`) && isInPlace(path))
    if (named.length === 0) throw new Error(`a refusal names no file of the user's: ${message}`)
    for (const path of named) {
      renameSync(join(this.dir, path), join(this.dir, `${path}.moved`))
      this.files.set(`${path}.moved`, this.files.get(path))
      this.files.delete(path)
    }
  }

  /** Whether files may be taking their names, so that the fetch is as good as over. */
  get isTooLate() {
    return existsSync(join(this.dir, '.tensorswap/journal.json')) || !existsSync(join(this.dir, '.tensorswap/parts'))
  }
}
