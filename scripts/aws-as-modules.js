// An esbuild plugin that takes AWS's packages as ES modules. Their CommonJS builds cannot be trimmed, so the bundle would
// load all of S3's hundred commands to use four.
const INNER = Symbol('inner')

export const awsAsModules = {
  name: 'aws-as-modules',
  setup(build) {
    build.onResolve({ filter: /^@(aws-sdk|smithy)\// }, async ({ path, kind, resolveDir, pluginData }) => {
      if (pluginData === INNER) return undefined
      const found = await build.resolve(path, { kind, resolveDir, pluginData: INNER })
      return {
        errors: found.errors,
        path: found.path.replace('/dist-cjs/', '/dist-es/'),
        sideEffects: found.sideEffects,
      }
    })
  },
}
