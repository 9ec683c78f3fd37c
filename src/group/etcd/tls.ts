// Connections to etcd over TLS, and what to tell the user when one is turned down.
import type http from 'node:http'
import { type ConnectionOptions, connect } from 'node:tls'
import { messageOf, TensorSwapError } from '../../errors.js'
import { EtcdError } from './answers.js'
import { type CredentialFiles, type Credentials, hasCredentials, readCredentials } from './credentials.js'

const UNKNOWN_AUTHORITY = /UNABLE_TO_(VERIFY_LEAF|GET_ISSUER)|SELF_SIGNED|CERT_SIGNATURE_FAILURE|CERT_UNTRUSTED/
/** The alerts with which a server turns a client's certificate down. Go's older releases send only the first. */
const REJECTED = /alert (bad certificate|certificate \w+|unknown ca|unsupported certificate|handshake failure)/
const HUNG_UP = /^(ECONNRESET|EPIPE)$/
const NO_TLS = 'it does not serve TLS on this port; write http:// in its URL, with no --etcd-ca or --etcd-cert'
const CLIENT_AUTH = '1.3.6.1.5.5.7.3.2'

const codeOf = (error: unknown): string => String((error as { code?: unknown } | undefined)?.code)

/** Throws if the files are of no use as they are, or would be ignored for one of the URLs. */
export async function checkCredentials(urls: readonly string[], files: CredentialFiles): Promise<void> {
  if (!hasCredentials(files)) return
  const plain = urls.findIndex((url) => !/^https:/i.test(url))
  if (plain < 0) return void (await readCredentials(files))
  const given = (['ca', 'cert', 'key'] as const).filter((name) => files[name]).map((name) => `--etcd-${name}`)
  const problem = `etcd URL number ${plain + 1} is http://, which has no use for ${given.join(', ')}`
  throw new TensorSwapError('BAD_ARGUMENT', `${problem}; make the group with https:// URLs, or give no certificate`)
}

/** Reads the files again for each new connection, so that a long run follows their rotation. */
export class EtcdTls {
  readonly #files: CredentialFiles
  #credentials: Credentials | undefined
  /** Why the files could not be used when they were last read. */
  #fileProblem: string | undefined

  constructor(files: CredentialFiles) {
    this.#files = files
  }

  /** Has an HTTPS agent make its connections here. None resumes a session, which would skip the new certificate. */
  secure(agent: http.Agent): void {
    if (!hasCredentials(this.#files)) return
    const createConnection = (options: ConnectionOptions, done: (error: unknown, socket?: unknown) => void): void => {
      this.#read()
        .then(({ context }) => connect({ ...options, secureContext: context }))
        .then((socket) => done(null, socket), done)
    }
    Object.assign(agent, { createConnection })
  }

  /** The cause and the cure, if the error is a failed handshake. */
  explain(error: unknown): string | undefined {
    const cause = this.#causeOf(codeOf(error), messageOf(error))
    return cause && this.#fileProblem ? `${cause}; the new files are not in use, because ${this.#fileProblem}` : cause
  }

  /** For a server that has never answered. One that wants TLS or another certificate may hang up without a word. */
  guess(error: unknown, origin: string): string | undefined {
    const [isSecure, message] = [origin.startsWith('https:'), messageOf(error)]
    // The gateway is a client of its own server, and shows it the server's certificate.
    if (error instanceof EtcdError && isSecure && /^connection (closed|error)|transport/.test(message))
      return 'its JSON gateway cannot reach it; with --client-cert-auth, give its --cert-file the use clientAuth too'
    if (!HUNG_UP.test(codeOf(error))) return undefined
    if (!isSecure) return 'if it serves TLS, write https:// in its URL'
    return `perhaps ${message.includes('before secure TLS') ? NO_TLS : this.#whyRejected()}`
  }

  /** A rotation writes the certificate and its key one after the other. In between, the last good pair serves. */
  async #read(): Promise<Credentials> {
    try {
      this.#credentials = await readCredentials(this.#files)
      this.#fileProblem = undefined
    } catch (error) {
      if (this.#credentials === undefined) throw error
      this.#fileProblem = messageOf(error)
    }
    return this.#credentials
  }

  #causeOf(code: string, message: string): string | undefined {
    if (REJECTED.test(message)) return this.#whyRejected()
    if (/wrong version number|packet length too long/.test(message)) return NO_TLS
    if (UNKNOWN_AUTHORITY.test(code)) {
      const advice = 'give --etcd-ca the authority that signed its --cert-file'
      return `its certificate is signed by an authority that is ${this.#files.ca ? 'not in --etcd-ca' : 'unknown'}; ${advice}`
    }
    if (code === 'CERT_HAS_EXPIRED')
      return 'its certificate, or the authority in --etcd-ca, has expired; renew that, or correct the clock here'
    if (code === 'CERT_NOT_YET_VALID')
      return 'its certificate, or the authority in --etcd-ca, is not valid yet; correct the clock here'
    if (code === 'INVALID_PURPOSE')
      return 'its certificate is not for a server; give its --cert-file the use serverAuth'
    if (code !== 'ERR_TLS_CERT_ALTNAME_INVALID') return undefined
    const names = message.replace(/^.*?altnames: /, '').trim()
    return `its certificate is for another host name (${names}); give --etcd a URL with a name that it lists`
  }

  /** The alert gives no reason. It is etcd's clock that counts, so dates are looked at only once it has refused. */
  #whyRejected(): string {
    const certificate = this.#credentials?.certificate
    if (certificate === undefined) return 'it wants a client certificate; give --etcd-cert and --etcd-key'
    const { validFrom, validTo, keyUsage } = certificate
    const refused = 'it refused the certificate of --etcd-cert'
    if (Date.parse(validTo) < Date.now()) return `${refused}, which expired on ${validTo}; renew it`
    if (Date.parse(validFrom) > Date.now()) return `${refused}, which is not valid until ${validFrom}`
    if (keyUsage?.includes(CLIENT_AUTH) === false) return `${refused}, whose extended key usage lacks clientAuth`
    return `${refused}; it must be signed by an authority in etcd's --trusted-ca-file, and not be revoked`
  }
}
