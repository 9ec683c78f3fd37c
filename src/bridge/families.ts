import type { Client } from './client.js'
import type { Arguments } from './messages.js'

/** `signal` fires when the client cancels the call or goes away. The result is sent as JSON. */
export type Call = (args: Arguments, client: Client, signal: AbortSignal) => unknown

/** The call `family.name` is `calls[name]` of the family's module, which loads when it is first used. */
export const FAMILIES: Record<string, () => Promise<{ calls: Record<string, Call> }>> = {
  group: () => import('./group.js'),
  channel: () => import('./channel.js'),
  handle: () => import('./client.js'),
  memory: () => import('./memory.js'),
  weights: () => import('./weights.js'),
}
