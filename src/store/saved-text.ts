// Cleans up text that people have typed, pasted or saved. Python's `_connect.py` cleans variables as `cleanValue` does.

const QUOTES = `"'\`“”„‘’«»`
/** White space, and the marks that show nothing: soft hyphens, joiners and those of direction. */
const UNSEEN = /[\s\p{Cf}]+/gu
const WRAPPING = new RegExp(`^[${QUOTES}<]+|(?<![${QUOTES}>])[${QUOTES}>]+$`, 'g')
const QUOTED = new RegExp(`^[${QUOTES}](.*)[${QUOTES}]$`, 's')

/** Takes off what mail, chat and editors add to a ticket or a key: quotes around it, and white space anywhere. */
export function cleanWord(text: string): string {
  return text.replace(UNSEEN, '').replace(WRAPPING, '')
}

/** For a value that may have spaces in it. An env file leaves its quotes and its CR on a variable. */
export function cleanValue(text: string): string {
  return text.trim().replace(QUOTED, '$1').trim()
}
