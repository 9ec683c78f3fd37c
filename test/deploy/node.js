// Stands in for a kubelet: it runs a pod's containers under bubblewrap, on a host of a `TestNetwork`. It needs root.
import { chmodSync, chownSync, mkdirSync, readFileSync, writeFileSync } from 'node:fs'
import { join } from 'node:path'
import { onTestFinished } from 'vitest'
import { Child } from '../support/child.js'
import { scratch } from '../support/scratch.js'
import { mount } from './image.js'

/**
 * Starts a container as process 1 of namespaces of its own. It has only the variables in `env`, and only the
 * capabilities in `capabilities`. `mounts` are arguments of bubblewrap.
 */
export function startContainer(host, image, { command, env = {}, mounts = [], capabilities = [], ...options }) {
  const { user = image.user, workdir = image.workdir, hostname = 'container' } = options
  const [uid, gid] = user.split(':')
  const bounds = ['-all', ...capabilities.map((name) => `+${name.toLowerCase()}`)].join()
  const asUser = [
    ...['setpriv', `--reuid=${uid}`, `--regid=${gid}`, '--clear-groups', '--no-new-privs'],
    ...['--inh-caps=-all', `--bounding-set=${bounds}`, 'env', '-i', '-C', workdir],
    // A container runtime always sets HOME, and this is user 1000's in the Node images.
    ...Object.entries({ HOME: '/home/node', ...image.env, ...env }).map((variable) => variable.join('=')),
  ]
  const child = new Child([
    ...[...host.prefix, 'bwrap', '--unshare-pid', '--as-pid-1', '--unshare-uts'],
    ...['--hostname', hostname, ...image.mounts, '--proc', '/proc', '--dev', '/dev', '--ro-bind', '/sys', '/sys'],
    ...[...mounts, '--chdir', '/', ...asUser, ...command],
  ])
  const pid = () => readFileSync(`/proc/${child.process.pid}/task/${child.process.pid}/children`, 'utf8').trim()
  // Killing bubblewrap would not end the container, whose user it may not signal.
  const stop = (signal) => {
    if (child.process.exitCode === null && pid() !== '') process.kill(Number(pid()), signal)
    return child.ended
  }
  onTestFinished(() => stop('SIGKILL'))
  return {
    child,
    ready: () => child.until(({ stderr }) => stderr.includes('"message":"ready"')),
    exec: (...words) => new Child(['nsenter', '-t', pid(), '-m', '-p', '-n', '-u', '-r', ...asUser, ...words]),
    stop: () => stop('SIGTERM'),
  }
}

/** `secrets` maps each Secret's name to its entries, and `dns` each Service's name to its addresses. */
export class ClusterNode {
  #disk = scratch()

  constructor(name, host, image, { secrets, dns }) {
    Object.assign(this, { name, host, image, secrets, dns })
  }

  path(hostPath) {
    return join(this.#disk, hostPath)
  }

  async startPod(pod) {
    const folders = Object.fromEntries(pod.volumes.map((volume) => [volume.name, this.#folderOf(volume, pod)]))
    const hosts = join(scratch(), 'hosts')
    const names = Object.entries({ ...this.dns, [pod.hostname]: [this.host.address] })
    writeFileSync(hosts, names.flatMap(([name, all]) => all.map((address) => `${address} ${name}\n`)).join(''))
    const start = (container) => startContainer(this.host, this.image, this.#settingsOf(pod, container, folders, hosts))
    for (const container of pod.initContainers) await start(container).child.succeeded()
    const running = start(pod.containers[0])
    await running.ready()
    return running
  }

  #folderOf({ hostPath, emptyDir, secret }, { securityContext }) {
    const dir = hostPath ? this.path(hostPath.path) : scratch()
    mkdirSync(dir, { recursive: true })
    if (!hostPath) chmodSync(dir, emptyDir ? 0o777 : 0o755)
    for (const { key, path } of secret?.items ?? []) {
      writeFileSync(join(dir, path), this.secrets[secret.secretName][key], { mode: secret.defaultMode })
      chownSync(join(dir, path), 0, securityContext.fsGroup ?? 0)
    }
    return dir
  }

  #settingsOf(pod, container, folders, hosts) {
    const security = { ...pod.securityContext, ...container.securityContext }
    const fields = { 'spec.nodeName': this.name }
    const env = Object.fromEntries(
      (container.env ?? []).map(({ name, value, valueFrom }) => [name, value ?? fields[valueFrom.fieldRef.fieldPath]]),
    )
    const expand = (word) => word.replace(/\$\$|\$\((\w+)\)/g, (all, name) => (name ? (env[name] ?? all) : '$'))
    const bind = ({ name, mountPath, readOnly }) => mount(readOnly ? 'ro-bind' : 'bind', folders[name], mountPath)
    return {
      command: [...(container.command ?? this.image.entrypoint), ...(container.args ?? [])].map(expand),
      env,
      mounts: [
        ...container.volumeMounts.flatMap(bind),
        ...mount('ro-bind', hosts, '/etc/hosts'),
        ...(security.readOnlyRootFilesystem ? ['--remount-ro', '/'] : []),
      ],
      capabilities: security.capabilities.add,
      user: `${security.runAsUser}:${security.runAsGroup}`,
      workdir: container.workingDir,
      hostname: pod.hostname,
    }
  }
}
