// What all text passes through on its way to a terminal, a log or an error. The Python package has a twin of it.

const MARKS = /[\p{Cc}\p{Bidi_Control}\u2028\u2029]/gu

/** With the further lines of one that mail has wrapped. */
const TICKET_OR_KEY = /ts(?:wap|key)\d\w{12,}(?:[^\s'"]*\w)?(?:\s+[a-z2-7]{16,})*/gi
const SECRETS: [RegExp, string][] = [
  [TICKET_OR_KEY, '<secret>'],
  // How every ticket goes on after its prefix, which may be the part that was mistyped. No CID is this long.
  [/biq[a-p]\w{52,}/gi, '<secret>'],
  [/hf_[A-Za-z0-9]{30,}/g, '<secret>'],
  [/(?<=https?:\/\/)[^\s:/]{0,256}:\S{1,256}@|(?<![\w.~%-])[\w.~%-]{1,64}:[^\s/@]{1,256}@/gi, '<secret>@'],
]

export const INSPECT = Symbol.for('nodejs.util.inspect.custom')

/** Spells control characters and direction marks as JSON does, so the result of JSON keeps its meaning. */
export function printable(text: string): string {
  return text.replace(MARKS, (mark) => `\\u${mark.charCodeAt(0).toString(16).padStart(4, '0')}`)
}

/** Messages repeat what they were given, and a secret may have been given in any argument's place. */
export function withoutSecrets(text: string): string {
  return SECRETS.reduce((rest, [secret, stand]) => rest.replace(secret, stand), text)
}

export function loggable(text: string): string {
  return printable(withoutSecrets(text))
}

export function hasTicketOrKey(text: string): boolean {
  return text.search(TICKET_OR_KEY) >= 0
}

/** The same result, whose ticket `console.log` leaves out. */
export function withTicketHidden<Result extends { ticket: string }>(result: Result): Result {
  return Object.defineProperty(result, INSPECT, { value: () => ({ ...result, ticket: '<secret>' }) })
}
