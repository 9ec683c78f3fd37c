/** Text is UTF-8 unless its byte-order mark says otherwise. Windows PowerShell redirects as UTF-16. */
export function encodingOf([first, second]: Uint8Array): string {
  return first === 0xff && second === 0xfe ? 'utf-16le' : first === 0xfe && second === 0xff ? 'utf-16be' : 'utf-8'
}
