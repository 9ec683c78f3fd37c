import type { PeerStats } from '../index.js'

const SAMPLE_EVERY_MS = 1000
const SAMPLES = 6

/** Measures how fast this daemon has sent and received in the last few seconds. */
export class TrafficMeter {
  #samples: { at: number; bytes: number }[] = []
  #timer: NodeJS.Timeout | undefined

  get bytesPerSecond(): number {
    if (this.#samples.length < 2) return 0
    const [first, last] = [this.#samples[0], this.#samples[this.#samples.length - 1]]
    return Math.round(((last.bytes - first.bytes) * 1000) / (last.at - first.at))
  }

  watch(moved: () => PeerStats['bytes']): void {
    const sample = (): void => {
      const { received, sent } = moved()
      this.#samples = [...this.#samples, { at: performance.now(), bytes: received + sent }].slice(-SAMPLES)
    }
    sample()
    this.#timer = setInterval(sample, SAMPLE_EVERY_MS)
  }

  stop(): void {
    clearInterval(this.#timer)
  }
}
