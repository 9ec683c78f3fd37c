export const TICK_MS = 50

export class Clock {
  now = 0
  /** Latest first, and among equals the one added last. */
  #events = []

  at(time, work) {
    let index = this.#events.length
    while (index > 0 && this.#events[index - 1].time <= time) index--
    this.#events.splice(index, 0, { time, work })
  }

  after(ms, work) {
    this.at(this.now + ms, work)
  }

  /** Returns whether `isOver` came true by the time given. */
  run(time, isOver = () => false) {
    while (!isOver()) {
      if (!(this.#events.at(-1)?.time <= time)) {
        this.now = time
        return false
      }
      const event = this.#events.pop()
      this.now = event.time
      event.work()
    }
    return true
  }
}

/** A process. While it is frozen, what it would do and what comes to it both wait, and it gets no ticks. */
export class Host {
  state = 'running'
  /** How long it has been running. */
  awakeMs = 0
  ends = new Set()
  #backlog = []

  constructor(clock, offsetMs) {
    const beat = () => {
      if (this.state === 'dead') return
      if (this.state === 'running') this.tick()
      clock.after(TICK_MS, beat)
    }
    clock.after(offsetMs, beat)
  }

  tick() {
    this.awakeMs += TICK_MS
    for (const end of this.ends) end.tick()
  }

  do(work) {
    if (this.state === 'running') work()
    else if (this.state === 'frozen') this.#backlog.push(work)
  }

  freeze() {
    if (this.state === 'running') this.state = 'frozen'
  }

  wake() {
    if (this.state !== 'frozen') return
    this.state = 'running'
    for (const work of this.#backlog.splice(0)) this.do(work)
  }

  /** The kernel closes its connections. */
  kill() {
    this.state = 'dead'
    for (const end of this.ends) end.close()
  }
}

/** One end of a connection: ordered and reliable, and ended by its host after a timeout of silence. */
class End {
  isOpen = true
  #arrivesAt = 0
  #silentMs = 0
  #held = []

  /** The handlers are `frame(bytes)`, `closed(reason)` and optionally `silent()`. */
  constructor(world, host, handlers) {
    Object.assign(this, { world, host, handlers })
    // The last ping came some time before the silence began.
    this.patienceMs = world.timeoutMs * (0.8 + 0.2 * world.random())
    host.ends.add(this)
  }

  send(bytes) {
    if (this.isOpen) this.#carry(() => this.other.isOpen && this.other.handlers.frame(bytes))
  }

  close() {
    if (!this.isOpen) return
    this.isOpen = false
    this.host.ends.delete(this)
    this.#carry(() => this.other.fail('the connection was closed'))
  }

  fail(reason) {
    if (!this.isOpen) return
    this.close()
    this.handlers.closed(reason)
  }

  tick() {
    const isCut = this.world.isCut(this.host, this.other.host)
    if (!isCut) this.#flush()
    if (!isCut && !this.other.isOpen) this.other.#flush()
    this.#silentMs = isCut || this.other.host.state !== 'running' ? this.#silentMs + TICK_MS : 0
    if (this.#silentMs < this.patienceMs) return
    this.handlers.silent?.()
    this.fail('it went silent')
  }

  #carry(arrive) {
    this.#held.push(arrive)
    if (!this.world.isCut(this.host, this.other.host)) this.#flush()
  }

  #flush() {
    for (const arrive of this.#held.splice(0)) {
      this.#arrivesAt = Math.max(this.#arrivesAt, this.world.clock.now + this.world.latency())
      this.world.clock.at(this.#arrivesAt, () => this.other.host.do(arrive))
    }
  }
}

export function connection(world, [host, handlers], [otherHost, otherHandlers]) {
  const ends = [new End(world, host, handlers), new End(world, otherHost, otherHandlers)]
  ends[0].other = ends[1]
  ends[1].other = ends[0]
  return ends
}
