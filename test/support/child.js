import { spawn } from 'node:child_process'
import { EventEmitter, once } from 'node:events'
import { createInterface } from 'node:readline'
import { fileURLToPath } from 'node:url'

export const TENSORSWAP = [process.execPath, fileURLToPath(new URL('../../bin/tensorswap.js', import.meta.url))]

/** A process whose output is collected. Lines of standard output that are JSON objects are its `events`. */
export class Child {
  stdout = ''
  stderr = ''
  events = []
  #news = new EventEmitter().setMaxListeners(0)
  #hasEnded = false

  constructor([program, ...args], { env = {}, input, ...options } = {}) {
    const inherited = Object.entries(process.env).filter(([name]) => !name.startsWith('TENSORSWAP_'))
    this.process = spawn(program, args, { env: { ...Object.fromEntries(inherited), ...env }, ...options })
    this.process.stdin.on('error', () => {}).end(input)
    this.process.stderr.setEncoding('utf8').on('data', (text) => {
      this.stderr += text
      this.#news.emit('news')
    })
    createInterface({ input: this.process.stdout }).on('line', (line) => {
      this.stdout += `${line}\n`
      if (/^\{.*\}$/.test(line)) this.events.push(JSON.parse(line))
      this.#news.emit('news')
    })
    /** Resolves to this, with `status` set: the exit code, or the signal's name. */
    this.ended = once(this.process, 'close').then(([code, signal]) => {
      this.status = code ?? signal
      this.#hasEnded = true
      this.#news.emit('news')
      return this
    })
  }

  /** Resolves to the first truthy result of `look`, which runs whenever there is new output. */
  async until(look) {
    for (;;) {
      const found = look(this)
      if (found) return found
      if (this.#hasEnded) throw new Error(`the process ended with ${this.status}:\n${this.stdout}${this.stderr}`)
      await once(this.#news, 'news')
    }
  }

  event(name, accept = () => true) {
    return this.until(() => this.events.find((event) => event.event === name && accept(event)))
  }

  async succeeded() {
    await this.ended
    if (this.status !== 0) throw new Error(`${this.process.spawnargs[0]} gave ${this.status}:\n${this.stderr}`)
    return this
  }

  kill(signal = 'SIGKILL') {
    this.process.kill(signal)
    return this.ended
  }
}
