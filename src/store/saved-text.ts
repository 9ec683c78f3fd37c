/** Windows PowerShell redirects as UTF-16. */
export function decodeText(bytes: Buffer): string {
  return bytes.toString(bytes[0] === 0xff && bytes[1] === 0xfe ? 'utf16le' : 'utf8')
}

/** Takes off what mail, chat and editors add to a ticket or a key: quotes around it, and white space anywhere. */
export function cleanWord(text: string): string {
  return text.replace(/[\s\u200b]+/g, '').replace(/^["'`“‘]+|["'`”’]+$/g, '')
}
