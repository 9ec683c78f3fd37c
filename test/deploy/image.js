// Carries out deploy/Dockerfile with no Docker engine. An image is its settings, and the bubblewrap mounts of its root.
import { execFileSync } from 'node:child_process'
import { existsSync, mkdirSync, readFileSync, realpathSync, statSync } from 'node:fs'
import { homedir } from 'node:os'
import { basename, dirname, join } from 'node:path'
import { onTestFinished } from 'vitest'
import { Child } from '../support/child.js'
import { scratch } from '../support/scratch.js'

export const ROOT = join(import.meta.dirname, '../..')
const PATH = '/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin'

function instructions() {
  const lines = readFileSync(join(ROOT, 'deploy/Dockerfile'), 'utf8').replaceAll('\\\n', '').split('\n')
  return lines.filter((line) => /^[^#]/.test(line)).map((line) => /^(\S+) (.*)/.exec(line).slice(1))
}

/** Bubblewrap's arguments for one mount. By itself, it would make the folders above that for root alone. */
export const mount = (kind, source, target) => ['--dir', dirname(target), `--${kind}`, source, target]

const newImage = () => ({ env: { PATH }, user: '0:0', workdir: '/' })

/** The instructions that change no file. */
const SETTINGS = {
  ENV: (image, text) => Object.assign(image.env, Object.fromEntries([text.split('=')])),
  USER: (image, user) => Object.assign(image, { user }),
  WORKDIR: (image, workdir) => Object.assign(image, { workdir }),
  VOLUME: (image, volume) => Object.assign(image, { volume }),
  EXPOSE: (image, text) => Object.assign(image, { ports: text.split(' ').map(Number) }),
  HEALTHCHECK: (image, text) => Object.assign(image, { healthCheck: JSON.parse(text.split(' CMD ')[1]) }),
  ENTRYPOINT: (image, text) => Object.assign(image, { entrypoint: JSON.parse(text) }),
  CMD: (image, text) => Object.assign(image, { command: JSON.parse(text) }),
}

/** The Dockerfile's settings over this machine's programs and this checkout's build. It takes no time to make. */
export function checkoutImage() {
  const image = newImage()
  for (const [word, text] of instructions()) SETTINGS[word]?.(image, text)
  const node = dirname(dirname(process.execPath))
  const installed = ['package.json', 'bin', 'dist', 'node_modules', 'build/Release']
  image.env.PATH = `/opt/bin:${node}/bin:${PATH}`
  image.mounts = [
    ...['/usr', '/bin', '/sbin', '/lib', '/lib64', node].flatMap((path) => mount('ro-bind-try', path, path)),
    ...installed.flatMap((path) => mount('ro-bind', realpathSync(join(ROOT, path)), `/opt/tensorswap/${path}`)),
    ...mount('symlink', '/opt/tensorswap/bin/tensorswap.js', '/opt/bin/tensorswap'),
  ]
  return image
}

/** A writable layer over one of the roots that scripts/install-cluster.sh makes. */
function layerOver(name) {
  const base = join(ROOT, '.tools/images', name.replace(':', '-'))
  if (!existsSync(base)) throw new Error(`${base} is missing; run scripts/install-cluster.sh`)
  const dir = scratch()
  const [upper, work, root] = ['upper', 'work', 'root'].map((each) => join(dir, each))
  for (const each of [upper, work, root]) mkdirSync(each)
  execFileSync('mount', ['-t', 'overlay', '-o', `lowerdir=${base},upperdir=${upper},workdir=${work}`, 'layer', root])
  onTestFinished(() => execFileSync('umount', ['--lazy', root]))
  return root
}

/** What `docker build` sends. The .dockerignore leaves out everything, and then takes some names back. */
function buildContext() {
  const [first, ...rest] = readFileSync(join(ROOT, '.dockerignore'), 'utf8').match(/^[^#\n].*/gm)
  if (first !== '*' || !rest.every((line) => /^![\w.-]+$/.test(line))) throw new Error('cannot read .dockerignore')
  const context = scratch()
  execFileSync('cp', ['-a', ...rest.map((line) => line.slice(1)), context], { cwd: ROOT })
  return context
}

function copy(image, text, stages) {
  const words = text.split(' ')
  const from = words[0].startsWith('--from=') ? stages[words.shift().slice('--from='.length)].root : buildContext()
  const target = join(image.root, image.workdir, words.pop())
  mkdirSync(target, { recursive: true })
  for (const source of words.map((word) => join(from, word))) {
    const isFolder = statSync(source).isDirectory()
    execFileSync('cp', ['-a', isFolder ? `${source}/.` : source, isFolder ? target : join(target, basename(source))])
  }
}

/** A step reaches the npm registry as this machine does, and uses its cache of packages. */
function run({ root, env, workdir }, script) {
  const npm = {
    npm_config_registry: execFileSync('npm', ['config', 'get', 'registry'], { encoding: 'utf8' }).trim(),
    npm_config_prefer_offline: 'true',
    npm_config_audit: 'false',
    npm_config_update_notifier: 'false',
    NODE_EXTRA_CA_CERTS: '/etc/ssl/certs/ca-certificates.crt',
  }
  return new Child([
    ...['bwrap', '--die-with-parent', '--unshare-pid', '--bind', root, '/', '--proc', '/proc', '--dev', '/dev'],
    ...['/etc/resolv.conf', npm.NODE_EXTRA_CA_CERTS].flatMap((path) => ['--ro-bind', path, path]),
    ...['--bind-try', join(homedir(), '.npm'), '/root/.npm', '--chdir', workdir, '--clearenv'],
    ...Object.entries({ ...env, ...npm, HOME: '/root' }).flatMap((variable) => ['--setenv', ...variable]),
    ...['sh', '-c', script],
  ]).succeeded()
}

/** Runs every instruction, and throws at one that it does not know. */
export async function buildImage() {
  const [variables, stages] = [{}, {}]
  let image
  for (const [word, text] of instructions()) {
    if (word === 'ARG') SETTINGS.ENV({ env: variables }, text)
    else if (word === 'FROM') {
      const [base, name = 'last'] = text.replace(/\$\{(\w+)\}/g, (_, variable) => variables[variable]).split(' AS ')
      image = { ...newImage(), root: layerOver(base) }
      stages[name] = image
    } else if (word === 'COPY') copy(image, text, stages)
    else if (word === 'RUN') await run(image, text)
    else SETTINGS[word](image, text)
    if (word === 'WORKDIR') mkdirSync(join(image.root, text), { recursive: true })
  }
  return { ...image, mounts: ['--bind', image.root, '/'] }
}
