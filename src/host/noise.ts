// Noise, with no WebAssembly. V8 reserves up to 10 GiB of address space for each WebAssembly memory, and the package
// makes two as it loads, which fails under `ulimit -v`. The build bundles the package into this file without them.
import { noise as libraryNoise } from '@chainsafe/libp2p-noise'
import { defaultCrypto, nodeCrypto, pureJsCrypto } from '@chainsafe/libp2p-noise/crypto'
import type { ConnectionEncrypter } from '@libp2p/interface'

/** Below this, setting up OpenSSL's cipher takes longer than the package's JavaScript one does to run. */
const MIN_OPENSSL_BYTES = 800

const cryptoFor = ({ byteLength }: { byteLength: number }) =>
  byteLength < MIN_OPENSSL_BYTES ? pureJsCrypto : nodeCrypto

export function noise(): (components: Parameters<ReturnType<typeof libraryNoise>>[0]) => ConnectionEncrypter {
  return libraryNoise({
    crypto: {
      ...defaultCrypto,
      chaCha20Poly1305Encrypt: (plain, ...rest) => cryptoFor(plain).chaCha20Poly1305Encrypt(plain, ...rest),
      chaCha20Poly1305Decrypt: (sealed, ...rest) => cryptoFor(sealed).chaCha20Poly1305Decrypt(sealed, ...rest),
    },
  })
}
