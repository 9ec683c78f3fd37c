// Which certificate authorities an origin's server may be signed by. They are chosen as huggingface_hub chooses them.
import { X509Certificate } from 'node:crypto'
import { existsSync, readdirSync, readFileSync } from 'node:fs'
import { delimiter, join } from 'node:path'
import { errnoOf, messageOf, TensorSwapError } from '../../errors.js'
import { cleanValue } from '../../store/saved-text.js'
import type { Variables } from './proxy.js'

/** Where Linux distributions keep the bundle to which an administrator's own authorities are added. */
const SYSTEM_BUNDLES = [
  '/etc/ssl/certs/ca-certificates.crt',
  '/etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem',
  '/etc/pki/tls/cert.pem',
  '/etc/ssl/ca-bundle.pem',
  '/etc/ssl/cert.pem',
]
/** In a folder, OpenSSL reads only the names that `openssl rehash` gives. */
const HASHED_NAME = /^[0-9a-f]{8}\.\d+$/

export interface Authorities {
  /** Texts in PEM. Undefined leaves Node's own authorities in force. */
  pems: string[] | undefined
  /** The variable that chose them, if one did. */
  variable?: string
}

function holdsCertificate(pem: string): boolean {
  try {
    return new X509Certificate(pem).raw.length > 0
  } catch {
    return false
  }
}

function readable(path: string): string[] {
  try {
    return [readFileSync(path, 'latin1')]
  } catch {
    return []
  }
}

function named<Result>(variable: string, path: string, read: () => Result): Result {
  try {
    return read()
  } catch (error) {
    const problem = errnoOf(error) ?? messageOf(error)
    throw new TensorSwapError('BAD_ARGUMENT', `${variable} names ${path}, which cannot be read: ${problem}`)
  }
}

function inFile(variable: string, path: string): string[] {
  const pem = named(variable, path, () => readFileSync(path, 'latin1'))
  if (holdsCertificate(pem)) return [pem]
  throw new TensorSwapError('BAD_ARGUMENT', `${variable} names ${path}, which holds no certificate in PEM form`)
}

/** As in OpenSSL, the value is a list, and a folder that is missing does no harm if another has certificates. */
function inFolders(variable: string, list: string): string[] {
  const pems = list
    .split(delimiter)
    .filter((folder, _, all) => all.length === 1 || existsSync(folder))
    .flatMap((folder) =>
      named(variable, folder, () => readdirSync(folder))
        .filter((name) => HASHED_NAME.test(name))
        .flatMap((name) => readable(join(folder, name))),
    )
  if (pems.length > 0) return pems
  const advice = 'run `openssl rehash` on it, or set SSL_CERT_FILE'
  throw new TensorSwapError('BAD_ARGUMENT', `${variable} names ${list}, which has no hashed certificate; ${advice}`)
}

/**
 * The first of `bundleVariable`, SSL_CERT_FILE and SSL_CERT_DIR that is set replaces the system's authorities. Those
 * in NODE_EXTRA_CA_CERTS are always added, since Node would drop them once any others are given.
 */
export function authoritiesOf(variables: Variables, bundleVariable?: string): Authorities {
  const pathIn = (name: string): string => cleanValue(variables[name] ?? '')
  const extra = readable(variables.NODE_EXTRA_CA_CERTS ?? '')
  const variable = [bundleVariable, 'SSL_CERT_FILE', 'SSL_CERT_DIR'].find((name) => name && pathIn(name) !== '')
  if (variable !== undefined) {
    const read = variable === 'SSL_CERT_DIR' ? inFolders : inFile
    return { variable, pems: [...new Set([...read(variable, pathIn(variable)), ...extra])] }
  }
  const bundle = process.platform === 'linux' ? SYSTEM_BUNDLES.find((path) => existsSync(path)) : undefined
  const system = readable(bundle ?? '').filter(holdsCertificate)
  return { pems: system.length === 0 ? undefined : [...new Set([...system, ...extra])] }
}
