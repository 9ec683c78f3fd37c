import type { Stream } from '@libp2p/interface'

/** An eighth of the smallest window, so the other end never waits for the credit that is held back. */
const UPDATE_AFTER_BYTES = 32 * 1024

/** The part of a yamux stream that gives the other end credit. It is no public interface, so a test watches over it. */
interface CreditedStream {
  recvWindow: number
  recvWindowCapacity: number
  sendWindowUpdate(): void
}

/**
 * yamux answers every message with a window update, which doubles the packets of a stream of small messages and what
 * they cost to encrypt. This gives credit back in larger steps.
 */
export function batchWindowUpdates(stream: Stream): void {
  const credited = stream as unknown as CreditedStream
  const send = credited.sendWindowUpdate
  let hasSent = false
  credited.sendWindowUpdate = () => {
    // The first update may also acknowledge the stream's opening.
    if (hasSent && credited.recvWindow - credited.recvWindowCapacity < UPDATE_AFTER_BYTES) return
    hasSent = true
    send.call(stream)
  }
}
