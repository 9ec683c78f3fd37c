import { addon, type TcpState } from '../kernels/addon.js'
import type { LaneReading } from './lane-count.js'

/** The rate at which the lane's window lets bytes out. */
export function bytesPerMsOf({ windowBytes, roundTripMs }: TcpState): number {
  return windowBytes / roundTripMs
}

/**
 * Measures what one lane sends, from any thread. Its descriptor may have been closed and reused just before the owner
 * hears of that, so a reading counts only if it is of the same socket as the first.
 */
export class LaneGauge {
  /** Undefined until the lane is open, and for one that passes through the main thread. */
  fd: number | undefined
  #writtenBytes = 0
  #ackedBytes = 0
  #inode: number | undefined
  #limitBytesPerSecond = 0

  get tcp(): TcpState | undefined {
    const tcp = this.fd === undefined ? undefined : addon?.tcpState?.(this.fd)
    this.#inode ??= tcp?.inode
    return tcp?.inode === this.#inode ? tcp : undefined
  }

  /** Has the kernel send no faster than this, which may be infinite. */
  limit(bytesPerMs: number): void {
    const bytesPerSecond = 1000 * bytesPerMs < 2 ** 32 ? Math.ceil(1000 * bytesPerMs) : 0
    if (bytesPerSecond === this.#limitBytesPerSecond || this.fd === undefined || this.tcp === undefined) return
    if (addon?.limitRate?.(this.fd, bytesPerSecond)) this.#limitBytesPerSecond = bytesPerSecond
  }

  restartBbr(): void {
    if (this.fd !== undefined && this.tcp !== undefined) addon?.restartBbr?.(this.fd)
  }

  /** Counts bytes for the case that the system does not. */
  wrote(bytes: number): void {
    this.#writtenBytes += bytes
  }

  /** What has been sent since the last reading. */
  read(): LaneReading {
    const { tcp } = this
    const sentBytes = tcp === undefined ? this.#writtenBytes : Math.max(0, tcp.ackedBytes - this.#ackedBytes)
    this.#writtenBytes = 0
    this.#ackedBytes = tcp?.ackedBytes ?? this.#ackedBytes
    return { sentBytes, tcp }
  }
}
