// The package's own files. This module lies as deep in `dist/` as the bundle does, so the paths hold for both.
import { fileURLToPath } from 'node:url'

export const PACKAGE_JSON = new URL('../../package.json', import.meta.url)
export const MAIN_SCRIPT = fileURLToPath(new URL('../../bin/tensorswap.js', import.meta.url))
