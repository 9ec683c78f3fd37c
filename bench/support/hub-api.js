// The stand-in Hub in a process of its own: hub-api.js <folder> <address> <the URL that serves the large files>.
import { filesIn, startStandInHub } from '../../test/support/stand-in-hub.js'

const [dir, host, cdnUrl] = process.argv.slice(2)
const { url, commit } = Object.assign(await startStandInHub(filesIn(dir), { host }), { cdnUrl })
console.log(JSON.stringify({ event: 'ready', url, commit }))
