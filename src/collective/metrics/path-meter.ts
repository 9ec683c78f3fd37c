/** Chunks that followed one another with no pause, so that the link and not the sender set their pace. */
interface Train {
  startedAt: number
  endedAt: number
  bytes: number
}

/** Times the chunks that one attempt receives from one rank. */
export class PathMeter {
  /** For how long chunks were on the way after the attempt had begun. Before that they held nobody up. */
  busyMs = 0
  bytes = 0
  #busyUntil: number
  #train: Train | undefined
  #largest: Train | undefined

  constructor(now: number) {
    this.#busyUntil = now
  }

  /**
   * How long all the bytes would take at the pace of the largest train. A path that waits on another is seldom busy,
   * and a shaper lets its lone chunks through at once, so `busyMs` may make it look faster than it is.
   */
  get projectedMs(): number {
    const train = this.#largest
    return train ? ((train.endedAt - train.startedAt) * this.bytes) / train.bytes : 0
  }

  add(bytes: number, transitMs: number, arrivedAt: number): void {
    const sentAt = arrivedAt - Math.max(0, transitMs)
    this.bytes += bytes
    this.busyMs += Math.max(0, arrivedAt - Math.max(sentAt, this.#busyUntil))
    this.#busyUntil = Math.max(this.#busyUntil, arrivedAt)
    if (!this.#train || sentAt > this.#train.endedAt) this.#train = { startedAt: sentAt, endedAt: arrivedAt, bytes: 0 }
    this.#train.endedAt = arrivedAt
    this.#train.bytes += bytes
    if (this.#train.bytes > (this.#largest?.bytes ?? 0)) this.#largest = this.#train
  }
}
