// Reads the files of --etcd-ca, --etcd-cert and --etcd-key. Errors name the option and never its value, which may be
// a key that was pasted in place of its path.
import { createPrivateKey, type KeyObject, X509Certificate } from 'node:crypto'
import { readFile, stat } from 'node:fs/promises'
import { createSecureContext, type SecureContext } from 'node:tls'
import { errnoOf, grouped, messageOf, TensorSwapError } from '../../errors.js'
import { decodeText } from '../../safetensors/decode-text.js'
import { diskError } from '../../store/disk-error.js'

const MAX_PEM_FILE_BYTES = 4 * 2 ** 20
/** The tag of a sequence, and the start of a long length, with which DER and PKCS #12 files begin. */
const DER_START = /^30(2e|7.|8[1-3])/
const BLOCK = /-----BEGIN ([A-Z0-9 ]+)-----(.*?)(?=-----|$)(-----END)?/gs

/** Absolute paths. */
export interface CredentialFiles {
  ca?: string | undefined
  cert?: string | undefined
  key?: string | undefined
}

export interface Credentials {
  context: SecureContext
  /** This peer's own. */
  certificate: X509Certificate | undefined
}

type Option = keyof CredentialFiles

interface Block {
  label: string
  /** Undefined if the block has no end. */
  body: string | undefined
}

export const hasCredentials = ({ ca, cert, key }: CredentialFiles): boolean => (ca ?? cert ?? key) !== undefined

const bad = (message: string) => new TensorSwapError('BAD_ARGUMENT', message)
const badFile = (option: Option, problem: string) => bad(`the file of --etcd-${option} ${problem}`)

async function contentsOf(option: Option, path: string): Promise<Buffer> {
  if (path.includes('-----BEGIN')) throw bad(`--etcd-${option} takes the path of a file, and not the PEM text itself`)
  try {
    const stats = await stat(path)
    // A pipe could not be read again for the next connection.
    if (!stats.isFile()) throw bad(`--etcd-${option} must name a file, and not a folder or a pipe`)
    if (stats.size > MAX_PEM_FILE_BYTES) throw badFile(option, `is over ${grouped(MAX_PEM_FILE_BYTES)} bytes`)
    return await readFile(path)
  } catch (error) {
    if (error instanceof TensorSwapError) throw error
    // The system's own message has the path in it.
    const code = errnoOf(error)
    throw diskError(Object.assign(new Error(code), { code }), `read the file of --etcd-${option}`)
  }
}

async function blocksIn(option: Option, path: string): Promise<Block[]> {
  const contents = await contentsOf(option, path)
  const found = [...decodeText(contents).matchAll(BLOCK)]
  if (found.length > 0) return found.map(([, label, body, end]) => ({ label, body: end && body }))
  if (!DER_START.test(contents.toString('hex', 0, 2))) throw badFile(option, 'is not PEM, since it has no BEGIN line')
  const command = `openssl ${option === 'key' ? 'pkey' : 'x509'} -inform der`
  throw badFile(
    option,
    `is DER or PKCS #12, and must be PEM; convert it with \`${command}\` or \`openssl pkcs12 -nodes\``,
  )
}

/** OpenSSL reads a block only in its usual layout, which indenting or pasting on one line destroys. */
function parse<Value>(option: Option, { label, body = '' }: Block, read: (pem: string) => Value): Value {
  const lines = body.replace(/\s|\\[nr]/g, '').replace(/.{1,64}/g, '$&\n')
  try {
    return read(`-----BEGIN ${label}-----\n${lines}-----END ${label}-----\n`)
  } catch {
    throw badFile(option, `has a ${label} block that is damaged or cut short; copy it again`)
  }
}

function certificatesIn(option: Option, blocks: Block[]): X509Certificate[] {
  const certificates = blocks.filter(({ label }) => label.endsWith('CERTIFICATE'))
  if (certificates.length === 0) throw badFile(option, `holds no certificate, but a ${blocks[0].label} block`)
  return certificates.map((block) => parse(option, block, (pem) => new X509Certificate(pem)))
}

function keyIn(option: Option, blocks: Block[]): KeyObject {
  const block = blocks.find(({ label }) => label.endsWith('PRIVATE KEY'))
  if (block === undefined && option === 'cert') throw bad('--etcd-cert needs its private key; give --etcd-key too')
  if (block === undefined) throw badFile(option, `holds no private key, but a ${blocks[0].label} block`)
  if (block.label.startsWith('ENCRYPTED') || block.body?.includes('Proc-Type:'))
    throw badFile(option, 'has an encrypted key; write a copy without the passphrase with `openssl pkey`')
  return parse(option, block, createPrivateKey)
}

/** The certificate of the key comes first in the chain, wherever the file has it. */
async function identityOf({ cert, key }: CredentialFiles): Promise<{ chain: X509Certificate[]; key?: KeyObject }> {
  if (cert === undefined) {
    if (key === undefined) return { chain: [] }
    throw bad('--etcd-key needs its certificate; give --etcd-cert too')
  }
  const blocks = await blocksIn('cert', cert)
  const certificates = certificatesIn('cert', blocks)
  const privateKey = key === undefined ? keyIn('cert', blocks) : keyIn('key', await blocksIn('key', key))
  const own = certificates.find((certificate) => certificate.checkPrivateKey(privateKey))
  if (own !== undefined) return { chain: [own, ...certificates.filter((other) => other !== own)], key: privateKey }
  const where = key === undefined ? 'the key in the same file' : '--etcd-key'
  throw bad(`the certificate of --etcd-cert does not match ${where}; give the key that it was made with`)
}

export async function readCredentials(files: CredentialFiles): Promise<Credentials> {
  const authorities = files.ca === undefined ? undefined : certificatesIn('ca', await blocksIn('ca', files.ca))
  const { chain, key } = await identityOf(files)
  const identity = key && { cert: chain.join(''), key: key.export({ type: 'pkcs8', format: 'pem' }) }
  // As for etcdctl, an authority that is named need not be a root.
  const trust = authorities && { ca: authorities.map(String), allowPartialTrustChain: true }
  try {
    return { context: createSecureContext({ ...identity, ...trust }), certificate: chain.at(0) }
  } catch (error) {
    throw badFile('cert', `cannot be used for TLS: ${messageOf(error)}`)
  }
}
