// Noise, with no WebAssembly. V8 reserves up to 10 GiB of address space for each WebAssembly memory, and the package
// makes two as it loads, which fails under `ulimit -v`. The build bundles the package into this file without them.
import { noise as libraryNoise } from '@chainsafe/libp2p-noise'
import { defaultCrypto, nodeCrypto } from '@chainsafe/libp2p-noise/crypto'
import type { ConnectionEncrypter } from '@libp2p/interface'

/** Even for a short message, the package's JavaScript cipher costs more than OpenSSL's, once compiling it is counted. */
export function noise(): (components: Parameters<ReturnType<typeof libraryNoise>>[0]) => ConnectionEncrypter {
  const { chaCha20Poly1305Encrypt, chaCha20Poly1305Decrypt } = nodeCrypto
  return libraryNoise({ crypto: { ...defaultCrypto, chaCha20Poly1305Encrypt, chaCha20Poly1305Decrypt } })
}
