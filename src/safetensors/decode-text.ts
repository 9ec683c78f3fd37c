// Decodes a text file as its byte-order mark says, or else as UTF-8. The build bundles these two functions into this
// file, because the package's 16 modules would add 10 ms to every import of the library.
export { getBOMEncoding, legacyHookDecode as decodeText } from '@exodus/bytes/encoding-lite.js'
