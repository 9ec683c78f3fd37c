import { execFileSync } from 'node:child_process'
import { join } from 'node:path'
import { Child } from '../support/child.js'
import { scratch } from '../support/scratch.js'
import { HELM, PYTHON } from '../support/tools.js'
import { ROOT } from './image.js'

export const CHART = join(ROOT, 'deploy/chart')
export const IMAGE = { repository: 'registry.example.com/tensorswap' }

/** Values that turn on every part of the chart. */
export const EVERYTHING = {
  image: { ...IMAGE, tag: '1.10', pullSecrets: ['registry'] },
  team: { adds: true },
  hubTokenSecret: 'hub',
  hubPrivate: ['org/*', 's3://bucket/models'],
  hold: ['hf://org/model'],
  ownHubCache: true,
  monitoring: { podMonitor: true, rules: true, dashboard: true, labels: { release: 'prometheus' } },
  maxUnavailable: 2,
  env: [{ name: 'TENSORSWAP_ZONE', value: 'a' }],
  volumes: [{ name: 'more', emptyDir: {} }],
  volumeMounts: [{ name: 'more', mountPath: '/more' }],
  nodeSelector: { gpu: 'true' },
  affinity: {
    nodeAffinity: {
      requiredDuringSchedulingIgnoredDuringExecution: {
        nodeSelectorTerms: [{ matchExpressions: [{ key: 'gpu', operator: 'Exists' }] }],
      },
    },
  },
  podLabels: { team: '7' },
  podAnnotations: { note: 'a: b' },
  priorityClassName: 'system-node-critical',
  serviceAccountName: 'reader',
}

/** With these variables, Helm and kubectl read none of the user's settings, and so reach none of the user's clusters. */
export function ownSettings() {
  const HOME = scratch()
  const folders = ['CACHE', 'CONFIG', 'DATA'].map((kind) => [`HELM_${kind}_HOME`, join(HOME, kind)])
  return { HOME, KUBECONFIG: join(HOME, 'kubeconfig'), ...Object.fromEntries(folders) }
}

export function helm(words, values, env = ownSettings()) {
  const input = JSON.stringify({ image: IMAGE, ...values })
  return new Child([HELM, ...words, CHART, '--values', '-'], { input, env })
}

export function parseYaml(input) {
  const script = 'import json, sys, yaml; print(json.dumps([each for each in yaml.safe_load_all(sys.stdin) if each]))'
  return JSON.parse(execFileSync(PYTHON, ['-c', script], { input }))
}

/** The objects of a release, as `{ 'Kind/name': object }`. */
export async function render(values, release = 'tensorswap') {
  const { stdout } = await helm(['template', release], values).succeeded()
  return Object.fromEntries(parseYaml(stdout).map((object) => [`${object.kind}/${object.metadata.name}`, object]))
}
