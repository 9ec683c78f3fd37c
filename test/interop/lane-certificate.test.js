import { execFileSync } from 'node:child_process'
import { randomBytes } from 'node:crypto'
import { once } from 'node:events'
import { readFileSync } from 'node:fs'
import { join } from 'node:path'
import { createServer } from 'node:tls'
import { expect, it, onTestFinished, vi } from 'vitest'
import { dialLane } from '../../src/net/lane-tls.js'
import { scratch } from '../support/scratch.js'

it.each(['1', '0'])(
  'refuses a lane that ends its handshake with a certificate (NODE_TLS_REJECT_UNAUTHORIZED=%s)',
  async (setting) => {
    vi.stubEnv('NODE_TLS_REJECT_UNAUTHORIZED', setting)
    onTestFinished(() => vi.unstubAllEnvs())
    const pem = join(scratch(), 'both.pem')
    const request = 'req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=127.0.0.1'.split(' ')
    execFileSync('openssl', [...request, '-keyout', pem, '-out', pem], { stdio: 'ignore' })
    const server = createServer({ key: readFileSync(pem), cert: readFileSync(pem) }, (socket) =>
      socket.on('error', () => {}).write('hello'),
    )
    await once(server.listen(0, '127.0.0.1'), 'listening')
    onTestFinished(() => server.close())

    const [onOpen, onBytes] = [vi.fn(), vi.fn()]
    const address = {
      host: '127.0.0.1',
      port: server.address().port,
      identity: 'x',
      key: randomBytes(32),
      connectMs: 10_000,
    }
    const [error] = await once(dialLane(address, onOpen, onBytes), 'error')
    expect(error.message).toMatch(setting === '1' ? /self.signed certificate/ : /did not use the key/)
    expect(onOpen).not.toHaveBeenCalled()
    expect(onBytes).not.toHaveBeenCalled()
  },
)
