import { decodeText } from '../safetensors/decode-text.js'

/**
 * A ticket as text, or the bytes of the file that holds it, in base64. A daemon may not see its client's files.
 * `suffix` is the `@<number>` that followed the file's name.
 */
export type TicketArgument = string | { fileBytes: string; suffix?: string }

/** An argument of the wrong type comes back unchanged, for the library to refuse. */
export function ticketText(given: TicketArgument): string {
  const isFile = typeof given === 'object' && typeof given?.fileBytes === 'string'
  if (!isFile) return given as string
  return decodeText(Buffer.from(given.fileBytes, 'base64')) + (typeof given.suffix === 'string' ? given.suffix : '')
}
