// Certificates for tests, made by the openssl command.
import { execFileSync } from 'node:child_process'
import { join } from 'node:path'
import { scratch } from './scratch.js'

const NEW_KEY = '-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes'

/** `issue` gives the paths of a new certificate and its key. With `days` below 0, it has expired. */
export function certificateAuthority(parent = undefined) {
  const cwd = scratch()
  const openssl = (line) => execFileSync('openssl', line.split(' '), { cwd, stdio: 'pipe' })
  const signer = parent ? ` -CA ${parent.ca} -CAkey ${parent.key}` : ''
  openssl(`req -x509 ${NEW_KEY} -subj /CN=${cwd.slice(-6)} -keyout ca.key -out ca.pem${signer}`)
  let count = 0
  const issue = ({ subject = '/CN=worker', names = 'IP:127.0.0.1', uses = 'serverAuth,clientAuth', days = 2 } = {}) => {
    const [cert, key] = ['pem', 'key'].map((ending) => join(cwd, `${++count}.${ending}`))
    const extensions = `-addext subjectAltName=${names} -addext extendedKeyUsage=${uses}`
    openssl(`req -new ${NEW_KEY} -subj ${subject} -keyout ${key} -out request ${extensions}`)
    openssl(`x509 -req -in request -CA ca.pem -CAkey ca.key -copy_extensions copy -days ${days} -out ${cert}`)
    return { cert, key }
  }
  return { ca: join(cwd, 'ca.pem'), key: join(cwd, 'ca.key'), issue, openssl }
}

/** The flags of an etcd that takes only clients of this authority. */
export function etcdFlagsOf(authority, { cert, key } = authority.issue({ subject: '/CN=etcd' })) {
  return { 'cert-file': cert, 'key-file': key, 'trusted-ca-file': authority.ca, 'client-cert-auth': true }
}
